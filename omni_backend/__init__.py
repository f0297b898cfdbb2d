"""Serves multi-stage generative models on NVIDIA Triton Inference Server."""

import os

# Before any library is imported, in every process of ours. An operator can still turn them on.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
