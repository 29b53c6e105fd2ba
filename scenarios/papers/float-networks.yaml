# A network with exactly the values and autograd gradients of a table (after Park et al. 2026)
#   fedsim run papers/float-networks                          (512 neighbouring floats)
#   fedsim run papers/float-networks data.source=table.csv    (the columns x, value and gradient)
data: {source: "fedsim.clients.optimization.float_networks.demos:table", options: {kind: random}, validation: 0}
partition: {name: iid, clients: 1}
strategy: float-networks
client: {name: float-networks, activation: relu}              # or elu, gelu, swish, sigmoid, tanh
runtime: {threads: 1}
compare:                                                      # the claim is shown if every compiled row is exact
  seeds: [0, 1, 2]
  grid: {data.options.points: [256], data.options.kind: [random, identity, sine, losses]}
  metric: exact
  better: higher
  arms:
    compiled: {}
    elu: {client.activation: elu}
    gelu: {client.activation: gelu}
    swish: {client.activation: swish}
    sigmoid: {client.activation: sigmoid}
    tanh: {client.activation: tanh}
    cast to float64: {runtime.precision: float64}
    trained mlp:
      strategy: fedavg
      client: float-fitting
      rounds: 10
      train: {optimizer: adam, lr: 0.01, schedule: cosine, batch_size: full, steps: 100, keep_optimizer: true}
