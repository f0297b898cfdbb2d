"""Cosmos3 Omni, for pictures: its tower for text is the first stage, and its tower for pictures the second."""
