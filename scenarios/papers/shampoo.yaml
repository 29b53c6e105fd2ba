# AdamW-style Shampoo (Li et al. 2026) against AdamW and SGD, with its gradient norm and the paper's bound
#   fedsim run papers/shampoo data.source=mine.csv data.label=outcome
#   fedsim run papers/shampoo partition.clients=3
# Each client sends the gradient of one batch, and the server takes the step. With one client that is plain Shampoo.
rounds: 200
data: {source: digits, validation: 0.15}
partition: {name: iid, clients: 1}
model: {name: mlp, hidden: [64]}
client: {name: shampoo, every: 5}
train: {optimizer: sgd, lr: 1.0, batch_size: 64, steps: 1}
server: {name: shampoo, lr: 0.1}
evaluate: {every: 10}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: loss
  arms:
    adamw: {server: adamw, grid: {server.lr: [0.01, 0.03, 0.1]}}
    two-sided: {grid: {server.lr: [0.03, 0.1, 0.3]}}
    left: {server.side: left, grid: {server.lr: [0.03, 0.1, 0.3]}}
    right: {server.side: right, grid: {server.lr: [0.01, 0.03, 0.1]}}
    sgd: {server: momentum, grid: {server.lr: [0.03, 0.1, 0.3]}}
