model: {name: student, teacher: TINY_VLM, blocks: [0]}
data: {source: TINY_PICTURES}
partition: {name: iid, clients: 2}
clients_per_round: 2
rounds: 2
train: {steps: 1}
client: {name: align-ti, pairs: 1, new_tokens: 2}
