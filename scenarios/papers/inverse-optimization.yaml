# Learn a hidden ranking from choices, and recover from false ones (Oki and Sakaue 2026)
#   fedsim run papers/inverse-optimization                        (2,000 made-up choices, two of them false)
#   fedsim run papers/inverse-optimization data.source=log.csv    (the columns offered and chosen)
data: {source: "fedsim.clients.optimization.inverse.demos:choices", options: {items: 10, corruptions: 2}}
partition: {name: iid, clients: 1}
strategy: {name: inverse-optimization, rule: centroid, on_cycle: restart}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: mistakes
  better: lower
  arms:
    centroid: {}
    topological: {strategy.rule: topological}
    centroid, skipping: {strategy.on_cycle: skip}
    gradient: {strategy.rule: gradient}
