"""Models from transformers with LoRA adapters. Importing this package does not import transformers."""
