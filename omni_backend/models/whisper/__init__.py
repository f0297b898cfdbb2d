"""Whisper, from transformers."""
