"""The blocks of diffusion transformers, which keep no keys and values."""
