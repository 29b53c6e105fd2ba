# A penalty that keeps a quantised autoencoder's codebook from collapsing into a few directions (Zhang et al. 2026)
#   fedsim run papers/vq-spectrum                       (patches of scikit-learn's two photographs)
#   fedsim run papers/vq-spectrum data.source=photos    (a folder of images)
#   fedsim run papers/vq-spectrum partition.clients=3
rounds: 20
data: {source: "fedsim.clients.multimodal.vq_spectrum.demo:patches", validation: 0.1}
partition: {name: iid, clients: 1}
model: {name: vq-autoencoder, quantizer: simvq, codes: 1024, dimensions: 32}
client: {name: vq-spectrum, weight: 1e-6}   # at this size the authors' 1e-3 leaves few codes in use
train: {optimizer: adam, lr: 1e-3, batch_size: 32, steps: 100, keep_optimizer: true}
evaluate: {every: 2}
runtime: {threads: 1, vectorize: false}
compare:
  seeds: [0, 1, 2]
  metric: used_rank
  better: higher
  arms:
    simvq: {client.weight: 0}
    penalty 3e-7: {client.weight: 3e-7}
    penalty 1e-6: {client.weight: 1e-6}
    penalty 1e-5: {client.weight: 1e-5}
    penalty 1e-3: {client.weight: 1e-3}
    penalty 1e-1: {client.weight: 1e-1}
    correlation: {client.form: correlation, client.weight: 1e-3}   # 1e-6 x (K / D)², so about as strong
    plain: {model.quantizer: plain, client.weight: 0}
    ibq: {model.quantizer: ibq, client.weight: 0}
    ibq, penalty 1e-6: {model.quantizer: ibq}
    unquantised: {model.quantizer: none, client.weight: 0}
