"""Tracks KV pages, reservations and the prefix cache. It works with page numbers, and has no tensors."""
