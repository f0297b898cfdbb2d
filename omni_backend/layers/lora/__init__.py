"""Applies LoRA adapters to layers.

- `update` describes what an adapter adds to a layer.
- `slots` holds the adapters of this package's layers, where each token may have a different adapter.
- `hooks` applies one adapter to modules of transformers or diffusers.
"""
