# A risk-averse portfolio as a three-level composition, where each node holds one period of returns
#   fedsim run papers/klevel-portfolio                           (simulated returns)
#   fedsim run papers/klevel-portfolio data.source=returns.csv   (a row for each day, a column for each asset)
rounds: 500
data: {source: "fedsim.clients.klevel.demos:returns", task: none}
partition: {name: iid, clients: 8, shuffle: false}
topology: ring
train: {lr: 0.5}
strategy:
  name: klevel
  problem: {name: portfolio, aversion: 1.0}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: objective
  better: lower
  arms:
    vr: {}
    gt: {strategy.variant: gt}
    momentum: {strategy.variant: momentum}
    dsgd: {strategy.variant: dsgd}
    plugin: {strategy.variant: plugin}
    centralized: {strategy.variant: centralized}
    frozen: {strategy.variant: frozen}
