# FedIT on wine, with a site for each cultivar: one dependence that pooling hides, and one that it mostly makes
#   fedsim run papers/fedit
#   fedsim run papers/fedit strategy.x=alcohol strategy.y=proline
#   fedsim compare papers/fedit
data: {source: wine}
partition: {name: site, column: target}
strategy: {name: fedit, columns: [color_intensity, flavanoids, alcohol, proline]}  # every pair of these
compare:
  seeds: [0, 1, 2]
  arms:
    fedit: {strategy: {x: [alcohol], y: [proline]}}
    fuit: {strategy: {name: fuit, x: [alcohol], y: [proline]}}
    fisher: {strategy: {name: fisher, x: [alcohol], y: [proline]}}
    pooled: {strategy: {name: pooled-spearman, x: [alcohol], y: [proline]}}
