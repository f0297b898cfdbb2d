"""Renders chat templates, and parses and detokenizes generated text."""
