# FedTreeLoRA at the paper's FLAN size, for a GPU: 8-bit LLaMA-2-7B, 8 clients, rank 8
# The model, clients, rank and distance are the paper's. The other values are ours.
# It needs the extra `quantize`, access to the gated model, and rows of instruction, output and client. The paper gives
# its 8 clients 4 FLAN tasks; github.com/Lydia-yang/FedDPA publishes 8 tasks of 300 training rows to choose from.
#   fedsim run papers/fedtreelora-flan data.source=flan.jsonl
rounds: 25
data: {source: flan.jsonl, task: generation, text: [instruction], label: output, test: 0.2}
partition: {name: site, column: client}
model:
  name: pretrained
  path: meta-llama/Llama-2-7b-hf
  bits: 8
  dtype: bfloat16
  checkpointing: true
  max_tokens: 512
  lora: {rank: 8, alpha: 16, dropout: 0.05}
train: {optimizer: adamw, lr: 3e-4, batch_size: 16, micro_batch: 4, epochs: 2}
strategy: {name: fedtreelora, warmup: 5, distance: frobenius}
evaluate: {every: 0}
compare:
  metric: client_rouge1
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
