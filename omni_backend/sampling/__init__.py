"""The sampler, log probabilities and grammars."""
