# xFedAlign (Wasif et al. 2026) against its baselines and controls, on digits with skewed labels
#   fedsim compare papers/xfedalign                    (needs captum; compare.csv has every measure)
#   fedsim compare papers/xfedalign data.source=mnist
#   fedsim run papers/xfedalign
rounds: 30
data: {source: digits}
partition: {name: dirichlet, clients: 8, alpha: 0.1}
model: {name: mlp, hidden: [64]}
train: {optimizer: sgd, lr: 0.2, batch_size: 64, epochs: 1}
strategy: xfedalign
evaluate: {every: 0}
compare:
  seeds: [0, 1, 2]
  metric: deletion_auc
  better: lower
  # Every arm but fed-xai's explains the same model. A map is the arm's table times |x|, unless the arm sets `maps`.
  # `local_steps: 0` only skips the search for sites that disagree, which the first arm does.
  arms:
    xfedalign: {}
    local-xai: {strategy: local-xai}
    fedattr-agg: {strategy: fedattr-agg}
    fedattr-agg unpooled: {strategy: {name: fedattr-agg, pool: 1}}
    fed-xai: {strategy: fed-xai, model: linear}
    # One map for each class
    xfedalign table: {strategy: {maps: class, local_steps: 0}}
    local-xai table: {strategy: {name: local-xai, maps: class}}
    # Controls
    beta 0: {strategy: {beta: 0, local_steps: 0}}
    uniform prior: {strategy: {prior: uniform, local_steps: 0}}
    mean prior: {strategy: {prior: mean, local_steps: 0}}
    random: {strategy: {name: local-xai, maps: random}}
    input alone: {strategy: {name: local-xai, maps: input}}
    gradients: {strategy: {name: local-xai, maps: gradients}}
    # Two of the eight clients poison class 7
    poisoned median: {strategy: {poison_clients: 2, poison_class: 7, local_steps: 0}}
    poisoned mean: {strategy: {poison_clients: 2, poison_class: 7, prior: mean, local_steps: 0}}
    poisoned fedattr-agg: {strategy: {name: fedattr-agg, poison_clients: 2, poison_class: 7}}
