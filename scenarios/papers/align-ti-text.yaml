# Align-TI without images: distilgpt2 teaches two of its own blocks, on windows of Python's help text
#   fedsim run papers/align-ti-text
#   fedsim compare papers/align-ti-text
rounds: 1
data: {source: "fedsim.clients.multimodal.align_ti.demo:prose"}
partition: {name: iid, clients: 1}
model: {name: student, teacher: distilbert/distilgpt2, blocks: [0, 3], max_tokens: 16}
train: {optimizer: adamw, lr: 1e-4, batch_size: 4, steps: 40}
client: {name: align-ti, rollouts: 50}
evaluate: {every: 0}
compare:
  seeds: [0]
  metric: rollout_kl
  better: lower
  arms:
    kd: {client.tpa: 0}
    ce: {client: {kd: 0, tpa: 0}}
    kd-longer: {client.tpa: 0, train.steps: 112}   # takes about as long as kd-tpa
    kd-tpa: {}
