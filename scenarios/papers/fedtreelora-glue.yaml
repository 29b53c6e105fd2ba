# FedTreeLoRA at the paper's GLUE size, for a GPU: RoBERTa-large, 20 clients, Dirichlet 0.5, rank 4
# The model, clients, skew, rank and distance are the paper's. The other values are ours.
# For QNLI: data.source=QNLI/train.tsv data.test=QNLI/dev.tsv data.text=[question,sentence]
rounds: 25
data: {source: sst2, text: [sentence], label: label}
partition: {name: dirichlet, clients: 20, alpha: 0.5}
model:
  name: pretrained
  path: FacebookAI/roberta-large
  max_tokens: 128
  lora: {rank: 4, alpha: 16, dropout: 0.05}
  head: frozen
train: {optimizer: adamw, lr: 3e-3, batch_size: 128, micro_batch: 32, epochs: 2}
strategy: {name: fedtreelora, warmup: 5, distance: frobenius}
evaluate: {every: 5}
compare:
  metric: client_accuracy
  workers: 1
  arms:
    fedtreelora: {}
    fedavg-lora: {strategy: fedavg-lora}
    fine-tuned: {strategy: {name: fedavg-lora, finetune: true}}
    local: {strategy: local}
    fedsa: {strategy: fedsa}
    feddpa: {strategy: feddpa}
    fedalt: {strategy: fedalt}
    fedlease: {strategy: {name: fedlease, warmup: 5}}
    fixed-c 4: {strategy.fixed_c: 4}
    fixed-c 8: {strategy.fixed_c: 8}
    independent: {strategy.independent: true}
    cluster-only: {strategy.cluster_only: true}
