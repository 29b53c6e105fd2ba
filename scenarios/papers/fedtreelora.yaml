# FedTreeLoRA: a LoRA adapter for each of 8 offices, which fall into two groups that label tickets differently
#   fedsim run papers/fedtreelora        # fetches a 90 MB model from the Hugging Face hub, once
#   fedsim predict runs/fedtreelora new.csv --client Lyon
#   fedsim compare papers/fedtreelora    # the baselines: 24 runs
rounds: 8  # the warm-up included
data: {source: tickets, text: [text], label: label, test: 0.5}
partition: {name: site, column: office}
model: {name: pretrained, path: sentence-transformers/all-MiniLM-L6-v2, max_tokens: 24, lora: {rank: 4}, head: frozen}
train: {optimizer: adamw, lr: 3e-3, batch_size: 16}
strategy: {name: fedtreelora, warmup: 3}
evaluate: {every: 2}
compare:
  seeds: [0, 1, 2]
  metric: client_accuracy
  arms:
    fedtreelora: {}
    fedavg-lora: {strategy: fedavg-lora}
    fine-tuned: {strategy: {name: fedavg-lora, finetune: true}}
    local: {strategy: local}
    fedsa: {strategy: fedsa}
    feddpa: {strategy: feddpa}
    fedalt: {strategy: fedalt}
    fedlease: {strategy: {name: fedlease, warmup: 3}}
