rounds: 2
model: linear
train.batch_size: full
