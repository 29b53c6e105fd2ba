# K-level optimization on a chain of quadratics, against its closed form
#   fedsim run papers/klevel-quadratic
#   fedsim compare papers/klevel-quadratic strategy.problem.noise=0.5
rounds: 2000
data: {source: "fedsim.clients.klevel.demos:blank_rows", task: none, test: 0}  # the problem reads no rows
partition: {name: iid, clients: 8}
topology: ring
train: {lr: 0.01}
strategy:
  name: klevel
  problem: {name: quadratic, levels: 3, noise: 0.0}
evaluate: {every: 25}
runtime: {precision: float64, threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: relative_error
  arms:
    vr: {}
    gt: {strategy.variant: gt}
    momentum: {strategy.variant: momentum}
    dsgd: {strategy.variant: dsgd}
    centralized: {strategy.variant: centralized}
    frozen: {strategy.variant: frozen}
