"""The start-up check: compares the backend with transformers' plain pass, on a small random copy of the model.

Some models compute more than the attention interface shows. They would run, and give wrong tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.config.parallel import ParallelConfig
from omni_backend.distributed.collectives import Collectives
from omni_backend.distributed.mesh import Rank
from omni_backend.kv.layout import Layout
from omni_backend.loading.weights import DummyWeights
from omni_backend.models.transformers_backend.library import (
    Unsupported,
    empty_module,
    failing_as,
    text_config,
    use_attention,
)
from omni_backend.models.transformers_backend.model import TransformersModel
from omni_backend.models.transformers_backend.shrink import TEXT_TOKENS, Shrunk, shrink
from omni_backend.models.transformers_backend.trace import trace_module
from omni_backend.models.transformers_backend.weights import LibraryWeights
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_pass import ModelPass

CPU = Placement(torch.device("cpu"), torch.float32, threads=1)
TOLERANCE = 1e-3  # of the largest logit
ROUNDING = 1e-6  # the relative error between two right computations of a layer
MAX_HALVINGS = 8
MAX_PARAMETERS = 300_000_000
PROMPT_TOKENS = 20
# For each step, the tokens that it takes from each of two sequences: chunks of their prompts, and then decoded ones.
STEPS = ((11, 3), (8, 16), (1, 1))


class Tokens(NamedTuple):
    """Holds what a step needs of some tokens of one sequence."""

    ids: Tensor
    positions: Ints  # [3, tokens]
    kv_lens: Ints
    embeddings: Tensor | None = None  # if they are not those of `ids`

    @classmethod
    def of_text(cls, ids: Tensor) -> "Tokens":
        return cls(ids, np.tile(np.arange(len(ids)), (3, 1)), np.arange(1, len(ids) + 1))

    def part(self, start: int, stop: int) -> "Tokens":
        embeddings = None if self.embeddings is None else self.embeddings[start:stop]
        return Tokens(self.ids[start:stop], self.positions[:, start:stop], self.kv_lens[start:stop], embeddings)


class _StateWeights(DummyWeights):
    """Gives the tensors of a module that is in memory."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(CPU.device, CPU.dtype)
        self._state = module.state_dict()
        self.names = list(self._state)

    def tensor(self, name: str, *sizes: int) -> Tensor:
        return self._state[name]

    def optional(self, name: str, *sizes: int, expected: bool = True) -> Tensor | None:
        return self._state.get(name)


class _PairOfRanks(Collectives):
    """Stands for one of two tensor ranks that take turns in this thread. The second runs in a greenlet."""

    second: greenlet
    second_part: Tensor  # of the sum at which the second rank waits

    def all_reduce(self, x: Tensor) -> Tensor:
        if not self.is_first:
            return x.copy_(getcurrent().parent.switch(x))
        x += self.second_part
        self.second_part = self.second.switch(x)
        return x


class SmallCopy:
    """Holds a shrunken model with random weights twice: as transformers built it, and with our layers."""

    def __init__(self, shrunk: Shrunk, *, fuses: bool, ranks: int = 1) -> None:
        self.shrunk = shrunk
        self.fuses = fuses
        with failing_as("transformers cannot build a small copy of it for the start-up check"):
            # A second try, without fusion, gets other weights: a router's scores may tie by chance.
            self.reference = _random_module(shrunk.config, seed=int(fuses))
            _calm(self.reference)
        self.weights = _StateWeights(self.reference)
        self._models = []
        for number in range(ranks):
            module = empty_module(shrunk.config, CPU.dtype)
            rank = Rank(ParallelConfig(tensor=ranks), number) if ranks > 1 else None
            with failing_as("our layers cannot be put into it"):
                model = TransformersModel(
                    module,
                    trace_module(module),
                    LibraryWeights(self.weights, module, converts=False),
                    replace(CPU, rank=rank),
                    fuses=fuses,
                    ranks=_PairOfRanks(rank) if rank else None,
                )
            self._models.append(model)
        self.model = self._models[0]

    def plain_logits(self, **inputs: Any) -> Tensor:
        with failing_as("transformers cannot run a small copy of it for the start-up check"):
            return self.reference(**inputs, use_cache=False).logits[0]

    def paged_logits(self, seqs: Sequence[Tokens], steps: Sequence[Sequence[int]]) -> list[Tensor]:
        """Returns each sequence's logits. `steps` has, for each step, how many tokens it takes of each sequence."""
        sizes = self.model.model_config
        longest = max(len(seq.ids) for seq in seqs)
        heads = sizes.kv_heads // min(len(self._models), sizes.kv_heads)
        layout = Layout(tuple(range(sizes.num_layers)), heads, sizes.head_dim, block_size=longest, dtype="float32")
        caches = [KVCache(layout, len(seqs), CPU) for _ in self._models]
        done = [0] * len(seqs)
        logits: list[list[Tensor]] = [[] for _ in seqs]
        for counts in steps:
            parts = [seq.part(start, start + count) for seq, start, count in zip(seqs, done, counts, strict=True)]
            with failing_as("it fails with our layers"):
                step_logits = self._step(parts, done, caches)
            for index, own in enumerate(step_logits.split(list(counts))):
                logits[index].append(own)
                done[index] += len(own)
        return [torch.cat(own) for own in logits]

    def _step(self, parts: Sequence[Tokens], contexts: Sequence[int], caches: Sequence[KVCache]) -> Tensor:
        positions = np.hstack([part.positions for part in parts])
        hidden, cos_sin = self.model.step_inputs(torch.cat([part.ids for part in parts]), positions)
        if embeddings := [part.embeddings for part in parts if part.embeddings is not None]:
            hidden = torch.cat(embeddings)
        seqs = [SeqMetadata([page], contexts[page], part.kv_lens) for page, part in enumerate(parts)]
        metadata = AttentionMetadata.of(KVMode.STORED, seqs)

        def run_rank(number: int) -> Tensor:
            eager = ModelPass(self._models[number], AdapterManager(None, CPU))
            return eager.forward(hidden, eager.prepare(ModelInput(hidden, cos_sin, metadata, caches[number])))

        if isinstance(ranks := self.model.ranks, _PairOfRanks):
            ranks.second = greenlet(run_rank)
            ranks.second_part = ranks.second.switch(1)
        return self.model.compute_logits(run_rank(0))


def _random_module(config: Any, seed: int) -> Any:
    """Builds transformers' module with weights at which attention is far from uniform, so that a mistake shows."""
    module = empty_module(config, CPU.dtype)
    if sum(parameter.numel() for parameter in module.parameters()) > MAX_PARAMETERS:
        raise ValueError("its config has sizes that the check does not know")
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            fan_in = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            state[name] = noise / max(fan_in, 1) ** 0.5
        else:
            state[name] = 0.2 * noise + (0 if name.endswith("bias") else 1)
    module.load_state_dict(state, assign=True, strict=False)
    use_attention(module, text_config(module.config), "eager")
    return module


def _calm(module: Any) -> None:
    """Halves the weights while the module amplifies rounding errors so much that two right passes would differ.

    That happens in a deep model whose config has large multipliers, which suit its trained weights.
    """
    prompt = _prompts()[:1]
    embeddings = module.get_input_embeddings().weight
    noise = ROUNDING * torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
    for _ in range(MAX_HALVINGS):
        logits = module(input_ids=prompt, use_cache=False).logits
        embeddings *= 1 + noise
        if _error(module(input_ids=prompt, use_cache=False).logits, logits) < TOLERANCE / 10:
            return
        for parameter in module.parameters():
            parameter /= 2


def _prompts() -> Tensor:
    return torch.randint(TEXT_TOKENS, (2, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))


def _error(found: Tensor, wanted: Tensor) -> float:
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


def is_close(found: Tensor, wanted: Tensor) -> bool:
    return _error(found, wanted) <= TOLERANCE


def require_equal(found: Tensor, wanted: Tensor, cause: str) -> None:
    if not is_close(found, wanted):
        error = _error(found, wanted)
        raise Unsupported(f"in the start-up check its logits differ from transformers' by {error:.1%} {cause}")


def _compare_text(copy: SmallCopy) -> None:
    prompts = _prompts()
    wanted = torch.cat([copy.plain_logits(input_ids=prompt[None]) for prompt in prompts])
    seqs = [Tokens.of_text(prompt) for prompt in prompts]
    found = torch.cat(copy.paged_logits(seqs, STEPS))
    if is_close(found, wanted):
        return
    (alone,) = copy.paged_logits(seqs[:1], [[PROMPT_TOKENS]])
    require_equal(alone, wanted[:PROMPT_TOKENS], "on a whole prompt, so it has attention or positions of its own kind")
    cause = "on packed and chunked prompts, so it ignores position_ids or mixes tokens outside attention"
    require_equal(found, wanted, cause)


def _compare_with_cache(copy: SmallCopy) -> None:
    """Refuses a model that `generate` computes otherwise than the plain pass, since the backend follows the latter."""
    prompt = _prompts()[:1]
    with failing_as("transformers cannot decode a small copy of it for the start-up check"):
        cache = copy.reference(input_ids=prompt[:, :-1], use_cache=True).cache
        decoded = copy.reference(input_ids=prompt[:, -1:], cache=cache, use_cache=True).logits[0]
    require_equal(
        copy.plain_logits(input_ids=prompt)[-1:], decoded, "in decoding, so its KV cache has rules of its own"
    )


@torch.inference_mode()
def check_text(config: Any, is_split: bool) -> SmallCopy:
    """Returns the copy that equals transformers: with fused layers if possible. `is_split` checks tensor ranks too."""
    ranks = 2 if is_split else 1
    try:
        copy = SmallCopy(shrink(config, kv_heads=ranks), fuses=True, ranks=ranks)
        _compare_text(copy)
    except Unsupported:
        copy = SmallCopy(shrink(config, kv_heads=2), fuses=False, ranks=ranks)
        _compare_text(copy)
    _compare_with_cache(copy)
    return copy
