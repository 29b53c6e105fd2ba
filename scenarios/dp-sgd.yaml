# Accuracy against epsilon, with differential privacy for each row at 4 sites
#   fedsim compare dp-sgd
#   fedsim run dp-sgd privacy.epsilon=1 privacy.secure_sum=true
rounds: 10
data: {source: digits, test: 0.2}
partition: {name: iid, clients: 4}
model: linear
train: {optimizer: sgd, lr: 1.5, batch_size: 60}
privacy: {level: example, clip: 1, epsilon: 4, delta: 1e-5, audit: true}
compare:
  seeds: [0, 1, 2]
  arms:
    fedavg: {privacy: null}
    epsilon 8: {privacy.epsilon: 8}
    epsilon 4: {privacy.epsilon: 4}
    epsilon 2: {privacy.epsilon: 2}
    epsilon 1: {privacy.epsilon: 1}
    epsilon 0.5: {privacy.epsilon: 0.5}
