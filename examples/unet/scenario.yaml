data: {source: ./federated.py:hospitals, task: ./federated.py:Lesions}
partition: site
model: ./project.py:UNet
train: {lr: 0.1, momentum: 0.9, batch_size: 8}
rounds: 10
