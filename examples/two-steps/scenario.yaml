# A protocol with two steps in each round, of which the server sees only the sums
#   fedsim run examples/two-steps/scenario.yaml
rounds: 5
data: {source: wine, task: none, keep: [malic_acid], test: 0}
partition: {name: iid, clients: 4}
strategy: ./clipped_mean.py:ClippedMean
privacy: {secure_sum: true}
