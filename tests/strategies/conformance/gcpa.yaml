data: {source: "fedsim.clients.multimodal.gcpa.demo:digits", options: {rows: 40}}
partition: {name: iid, clients: 3}
clients_per_round: 2
rounds: 8
strategy: {width: 4, iterations: 2, steps: 6}
