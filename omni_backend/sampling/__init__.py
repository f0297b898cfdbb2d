"""Samples tokens, computes log probabilities, and enforces grammars."""
