# FedDF: the server distils the clients' models into their mean. It reads no labels, so its rows may also be a source
#   fedsim run examples/feddf/scenario.yaml
rounds: 15
clients_per_round: 0.4
data: {source: digits, server: 0.2}
partition: {name: dirichlet, clients: 20, alpha: 0.1, min_size: 10}
train: {epochs: 10}
strategy: {name: ./feddf.py:FedDF, batches: 100}
evaluate: {every: 5}
