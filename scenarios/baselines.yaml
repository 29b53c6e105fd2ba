# Every standard baseline on Fashion-MNIST, under mild and severe label skew: 450 runs
#   fedsim compare baselines
#   fedsim new baselines mine.yaml      # then change `data`, and delete the arms that you do not need
rounds: 40
clients_per_round: 8
data: {source: fashion_mnist, validation: 0.15}
partition: {name: dirichlet, clients: 40, alpha: 0.1}
model: {name: mlp, hidden: [64]}
train: {lr: 0.3, batch_size: 50, epochs: 1, schedule: {name: cosine, floor: 0.1}}
evaluate: {every: 8}
compare:
  seeds: [0, 1, 2]
  # Every arm tries three points: three learning rates or, at 0.3, three values of its own main option.
  grid: {partition.alpha: [1.0, 0.1], train.lr: [0.1, 0.3, 0.6]}
  arms:
    fedavg: {}
    # Against drift
    fedprox: {strategy: fedprox, train.lr: 0.3, grid: {strategy.mu: [0.01, 0.1, 1.0]}}
    scaffold: {strategy: scaffold}
    fednova: {strategy: fednova}
    feddyn: {strategy: feddyn, train.lr: 0.3, grid: {strategy.alpha: [0.01, 0.1, 0.5]}}
    moon: {strategy: moon, train.lr: 0.3, grid: {strategy.mu: [0.1, 1.0, 5.0]}}
    # Server optimisers
    fedavgm: {strategy: fedavgm, train.lr: 0.3, grid: {strategy.momentum: [0.5, 0.7, 0.9]}}
    fedadam: {strategy: fedadam, train.lr: 0.3, grid: {strategy.server_lr: [0.01, 0.03, 0.1]}}
    fedyogi: {strategy: fedyogi, train.lr: 0.3, grid: {strategy.server_lr: [0.01, 0.03, 0.1]}}
    fedadagrad: {strategy: fedadagrad, train.lr: 0.3, grid: {strategy.server_lr: [0.03, 0.1, 0.3]}}
    # Fairness, selection, and a third each of the clients at full, half and quarter width
    qfedavg: {strategy: qfedavg, train.lr: 0.3, grid: {strategy.q: [0.01, 0.1, 1.0]}}
    power-of-choice: {selection: power-of-choice, train.lr: 0.3, grid: {selection.candidates: [10, 16, 32]}}
    oort: {selection: oort}
    heterofl: {strategy: heterofl}
    # Asynchronous, with the same 320 local trainings
    fedbuff:
      {strategy: {name: fedbuff, buffer: 4}, rounds: 80, train.lr: 0.3, grid: {strategy.server_lr: [0.5, 1.0, 1.5]}}
    fedasync: {strategy: fedasync, rounds: 320, train.lr: 0.3, grid: {strategy.alpha: [0.1, 0.3, 0.9]}}
    # Personal models
    finetune: {strategy: finetune, train.lr: 0.3, grid: {strategy.epochs: [1, 3, 10]}}
    fedper: {strategy: fedper}
    fedrep: {strategy: fedrep, train.lr: 0.3, grid: {strategy.head_passes: [1, 2, 5]}}
    ditto: {strategy: ditto, train.lr: 0.3, grid: {strategy.pull: [0.01, 0.1, 1.0]}}
    ifca: {strategy: ifca, train.lr: 0.3, grid: {strategy.clusters: [2, 3, 5]}}
    # FedBN needs BatchNorm, so FedAvg gets it too
    fedbn: {strategy: fedbn, model.norm: batch}
    fedavg-batchnorm: {model.norm: batch}
    # References, with the same 8 passes over the rows
    local: {strategy: local, rounds: 8, clients_per_round: all}
    centralized: {strategy: centralized, rounds: 8}
