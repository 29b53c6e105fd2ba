# Three-step MAML over a ring as a four-level composition, with a sine wave for each node
#   fedsim run papers/klevel-maml
#   fedsim compare papers/klevel-maml
rounds: 500
data: {source: "fedsim.clients.klevel.demos:sines", label: y}
partition: {name: site, column: task}
model: fedsim.clients.klevel.demos:tanh_network
topology: ring
train: {lr: 0.05}
strategy:
  name: klevel
  problem: {name: maml, steps: 3, lr: 0.1}
  lr_y: 0.8  # a composition's levels have curvature 1, and four levels of small steps would lag far behind
  lr_z: 0.8
evaluate: {every: 25}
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
