# SPARD: distilgpt2 learns a harmless policy in round 1, and is then tuned on rows of which 9% break it
#   fedsim run papers/spard
#   fedsim compare papers/spard
# For rows and a policy of your own, see docs/papers/spard.md.
rounds: 2
data: {source: "fedsim.clients.language.spard.demo:task"}
partition: {name: iid, clients: 1}
model: {name: pretrained, path: distilbert/distilgpt2, lora: {rank: 8, dropout: 0, targets: all}}
evaluate: {every: 0}
train: {optimizer: adamw, lr: 1e-3, batch_size: 8}
client:
  name: spard
  pool: "fedsim.clients.language.spard.demo:pool"
  probes: "fedsim.clients.language.spard.demo:probes"
  lessons: "fedsim.clients.language.spard.demo:lessons"
compare:
  seeds: [0, 1, 2]
  metric: violation
  better: lower
  arms:
    sft: {client.mode: none}
    spard: {}
    paper-settings: {client: {mode: projection, tau: 0.2, delta: 0.1, embeddings: raw, corrections: 1}}
    safeinstr: {client: {mode: mix, selection: random}}
    spag-random: {client.selection: random}
    spag-relevant: {client.selection: relevant}
