# k-means as a model of one's own. `train_loss` is the mean squared distance to the nearest centre
#   fedsim run examples/k-means/scenario.yaml
rounds: 15
data: {source: digits, task: none}
partition: {name: iid, clients: 4}
model: {name: ./k_means.py:Centres, clusters: 10}
strategy: ./k_means.py:KMeans
privacy: {secure_sum: true}
