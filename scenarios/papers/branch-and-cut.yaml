# After Cheng and Basu 2026: a score that is locally as good as the expert's builds exponentially larger trees
#   fedsim run papers/branch-and-cut      (trees/ has every count, and the bad instances as MPS)
#   fedsim run papers/branch-and-cut data.source=instances/ client.branching=./mine.py:score
#   fedsim compare papers/branch-and-cut
data: {source: "fedsim.clients.optimization.branch_and_cut.instances:family_rows", options: {blocks: 7}}
partition: {name: iid, clients: 1}
client:
  name: branch-and-cut
  branching: {name: nudged}  # strong branching, with an error of 1e-6
  cuts: {name: efficacy}
runtime: {threads: 1}
compare:
  metric: nodes
  better: lower
  seeds: [0]
  arms:
    expert: {client.branching: strong}
    lp-improvement: {client.branching: strong, client.cuts: lp-improvement}
    looser-cuts: {client.branching: strong, client.cuts: least-efficacy}
    nudged: {client.branching: nudged}
    capped: {client.branching: capped}
    capped-highest: {client.branching: capped, client.ties: highest}
    deviating: {client.branching: {name: deviating, blocks: 3}}
    most-fractional: {client.branching: most-fractional}
    random: {client.branching: random}
