# FedProto: no weights travel, only the features of each class
#   fedsim run examples/fedproto/scenario.yaml
rounds: 30
data: digits
partition: {name: shards, clients: 20, per_client: 3}
strategy: ./fedproto.py:FedProto
client: {pull: 1.0}
evaluate: {every: 10}
