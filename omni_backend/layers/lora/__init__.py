"""Adapters: what one changes, where the layers keep them, and how they reach a library's own layers."""
