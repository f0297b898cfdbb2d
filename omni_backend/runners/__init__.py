"""Holds the runners, which turn a stage's requests into model steps, for text generation, diffusion and speech.

The model families in `models` build on these. Start with `Runner` in `base`.
"""
