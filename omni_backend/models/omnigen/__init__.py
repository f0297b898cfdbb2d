"""OmniGen, split into a prompt stage and a denoising stage."""
