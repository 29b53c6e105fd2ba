# Accuracy against epsilon, with differential privacy for each of 400 clients
#   fedsim compare privacy
#   fedsim run privacy privacy.epsilon=1
rounds: 30
clients_per_round: 100
data: {source: digits, test: 0.2}
partition: {name: iid, clients: 400}
model: linear
train: {optimizer: sgd, lr: 3, batch_size: full}
privacy: {level: client, clip: 1, epsilon: 4, delta: 1e-5, audit: true}
evaluate: {every: 5}
compare:
  seeds: [0, 1, 2]
  arms:
    fedavg: {privacy: null}
    epsilon 8: {privacy.epsilon: 8}
    epsilon 4: {privacy.epsilon: 4}
    epsilon 2: {privacy.epsilon: 2}
    epsilon 1: {privacy.epsilon: 1}
    epsilon 0.5: {privacy.epsilon: 0.5}
