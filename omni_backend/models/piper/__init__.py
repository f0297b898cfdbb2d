"""Piper voices, run by onnxruntime."""
