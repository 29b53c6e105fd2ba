rounds: 2
model: linear
train.batch_size: full
strategy: {trim: 0.34}
