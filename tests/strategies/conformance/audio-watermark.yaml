rounds: 20
data: {source: "fedsim.clients.multimodal.audio_watermark.babble:utterances", options: {count: 3, seconds: 1}, test: 0}
partition: {name: iid, clients: 3}
clients_per_round: 2
strategy: {codec: {name: mel, tokens: 2}, clips: 1, frames: 10, keys: 10}
