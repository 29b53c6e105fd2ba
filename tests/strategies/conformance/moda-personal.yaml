model: {name: moda, path: TINY_VLM, layers: 1, dropout: 0, lora: {rank: 2, dropout: 0}}
data: {source: TINY_PICTURES}
partition: {name: iid, clients: 4}
clients_per_round: 3
rounds: 2
train: {steps: 4, batch_size: 1}
client: {name: moda, pictured: 0}
