# fedsim run examples/three-levels/scenario.yaml
rounds: 300
data: {source: digits, validation: 0.2}
partition: {name: dirichlet, clients: 9, alpha: 1.0}
model: linear
topology: torus
train: {lr: 3.0}
strategy: {name: klevel, problem: ./pipeline.py:Pipeline}
