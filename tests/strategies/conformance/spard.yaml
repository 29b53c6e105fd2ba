model: {name: pretrained, path: TINY_CAUSAL, lora: {rank: 2, dropout: 0}}
data: {source: TINY_TEXTS, text: [text], label: label, drop: [site, second]}
partition: {name: dirichlet, clients: 3, alpha: 100.0}
clients_per_round: 2
rounds: 2
train: {steps: 1}
client: {name: spard, mode: none}
strategy: {pool: "fedsim.clients.language.spard.demo:pool", size: 2, corrections: 1}
