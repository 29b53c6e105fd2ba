# FedSAM: sharpness-aware steps at the clients, under FedAvg
#   fedsim run examples/fedsam/scenario.yaml
rounds: 30
clients_per_round: 0.5
data: digits
partition: {name: dirichlet, clients: 20, alpha: 0.1, min_size: 10}
client: {name: ./fedsam.py:FedSam, rho: 0.05}
evaluate: {every: 10}
