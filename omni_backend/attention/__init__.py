"""Holds the KV cache, the metadata that describes a step's sequences, and the attention backends."""
