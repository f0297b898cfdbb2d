"""Defines the interface between an engine and its worker. Nothing here imports torch."""
