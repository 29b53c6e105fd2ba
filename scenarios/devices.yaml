# Slow phones, weak links and clients that vanish: four ways to cope, on a virtual clock
#   fedsim run devices
#   fedsim compare devices
rounds: 60
clients_per_round: 10
data: {source: digits, test: 0.2}
partition: {name: dirichlet, clients: 50, alpha: 0.5}
train: {lr: 0.1, batch_size: 10, epochs: 2}
devices:
  speed: {low: 2, high: 20}  # training rows a second
  upload: 20000  # bytes a second
  download: 100000
  dropout: 0.1
compare:
  seeds: [0, 1, 2]
  target: 0.9
  arms:
    wait: {}
    deadline: {devices: {deadline: 10, partial_work: true}}
    over-select: {devices.over_select: 0.5}
    fedbuff: {strategy: {name: fedbuff, buffer: 5}, rounds: 120}
