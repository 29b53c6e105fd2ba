# A keyed mark on clusters of audio tokens, which outlasts decoding and edits (Milis et al. 2026)
#   fedsim run papers/audio-watermark                           (10 minutes of made-up speech)
#   fedsim run papers/audio-watermark data.source=recordings    (a folder of WAV files)
data: {source: "fedsim.clients.multimodal.audio_watermark.babble:utterances", test: 0.2}
partition: {name: iid, clients: 1}
# The mel codec confuses few tokens, so this adds noise. The paper has no noise, and a resolution near 1.
client: {name: audio-watermark, noise: 20}
strategy: {name: audio-watermark, codec: {name: mel}, generator: bigram, resolution: 8}
runtime: {threads: 1}
compare:
  seeds: [0, 1, 2]
  metric: evidence_noise
  better: higher
  arms:
    raw tokens: {strategy.groups: tokens}
    clusters: {}
    random groups: {strategy.groups: random}
    unmarked: {strategy.delta: 0}
