"""Finds checkpoints, and reads their weights, tokenizers and LoRA adapters."""
