data: {source: "fedsim.clients.language.air.workspace:tasks", options: {teams: [amber]}}
partition: {name: iid, clients: 4}
clients_per_round: 3
