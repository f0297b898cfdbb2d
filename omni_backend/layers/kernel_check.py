"""Compares each fast form with the plain one, on a stage's own shapes. That also compiles all that it launches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import prod

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, Segment
from omni_backend.attention.registry import fast_backends
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.block import Block, Shape
from omni_backend.layers.linear import Linear
from omni_backend.ops.dense_attention import cudnn_attention, dense_kernels
from omni_backend.ops.device import Placement, upload
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.joint_attention import CUDNN_LENGTH_MULTIPLE
from omni_backend.ops.modulation import Lines
from omni_backend.ops.plain import KVStore, QkNorm
from omni_backend.ops.registry import KERNELS, Ops, choose_ops
from omni_backend.ops.sampling import Rules

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of any token's norm
TOKENS = 37
ROWS = ((150, 1), (3, 1), (21, 135), (70, 135))  # the context and the queries of each
TOKENS_FOR_WEIGHTS = (3, TOKENS, 150)  # each in another kernel, or other tiles


@dataclass
class Uses:
    """The sizes that one rank gives the kernels, beyond those in its shape. A width is a scale's, or 0 for none."""

    activations: set[int] = field(default_factory=set)
    experts: set[tuple[int, int, int, bool]] = field(default_factory=set)  # inner size, two widths, and `normalised`
    scaled: set[tuple[int, int, int, bool]] = field(default_factory=set)  # outputs, inputs, width, and a bias or not
    vocabularies: set[int] = field(default_factory=set)
    modulations: set[bool] = field(default_factory=set)  # a sandwich or not. A stack that has any has no pages.

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Uses":
        uses = cls()
        for block in blocks:
            uses.activations |= {block.down.weight.shape[-1]} - {0}
            for linear in (block.qkv, block.out, block.gate_up, block.down):
                uses.add_linear(linear)
            if own := block.experts:
                first, second = (scale.width if scale else 0 for scale in (own.gate_up_scale, own.down_scale))
                uses.activations.add(own.down.shape[-1])
                uses.experts.add((own.down.shape[-1], first, second, own.normalised))
        return uses

    def lacks(self, op: str) -> bool:
        used = {"experts": self.experts, "scaled_linear": self.scaled, "sample": self.vocabularies}
        return not (used | {"add_modulate": self.modulations, "add_rms_norm": not self.modulations}).get(op, True)

    def add_linear(self, linear: Linear) -> None:
        if linear.scale:
            self.scaled.add((len(linear.weight), linear.weight.shape[1], linear.scale.width, linear.bias is not None))


@torch.inference_mode()
def check_kernels(shape: Shape, placement: Placement, block_size: int, uses: Uses) -> dict[str, str | None]:
    """For each fast form that the stage would launch, what is wrong with it, or None."""
    trial = _Trial(shape, placement, block_size, uses)
    fast = choose_ops(placement, shape.head_dim)
    causes = {}
    for op in KERNELS if placement.uses_triton else ():
        if uses.lacks(op):
            continue
        outputs = getattr(trial, op)
        causes[op] = trial.compare(partial(outputs, fast), partial(outputs, Ops()))
    if uses.modulations and fast.dense_attention is cudnn_attention:
        outputs = trial.joint_attention
        causes[cudnn_attention.__name__] = trial.compare(partial(outputs, fast), partial(outputs, Ops()))
    for name, backend in () if uses.modulations else fast_backends(placement).items():
        causes[name] = trial.compare_attention(backend, Ops(), list(KVMode))
        if causes[name] is None:  # it will be the one
            for dense in dense_kernels(placement, shape.head_dim):
                causes[dense.__name__] = trial.compare_attention(backend, Ops(dense_attention=dense), [KVMode.UNCACHED])
                if causes[dense.__name__] is None:
                    break
            break
    return causes


class _Trial:
    """Each op's method gives its outputs for every variant that the stage may launch, from seeded inputs."""

    def __init__(self, shape: Shape, placement: Placement, block_size: int, uses: Uses) -> None:
        self._shape, self._placement, self._uses = shape, placement, uses
        self._layout = Layout((0,), shape.kv_heads, shape.head_dim, block_size, placement.dtype_name)
        self._generator = torch.Generator()
        self._branches: list[Tensor | None] = [None]
        if shape.branched:
            self._branches.append(upload(np.arange(TOKENS) % 2, placement.device))

    def compare(self, fast: Callable[[], Iterator[Tensor]], plain: Callable[[], Iterator[Tensor]]) -> str | None:
        expected = self._outputs(plain)
        try:
            found = self._outputs(fast)
        except Exception as error:  # a compiler's errors are of many kinds
            return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
        for ours, theirs in zip(found, expected, strict=True):
            error_size = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-6)).max())
            if not error_size <= TOLERANCE[self._placement.dtype]:
                return f"its relative error is {error_size:.1e}"
        return None

    def compare_attention(self, backend: type[AttentionBackend], ops: Ops, modes: Sequence[KVMode]) -> str | None:
        return self.compare(
            partial(self._attend, backend, ops, modes), partial(self._attend, TorchAttention, ops, modes)
        )

    def add_rms_norm(self, ops: Ops) -> Iterator[Tensor]:
        hidden, delta = (self._random(TOKENS, self._shape.hidden_size) for _ in range(2))
        weight = self._random(2, self._shape.hidden_size)
        for added, branches in product((None, delta), self._branches):
            yield from ops.add_rms_norm(hidden, added, weight, self._shape.rms_norm_eps, branches)

    def add_modulate(self, ops: Ops) -> Iterator[Tensor]:
        hidden, delta = (self._random(TOKENS, self._shape.hidden_size) + 1 for _ in range(2))
        table, runs = self._random(3, 2, self._shape.hidden_size).float(), [(slice(5), 1), (slice(5, TOKENS), 0)]
        lines = Lines(runs, upload((np.arange(TOKENS) < 5).astype(int), self._placement.device))
        for added, sandwich in product((None, delta), self._uses.modulations):
            yield from ops.add_modulate(hidden, added, *table, lines, self._shape.rms_norm_eps, sandwich)

    def joint_attention(self, ops: Ops) -> Iterator[Tensor]:
        lengths = [CUDNN_LENGTH_MULTIPLE + TOKENS, TOKENS]
        q, k, v = self._random(sum(lengths), 3, self._shape.heads, self._shape.head_dim).unbind(1)
        yield ops.joint_attention(q, k, v, lengths)

    def gated_activation(self, ops: Ops) -> Iterator[Tensor]:
        for size in sorted(self._uses.activations):
            yield ops.gated_activation(self._random(TOKENS, 2 * size), self._shape.activation)

    def rope_store(self, ops: Ops) -> Iterator[Tensor]:
        shape, device = self._shape, self._placement.device
        qkv, norm = self._random(TOKENS, shape.heads + 2 * shape.kv_heads, shape.head_dim), None
        angles = self._random(TOKENS, shape.rope_pairs).float()
        if shape.qk_norm:
            weight = self._random(2, 2, shape.head_dim)
            norm = QkNorm(weight, shape.rms_norm_eps, shape.norm_after_rope, shape.qk_norm_groups)
        for stores, branches in product((False, True), self._branches):
            keys, values = (self._random(2 * TOKENS, shape.kv_heads, shape.head_dim) for _ in range(2))
            store = KVStore(keys, values, upload(2 * np.arange(TOKENS, 0, -1) - 1, device)) if stores else None
            cos_sin = torch.stack([angles.cos(), angles.sin()])
            yield from (*ops.rope_store(qkv, shape.kv_heads, cos_sin, norm, branches, store), keys, values)

    def experts(self, ops: Ops) -> Iterator[Tensor]:
        """Two of them, which every token prefers."""
        shape, width, device = self._shape, self._shape.hidden_size, self._placement.device
        for inner, first, second, normalised in sorted(self._uses.experts):
            router, own = self._random(shape.experts, width).float() / width**0.5, range(min(shape.experts, 2))
            router[: len(own), 0] = 1
            gate_up, gate_up_scale = self._weight(first, len(own), 2 * inner, width)
            down, down_scale = self._weight(second, len(own), width, inner)
            mixture = Experts(router, own, gate_up, down, shape.top_k, normalised, gate_up_scale, down_scale)
            for tokens in TOKENS_FOR_WEIGHTS:
                x = self._random(tokens, width)
                x[:, 0] = 4
                for slots in (None, upload(np.arange(tokens), device)):
                    yield ops.experts(x, mixture, shape.activation, slots)

    def scaled_linear(self, ops: Ops) -> Iterator[Tensor]:
        for outputs, inputs, width, biased in sorted(self._uses.scaled):
            weight, bias = self._weight(width, outputs, inputs), self._random(outputs) if biased else None
            for tokens in TOKENS_FOR_WEIGHTS:
                yield ops.scaled_linear(self._random(tokens, inputs), *weight, bias)

    def sample(self, ops: Ops) -> Iterator[Tensor]:
        settings, device = list(product((0.0, 0.7, 1.3), (1.0, 0.8), (0.0, 0.1))), self._placement.device
        for vocabulary in sorted(self._uses.vocabularies):
            logits = 3 * torch.randn(len(settings), vocabulary, generator=self._generator)
            keys = torch.randint(-(2**31), 2**31, (len(settings), 2), generator=self._generator, dtype=torch.int32)
            floors = torch.where(torch.arange(len(settings)) % 3 == 0, logits.median(1).values, -torch.inf)
            rules = Rules(upload(settings, device), upload(keys, device), upload(floors, device))
            tokens = ops.sample(upload(logits, device), rules)
            yield (tokens[:, None] >> torch.arange(32, device=device)) & 1  # as bits, so that no miss is a near one

    def _weight(self, width: int, *size: int) -> tuple[Tensor, Scale | None]:
        """Each line is the one before, moved along a run of noise. Drawing them all would take seconds."""
        lines, inputs = prod(size[:-1]), size[-1]
        noise = self._random(lines + inputs)
        weight = (noise.to(FP8) if width else noise / inputs**0.5).as_strided((lines, inputs), (1, 1))
        scale = (
            Scale((1 + self._random(*size[:-1], -(-inputs // width)).float().abs()) / inputs**0.5, width)
            if width
            else None
        )
        return weight.contiguous().view(size), scale

    def _attend(self, backend: type[AttentionBackend], ops: Ops, modes: Sequence[KVMode]) -> Iterator[Tensor]:
        shape, each = self._shape, pages_for(max(map(sum, ROWS)), self._layout.block_size)
        cache = KVCache(self._layout, each * len(ROWS), self._placement)
        for mode, window in product(modes, (None, 50)):
            segments = []
            for number, (context, count) in enumerate(ROWS):
                causal = context + 1 + np.arange(count)
                image = np.where(causal > context + 1, context + count, causal)  # after a time token
                kv_lens = {KVMode.STORED: causal, KVMode.UNCACHED: image, KVMode.NONE: np.full(count, context)}[mode]
                segments.append(Segment(range(cache.pages - 1 - number, -1, -len(ROWS)), context, kv_lens))
            plan = AttentionMetadata.of(mode, segments)
            cache.tensor[:] = torch.nan
            paged = [
                replace(s, context=0, kv_lens=np.ones(n, int)) for s, n in zip(segments, plan.paged_lens, strict=True)
            ]
            written = upload(AttentionMetadata.of(KVMode.STORED, paged).slots(cache), self._placement.device)
            for half in cache.slots(0):
                half.index_copy_(0, written, self._random(len(written), shape.kv_heads, shape.head_dim))
            qkv = self._random(len(plan.kv_lens), shape.heads + 2 * shape.kv_heads, shape.head_dim)
            q, k, v = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
            attention = backend(cache, ops)
            attention.plan(plan)
            yield attention(0, q, k, v, window)

    def _outputs(self, make: Callable[[], Iterator[Tensor]]) -> list[Tensor]:
        self._generator.manual_seed(0)
        return [output.flatten(1).float().cpu() for output in make()]

    def _random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self._generator).to(self._placement.dtype)
        return upload(values, self._placement.device)
