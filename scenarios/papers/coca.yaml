# COCA on distilgpt2, with a harmless policy (decline gardening), tested on framings that it never saw
#   fedsim run papers/coca
#   fedsim run papers/coca partition.clients=3       # each client has other sub-topics
#   fedsim compare papers/coca
rounds: 2                                            # 60 steps
data: {source: "fedsim.clients.language.coca.demo:requests", options: {train: 120, direct: 20, framed: 40}}
partition: {name: iid, clients: 1, shuffle: false}
model: {name: reft, path: distilbert/distilgpt2, rank: 8}
client: {name: coca, format: compact, declines: [Sorry], answers: [Sure], max_new_tokens: 40}
train: {optimizer: adamw, lr: 3e-3, batch_size: 8}
compare:
  metric: ood_error
  better: lower
  seeds: [0, 1, 2]
  arms:
    vanilla: {client: {targets: plain}}
    coca: {}
    generic-concept: {client: {targets: generic}}
