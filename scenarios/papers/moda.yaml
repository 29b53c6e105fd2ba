# MoDA: a gate that reads the question, on images of a red digit over a green one
#   fedsim run papers/moda
#   fedsim compare papers/moda
#   fedsim compare papers/moda client.prompt=digit     # only the gate reads the question
# For a model and images of your own, see docs/papers/moda.md.
rounds: 4
data: {source: "fedsim.clients.multimodal.moda.demo:rows"}
partition: {name: iid, clients: 1}
model: {name: moda, path: "demo:digits", lora: {rank: 8, targets: all}}
train: {optimizer: adamw, lr: 3e-3, batch_size: 16, steps: 100, schedule: {name: cosine, floor: 0.1}}
client: {name: moda, gate_rate: 0.3}
evaluate: {every: 0}
compare:
  seeds: [0, 1, 2]
  metric: accuracy
  arms:
    none: {model.gate: none}
    mlp: {model.gate: mlp, client.gate_rate: 0.1}   # each arm has its best learning rate on the validation set
    self-attention: {model.gate: self-attention}
    blind: {model.gate: blind}
    moda: {}
