model: {name: student, teacher: TINY_VLM, blocks: [0]}
data: {source: TINY_PICTURES}
partition: {name: iid, clients: 4}
clients_per_round: 3
rounds: 2
train: {steps: 4, batch_size: 1}
client: {name: align-ti, pairs: 1, rollouts: 0}  # real sites would each sample their own
