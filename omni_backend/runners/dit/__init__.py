"""What the families of diffusion transformers share. Each gives an `Encoder` and a `Transformer` to `stages.load`."""
