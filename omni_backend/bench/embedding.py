"""Compares embeddings from the real server with sentence-transformers, which is given all texts in one list."""

import random
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from omni_backend.bench.contest import OURS, Disagreement, Figure, Runner, contest
from omni_backend.bench.options import Options
from omni_backend.bench.serving import from_clients, serving
from omni_backend.bench.work import counted
from omni_backend.config.roles import Role
from omni_backend.config.settings import ROLE_MODELS
from omni_backend.loading.checkpoint import Checkpoint
from omni_client import Client

TEXTS = 2000
WARM_UP_TEXTS = 100
# The texts range from a query to a passage. Their numbers of words are spread evenly on a logarithmic scale.
FEWEST_WORDS = 4
MOST_WORDS = 160
TEXTS_IN_A_REQUEST = {"batches": 25, "single": 1}  # by part
MAX_ERROR = 1e-4


def texts(number: int) -> list[str]:
    """Returns a round's texts, which are passages of Python's manual."""
    rng = random.Random(number)
    words = [word for word in " ".join(topics.values()).split() if word.rstrip(".,").isalpha()]
    passages = []
    for _ in range(TEXTS if number else WARM_UP_TEXTS):
        length = round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** rng.random())
        start = rng.randrange(len(words) - length)
        passages.append(" ".join(words[start : start + length]))
    return passages


def run(options: Options) -> Iterator[Figure]:
    folder = Checkpoint.locate(options.model or ROLE_MODELS[Role.EMBED]).folder
    rounds = [texts(number) for number in range(options.rounds + 1)]
    with serving("embedding", folder, options) as ours:
        library = _library(str(folder), rounds, options)
        for part in options.parts:
            size = TEXTS_IN_A_REQUEST[part]
            yield contest(
                suite="embedding",
                work=f"{TEXTS} texts of mixed lengths, {size} in a request, {counted(options.clients, 'client')}",
                unit="texts/s",
                amount=TEXTS,
                runners={OURS: partial(_embed, ours.client, rounds, size, options), "sentence-transformers": library},
                compare=partial(_compare, options),
                rounds=options.rounds,
            )


def _embed(client: Client, rounds: list[list[str]], size: int, options: Options, number: int) -> Any:
    passages = rounds[number]
    requests = [passages[start : start + size] for start in range(0, len(passages), size)]
    return np.vstack(from_clients(options.clients, lambda request: client.embed(request).embeddings, requests))


def _library(folder: str, rounds: list[list[str]], options: Options) -> Runner | None:
    """Returns the runner of sentence-transformers, which sorts the list by length. Returns None if it is missing."""
    if find_spec("sentence_transformers") is None:
        return None
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device=options.device, model_kwargs={"dtype": getattr(torch, options.dtype)})
    return lambda number: model.encode(rounds[number])


def _compare(options: Options, ours: list[Any], theirs: list[Any]) -> str:
    error = float(np.abs(np.vstack(ours) - np.vstack(theirs)).max())
    remark = f"values differ by at most {error:.1e}"
    if options.exact and not error <= MAX_ERROR:
        raise Disagreement(f"the embeddings' {remark}, and the limit is {MAX_ERROR}")
    return remark
