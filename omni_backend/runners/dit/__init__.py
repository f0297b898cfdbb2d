"""What the families of diffusion transformers share. Each gives an `Encoder` and a `Denoiser` to `load_stage`."""
