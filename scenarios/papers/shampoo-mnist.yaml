# Shampoo as the client's optimiser on MNIST, beside AdamW and SGD with as many learning rates each
#   fedsim compare papers/shampoo-mnist
# A round is 18 steps, and the run sees as many rows as two epochs.
rounds: 12
data: {source: mnist, validation: 0.1}
partition: {name: iid, clients: 1}
model: {name: mlp, hidden: [64]}
train: {optimizer: shampoo, lr: 0.3, schedule: linear, batch_size: 500, steps: 18, keep_optimizer: true}
runtime: {threads: 1}
evaluate: {every: 2}
compare:
  seeds: [0, 1, 2]
  arms:
    adamw: {train.optimizer: adamw, grid: {train.lr: [0.01, 0.03, 0.1]}}
    two-sided: {grid: {train.lr: [0.1, 0.3, 1.0]}}
    two-sided, interval 10: {train.optimizer.interval: 10, grid: {train.lr: [0.1, 0.3, 1.0]}}
    left: {train.optimizer.side: left, grid: {train.lr: [0.1, 0.3, 1.0]}}
    sgd: {train.optimizer: sgd, train.momentum: 0.9, grid: {train.lr: [0.1, 0.3, 1.0]}}
    adamw, 10 times the steps: {train.optimizer: adamw, train.steps: 180, grid: {train.lr: [0.003, 0.01, 0.03]}}
