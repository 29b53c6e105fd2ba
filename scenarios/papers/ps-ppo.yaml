# PS-PPO: reward distilgpt2 for an early comma, and train on a quarter of the generated tokens
#   fedsim run papers/ps-ppo
#   fedsim compare papers/ps-ppo
# For prompts and a reward of your own, see docs/papers/ps-ppo.md.
rounds: 2
data: {source: "fedsim.clients.language.openings:openings", options: {train: 15}}
partition: {name: iid, clients: 1}
model: {name: pretrained, path: distilbert/distilgpt2, lora: {rank: 8, dropout: 0, targets: all}}
train: {optimizer: adamw, lr: 1e-3, batch_size: 1}  # a round is an epoch, so more clients share the work
client:
  name: ps-ppo
  reward: "fedsim.clients.language.ps_ppo.demo:early_comma"
  new_tokens: 64
  budget: 16
  refresh: 3  # generate three steps' completions in one batch, which is far quicker on a CPU
  may_end: false
  sample_tokens: 8
evaluate: {every: 0}
compare:
  seeds: [0]
  metric: reward
  arms:
    untrained: {rounds: 1, train: {lr: 0, steps: 1}, client: {new_tokens: 8, measure_saving: false}}
    full: {client.law: full}
    ps-ppo: {}
    fixed: {client.law: fixed}
    exponential: {client.law: exponential}
