# The spectrum of a codebook that exists already (Zhang et al. 2026). Nothing is trained.
#   fedsim run papers/vq-codebook                                  (a made-up codebook that has collapsed)
#   fedsim run papers/vq-codebook data.source=vqgan.safetensors    (or an .npy file, or a folder of either)
data: {source: "fedsim.clients.multimodal.vq_spectrum.demo:collapsed_codebook"}
partition: {name: iid, clients: 1}
client: codebook-report
