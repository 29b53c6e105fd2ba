data: {source: ./reviews.py:Reviews, collate: ./reviews.py:collate}
partition: {name: dirichlet, clients: 3, alpha: 2}
model: ./reviews.py:Reader
client: ./own_loop.py:OwnLoop
train: {batch_size: 16}
rounds: 6
