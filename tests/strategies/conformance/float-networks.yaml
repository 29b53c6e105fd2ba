rounds: 2
data: {source: "fedsim.clients.optimization.float_networks.demos:table", options: {points: 7}}
partition: {name: iid, clients: 3}
clients_per_round: 2
