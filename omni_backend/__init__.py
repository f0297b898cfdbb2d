"""Serves multi-stage generative models on NVIDIA Triton Inference Server."""
