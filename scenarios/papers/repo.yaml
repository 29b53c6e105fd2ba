# RePO: teach distilgpt2 a preference for long words, from pairs that it wrote at two temperatures
#   fedsim run papers/repo
#   fedsim compare papers/repo
# For pairs of your own, see docs/papers/repo.md.
rounds: 1
data: {source: "fedsim.clients.language.repo.demo:pairs"}
partition: {name: iid, clients: 1}
model: {name: pretrained, path: distilbert/distilgpt2, lora: {rank: 8, dropout: 0}}
train: {optimizer: adamw, lr: 5e-4, batch_size: 8}
client: {name: repo, reward: "fedsim.clients.language.repo.demo:long_words", new_tokens: 16, samples: 128}
evaluate: {every: 0}
compare:
  seeds: [0]
  metric: reward
  arms:
    untrained: {rounds: 1, train: {lr: 0, steps: 1}}
    dpo: {client.loss: dpo}
    repo: {}
    repo-det: {client.loss: repo-det}
    dpo-normalised: {client.loss: dpo-normalised}
