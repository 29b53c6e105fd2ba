# Align-TI: distil a small vision-language model that answers questions about a grid of four digits
#   fedsim run papers/align-ti
#   fedsim compare papers/align-ti
# For a teacher, a student and examples of your own, see docs/papers/align-ti.md.
rounds: 4
data: {source: "fedsim.clients.multimodal.align_ti.demo:rows"}
partition: {name: iid, clients: 1}
model: {name: student, teacher: "demo:digits", path: "demo:digits", trains: [blocks, projector, embeddings]}
train: {optimizer: adamw, lr: 3e-3, batch_size: 16, steps: 175, schedule: {name: cosine, floor: 0.1}}
strategy: align-ti
client: align-ti
evaluate: {every: 0}
compare:
  seeds: [0, 1, 2]
  metric: accuracy
  arms:
    kd: {client: {iva: 0, tpa: 0}}
    ce: {client: {kd: 0, iva: 0, tpa: 0}}
    iva: {client: {kd: 0, tpa: 0}}
    kd-tpa: {client.iva: 0}
    uniform: {client.layer: uniform}
    kd-longer: {client: {iva: 0, tpa: 0}, train.steps: 280}  # takes about as long as align-ti
    align-ti: {}
