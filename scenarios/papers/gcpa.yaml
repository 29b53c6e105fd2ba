# One shared space for several encoders, with retrieval between any two (Achara et al. 2026)
#   fedsim run papers/gcpa                               (digits through three small made-up encoders)
#   fedsim run papers/gcpa data.source=embeddings.npz    (a matrix for each encoder)
#   fedsim run papers/gcpa partition.clients=3           (a client for each encoder)
data: {source: "fedsim.clients.multimodal.gcpa.demo:digits"}
partition: {name: iid, clients: 1}
strategy: {name: gcpa, width: 64, batch_size: 512, steps: 2000}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: rank1
  better: higher
  arms:
    gpa: {strategy.method: gpa}
    gcpa: {}
    pairwise: {strategy.method: pairwise}
    gcca: {strategy.method: gcca}
    gcca, textbook: {strategy.method: gcca-ridge}
    no alignment: {strategy.method: none}
