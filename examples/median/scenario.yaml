# The coordinate-wise median of the updates, as a strategy of one's own. `strategy: median` is the built-in one
#   fedsim run examples/median/scenario.yaml
rounds: 60
clients_per_round: 9
data: digits
partition: {name: iid, clients: 20}
strategy: ./median.py:Median
