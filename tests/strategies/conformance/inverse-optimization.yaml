data: {source: "fedsim.clients.optimization.inverse.demos:choices", options: {rows: 24}}
partition: {name: iid, clients: 3}
clients_per_round: 2
