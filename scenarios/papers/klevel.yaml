# After Zhang et al. 2026: peers on a ring find the sites with bad labels, by three-level optimization
#   fedsim run papers/klevel        (clients.csv has each site's weight, its interval, and whether it is named)
#   fedsim compare papers/klevel
rounds: 300
data: {source: digits, test: 0.2}
partition: {name: iid, clients: 8}
model: linear
topology: ring
train: {lr: 10.0, batch_size: 16}  # lr is the top level's step size
strategy:
  name: klevel
  problem: {name: weighting, corrupt: [0, 2, 4, 6]}  # these sites' pre-training labels are shifted by one
evaluate: {every: 10}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  arms:
    vr: {}
    gt: {strategy.variant: gt}
    momentum: {strategy.variant: momentum}
    dsgd: {strategy.variant: dsgd}
    centralized: {strategy.variant: centralized}
    frozen: {strategy.variant: frozen}
