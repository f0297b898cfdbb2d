"""Holds the code that all diffusion transformers (DiTs) share.

A model family subclasses `Encoder` and `Denoiser`, and passes both classes to `load_stage`.
"""
