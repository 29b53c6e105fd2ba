# A transform of one's own. It works under any strategy, and before secure aggregation or compression
#   fedsim run examples/adaptive-clip/scenario.yaml
rounds: 30
data: digits
partition: {name: dirichlet, clients: 4}
transforms:
  - {name: ./clip.py:AdaptiveClip, factor: 1.5}
