"""Decodes and encodes images, audio and video."""
