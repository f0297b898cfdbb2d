"""Decoder-only language models from transformers."""
