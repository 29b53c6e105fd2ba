# Shampoo's convergence rate on a 16 x 8 problem with known constants, tuned by theory for the number of steps
#   fedsim compare papers/shampoo-rate
#   fedsim run papers/shampoo-rate data.options.entries=1024 model.rows=32     (32 x 32)
rounds: 1
data: {source: "fedsim.clients.optimization.shampoo.rate:noise", options: {steps: 1024}, task: none, test: 0}
partition: {name: iid, clients: 1}
client: shampoo-rate
train: {optimizer: shampoo, batch_size: 1, keep_optimizer: true}
runtime: {precision: float64, threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: share_of_bound
  better: lower
  grid: {data.options.steps: [256, 1024, 4096]}
  arms:
    two-sided: {}
    left: {train.optimizer.side: left}
    right: {train.optimizer.side: right}
    sgd: {train.optimizer: sgd}
