"""Makes up prompts of a known length, for timing."""

import random

# Common tokenizers give each of these words one token.
WORDS = ("a", "red", "cat", "dog", "on", "the", "old", "blue", "house", "by", "green", "tree", "in", "light", "rain")


def random_prompt(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choices(WORDS, k=tokens))
