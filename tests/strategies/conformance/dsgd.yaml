partition: {clients: 4}
clients_per_round: 3
model: linear
train: {batch_size: 24}
