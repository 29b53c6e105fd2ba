"""FedTreeLoRA and its baselines: methods that give each client a LoRA adapter of its own."""
