"""Holds what the families that transcribe speech share."""
