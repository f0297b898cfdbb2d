"""Qwen3-Omni: a thinker that writes, a talker that turns its words into codes, and a codec."""
