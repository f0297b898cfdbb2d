"""Compares each kernel with its plain op, at a stage's own sizes. On a GPU, that also compiles the kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend, Softmax
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, SeqMetadata
from omni_backend.attention.registry import fast_backends
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers import recurrent_check, streaming_conv_check
from omni_backend.layers.kernel_uses import KernelUses, RopeUse
from omni_backend.ops.dense_attention import cudnn_attention, dense_kernels
from omni_backend.ops.device import Placement, upload
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.grouped import GroupFormat, random_matrix
from omni_backend.ops.joint_attention import CUDNN_LENGTH_MULTIPLE
from omni_backend.ops.lora import AdapterMapping, LoraWeights
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.modulation import FIRST_ROW_FOR_ALL, TokenRows
from omni_backend.ops.plain import KVStore, QkNorm
from omni_backend.ops.registry import KERNELS, NATIVE_OPS, Ops, choose_ops
from omni_backend.ops.sampling import Rules

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # relative to each token's norm
EPS = 1e-6
TOKENS = 37
WIDTH = 256  # for the ops whose sizes the layers do not record
INT8_PER_UNIT = 256  # which keeps random weights of that width within int8
SEQUENCES = ((150, 1), (3, 1), (21, 135), (70, 135))  # for attention: each one's context and number of queries
WINDOWS = (None, 50)
TOKENS_FOR_WEIGHTS = (3, TOKENS, 150)  # a matrix product has other kernels or tiles for each of these
TOKENS_FOR_GROUPS = (1, 3, TOKENS, 257)  # and so has the product with a `GroupedMatrix`
TEMPERATURES = (0.0, 0.7, 1.3)
TOP_PS = (1.0, 0.8)
MIN_PS = (0.0, 0.1)


@torch.inference_mode()
def check_kernels(uses: KernelUses, placement: Placement, block_size: int, head_dim: int) -> dict[str, str | None]:
    """Returns, for each kernel that the stage would launch, what is wrong with it, or None."""
    trial = _Trial(uses, placement, block_size)
    fast = choose_ops(placement, head_dim)
    causes = {}
    for op in _fast_ops(uses, placement):
        outputs = getattr(trial, op)
        causes[op] = trial.compare(partial(outputs, fast), partial(outputs, Ops()))
    if uses.joint_attentions and fast.dense_attention is cudnn_attention:
        outputs = trial.joint_attention
        causes[cudnn_attention.__name__] = trial.compare(partial(outputs, fast), partial(outputs, Ops()))
    if uses.attentions:
        causes |= _check_attention(trial, fast, placement, head_dim)
    return causes


def _fast_ops(uses: KernelUses, placement: Placement) -> list[str]:
    """Returns the names of the ops that the model calls, and that have a kernel here."""
    if placement.uses_triton:
        return [op for op in KERNELS if uses.includes(op)]
    if not placement.uses_native:
        return []
    names = []
    for op in NATIVE_OPS:
        if op in KERNELS and not uses.includes(op):
            continue
        if op == "joint_attention" and not uses.joint_attentions:
            continue
        names.append(op)
    return names


def _check_attention(trial: "_Trial", fast: Ops, placement: Placement, head_dim: int) -> dict[str, str | None]:
    """Checks the backends until one passes, and then the dense kernels with that one."""
    causes = {}
    for name, backend in fast_backends(placement).items():
        causes[name] = trial.compare_attention(backend, Ops(native=fast.native), list(KVMode))
        if causes[name] is not None:
            continue
        for dense in dense_kernels(placement, head_dim):
            causes[dense.__name__] = trial.compare_attention(backend, Ops(dense_attention=dense), [KVMode.UNCACHED])
            if causes[dense.__name__] is None:
                break
        break
    return causes


class _Trial:
    """Runs ops on seeded inputs. It has a method for each op, which yields the outputs of all variants in use."""

    def __init__(self, uses: KernelUses, placement: Placement, block_size: int) -> None:
        self._uses = uses
        self._placement = placement
        self._block_size = block_size
        self._generator = torch.Generator()
        # A norm's weight has several rows in a model with two branches, and with an adapter that changes it.
        self._weight_rows = (None, upload(np.arange(TOKENS) % 2, placement.device))

    def compare(self, fast: Callable[[], Iterator[Tensor]], plain: Callable[[], Iterator[Tensor]]) -> str | None:
        expected = self._outputs(plain)
        try:
            found = self._outputs(fast)
        except Exception as error:  # a compiler's errors are of many kinds
            return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
        for ours, theirs in zip(found, expected, strict=True):
            errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=EPS)
            error_size = float(errors.max())
            if not error_size <= TOLERANCE[self._placement.dtype]:
                return f"its relative error is {error_size:.1e}"
        return None

    def compare_attention(self, backend: type[AttentionBackend], ops: Ops, modes: Sequence[KVMode]) -> str | None:
        fast = partial(self._attend, backend, ops, modes)
        plain = partial(self._attend, TorchAttention, ops, modes)
        return self.compare(fast, plain)

    def add_rms_norm(self, ops: Ops) -> Iterator[Tensor]:
        for width, dtype in product(self._uses.rms_norms, self._uses.norm_dtypes):
            hidden = self._random(TOKENS, width)
            delta = self._random(TOKENS, width)
            weight = self._random(2, width).to(dtype)
            for added, rows in product((None, delta), self._weight_rows):
                yield from ops.add_rms_norm(hidden, added, weight, EPS, rows)

    def add_modulate(self, ops: Ops) -> Iterator[Tensor]:
        runs = [(slice(5), 1), (slice(5, TOKENS), 0)]
        token_rows = TokenRows(runs, upload((np.arange(TOKENS) < 5).astype(int), self._placement.device))
        for width, sandwich in self._uses.modulations:
            hidden = self._random(TOKENS, width) + 1
            delta = self._random(TOKENS, width) + 1
            gate, scale, shift = self._random(3, 2, width).float()
            for added in (None, delta):
                for rows in (token_rows, FIRST_ROW_FOR_ALL):
                    yield from ops.add_modulate(hidden, added, gate, scale, shift, rows, EPS, sandwich)

    def joint_attention(self, ops: Ops) -> Iterator[Tensor]:
        lengths = [CUDNN_LENGTH_MULTIPLE + TOKENS, TOKENS]
        for use in self._uses.joint_attentions:
            q, k, v = self._random(sum(lengths), 3, use.heads, use.head_dim).unbind(1)
            yield ops.joint_attention(q, k, v, lengths)

    def gated_activation(self, ops: Ops) -> Iterator[Tensor]:
        for size, activation in self._uses.activations:
            yield ops.gated_activation(self._random(TOKENS, 2 * size), activation)

    def rope_store(self, ops: Ops) -> Iterator[Tensor]:
        slots = upload(2 * np.arange(TOKENS, 0, -1) - 1, self._placement.device)
        for use in self._uses.ropes:
            qkv = self._random(TOKENS, use.heads + 2 * use.kv_heads, use.head_dim)
            angles = self._random(TOKENS, use.pairs).float()
            cos_sin = torch.stack([angles.cos(), angles.sin()])
            for stores, (norm, rows) in product((False, True), self._qk_norms(use)):
                keys = self._random(2 * TOKENS, use.kv_heads, use.head_dim)
                values = self._random(2 * TOKENS, use.kv_heads, use.head_dim)
                store = KVStore(keys, values, slots) if stores else None
                yield from ops.rope_store(qkv, use.kv_heads, cos_sin, norm, rows, store)
                yield keys
                yield values

    def _qk_norms(self, use: RopeUse) -> list[tuple[QkNorm | None, Tensor | None]]:
        """Returns each variant of a norm over the heads, with each token's row in its weight."""
        if not use.norm_groups:
            return [(None, None)]
        variants: list[tuple[QkNorm | None, Tensor | None]] = []
        for dtype, rows in product(self._uses.norm_dtypes, self._weight_rows):
            weight = self._random(2, 2, use.head_dim).to(dtype)
            variants.append((QkNorm(weight, EPS, use.norm_after_rope, use.norm_groups), rows))
        return variants

    def causal_conv(self, ops: Ops) -> Iterator[Tensor]:
        return recurrent_check.causal_conv(self._uses, ops, self._random)

    def gated_delta_rule(self, ops: Ops) -> Iterator[Tensor]:
        return recurrent_check.gated_delta_rule(self._uses, ops, self._random)

    def gated_rms_norm(self, ops: Ops) -> Iterator[Tensor]:
        return recurrent_check.gated_rms_norm(self._uses, ops, self._random)

    def sigmoid_gate(self, ops: Ops) -> Iterator[Tensor]:
        return recurrent_check.sigmoid_gate(self._uses, ops, self._random)

    def streaming_conv(self, ops: Ops) -> Iterator[Tensor]:
        return streaming_conv_check.streaming_conv(self._uses, ops, self._random)

    def add(self, ops: Ops) -> Iterator[Tensor]:
        yield ops.add(self._random(TOKENS, WIDTH), self._random(TOKENS, WIDTH))

    def gelu_(self, ops: Ops) -> Iterator[Tensor]:
        yield ops.gelu_(self._random(TOKENS, WIDTH))

    def linear(self, ops: Ops) -> Iterator[Tensor]:
        """Multiplies by weights in the model's dtype, by weights that are whole in bfloat16, and by int8 weights."""
        weight, _ = self._weight(0, WIDTH, WIDTH)
        scale = Scale(torch.full((WIDTH, 1), 1 / INT8_PER_UNIT), WIDTH)
        matrices = [
            Matrix(weight),
            Matrix(weight.bfloat16().to(weight.dtype)),
            Matrix((weight * INT8_PER_UNIT).to(torch.int8), scale),
        ]
        for matrix, tokens in product(map(ops.pack, matrices), TOKENS_FOR_WEIGHTS):
            yield ops.linear(self._random(tokens, WIDTH), matrix, self._random(WIDTH))

    def add_linear(self, ops: Ops) -> Iterator[Tensor]:
        weight, _ = self._weight(0, WIDTH, WIDTH)
        y = self._random(TOKENS, WIDTH)
        ops.add_linear(y, self._random(TOKENS, WIDTH), ops.pack(Matrix(weight)))
        yield y

    def add_lora(self, ops: Ops) -> Iterator[Tensor]:
        used = [slice(0, 0), slice(0, 8), slice(8, 13)]
        weights = LoraWeights(
            down=self._random(13, WIDTH),
            up=self._random(13, WIDTH),
            owners=torch.tensor([1] * 8 + [2] * 5),
            used=used,
            used_bounds=torch.tensor([(ranks.start, ranks.stop) for ranks in used]),
        )
        slots = torch.arange(TOKENS)[:, None] // 5 % len(used)
        y = self._random(TOKENS, WIDTH)
        ops.add_lora(y, self._random(TOKENS, WIDTH), weights, AdapterMapping(slots))
        yield y

    def experts(self, ops: Ops) -> Iterator[Tensor]:
        """Loads only two of the experts, and makes every token prefer those."""
        for use in self._uses.experts:
            width = use.hidden_size
            own = range(min(use.experts, 2))
            router = self._random(use.experts, width).float() / width**0.5
            router[: len(own), 0] = 1
            gate_up = self._matrix(use.gate_up_format, use.gate_up_scale_width, len(own), 2 * use.inner_size, width)
            down = self._matrix(use.down_format, use.down_scale_width, len(own), width, use.inner_size)
            mixture = Experts(router, own, ops.pack(gate_up), ops.pack(down), use.top_k, use.normalised)
            if use.has_biases:
                gate_up_bias = self._random(len(own), 2 * use.inner_size)
                mixture = replace(mixture, gate_up_bias=gate_up_bias, down_bias=self._random(len(own), width))
            for tokens in TOKENS_FOR_WEIGHTS:
                x = self._random(tokens, width)
                x[:, 0] = 4
                for slots in (None, upload(np.arange(tokens), self._placement.device)):
                    yield ops.experts(x, mixture, use.activation, slots)

    def scaled_linear(self, ops: Ops) -> Iterator[Tensor]:
        for outputs, inputs, scale_width, has_bias in sorted(self._uses.scaled_linears):
            weight, scale = self._weight(scale_width, outputs, inputs)
            bias = self._random(outputs) if has_bias else None
            for tokens in TOKENS_FOR_WEIGHTS:
                yield ops.scaled_linear(self._random(tokens, inputs), weight, scale, bias)

    def grouped_linear(self, ops: Ops) -> Iterator[Tensor]:
        for outputs, inputs, form, has_bias in self._uses.grouped_linears:
            matrix = ops.pack(self._matrix(form, 0, outputs, inputs))
            bias = self._random(outputs) if has_bias else None
            for tokens in TOKENS_FOR_GROUPS:
                yield ops.grouped_linear(self._random(tokens, inputs), matrix, bias)

    def sample(self, ops: Ops) -> Iterator[Tensor]:
        device = self._placement.device
        settings = list(product(TEMPERATURES, TOP_PS, MIN_PS))
        requests = len(settings)
        for vocabulary in sorted(self._uses.vocabularies):
            logits = 3 * torch.randn(requests, vocabulary, generator=self._generator)
            keys = torch.randint(-(2**31), 2**31, (requests, 2), generator=self._generator, dtype=torch.int32)
            has_top_k = torch.arange(requests) % 3 == 0
            floors = torch.where(has_top_k, logits.median(1).values, -torch.inf)
            rules = Rules(upload(settings, device), upload(keys, device), upload(floors, device))
            tokens = ops.sample(upload(logits, device), rules)
            # The tokens are compared by their bits, so that a neighbouring token does not pass as a small error.
            yield (tokens[:, None] >> torch.arange(32, device=device)) & 1

    def _matrix(self, form: GroupFormat | None, scale_width: int, *size: int) -> Matrix:
        if form:
            return random_matrix(form, size, self._placement.device)
        return Matrix(*self._weight(scale_width, *size))

    def _weight(self, scale_width: int, *size: int) -> tuple[Tensor, Scale | None]:
        """Returns a random weight. With a `scale_width`, it is in fp8, and has a scale for each so many inputs.

        Each row is the one before it, shifted by one. Generating all of them at random would take seconds.
        """
        *outer, inputs = size
        rows = prod(outer)
        noise = self._random(rows + inputs)
        values = noise.to(FP8) if scale_width else noise / inputs**0.5
        weight = values.as_strided((rows, inputs), (1, 1)).contiguous().view(size)
        if not scale_width:
            return weight, None
        scales = 1 + self._random(*outer, ceil(inputs / scale_width)).float().abs()
        return weight, Scale(scales / inputs**0.5, scale_width)

    def _attend(self, backend: type[AttentionBackend], ops: Ops, modes: Sequence[KVMode]) -> Iterator[Tensor]:
        pages = len(SEQUENCES) * pages_for(max(map(sum, SEQUENCES)), self._block_size)
        for use in self._uses.attentions:
            layout = Layout((0,), use.kv_heads, use.head_dim, self._block_size, self._placement.dtype_name)
            cache = KVCache(layout, pages, self._placement)
            for mode, window in product(modes, WINDOWS):
                seqs = _attending_seqs(mode, pages)
                metadata = AttentionMetadata.of(mode, seqs)
                self._fill_pages(cache, seqs, metadata.paged_lens)
                qkv = self._random(len(metadata.kv_lens), use.heads + 2 * use.kv_heads, use.head_dim)
                q, k, v = qkv.split([use.heads, use.kv_heads, use.kv_heads], dim=1)
                attention = backend(cache, ops)
                attention.plan(metadata)
                sinks = self._random(use.heads).float() if use.has_sinks else None
                yield attention(0, q, k, v, window, Softmax(use.scale, use.soft_cap, sinks))

    def _fill_pages(self, cache: KVCache, seqs: Sequence[SeqMetadata], lengths: Ints) -> None:
        """Gives each sequence so many random keys and values. All other slots hold NaN, which shows a stray read."""
        cache.tensor[:] = torch.nan
        prompts = []
        for seq, length in zip(seqs, lengths, strict=True):
            prompts.append(replace(seq, context=0, kv_lens=np.ones(length, int)))
        slots = upload(AttentionMetadata.of(KVMode.STORED, prompts).slots(cache), self._placement.device)
        for keys_or_values in cache.slots(0):
            keys_or_values.index_copy_(0, slots, self._random(len(slots), cache.layout.heads, cache.layout.head_dim))

    def _outputs(self, make: Callable[[], Iterator[Tensor]]) -> list[Tensor]:
        self._generator.manual_seed(0)
        return [output.flatten(1).float().cpu() for output in make()]

    def _random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self._generator).to(self._placement.dtype)
        return upload(values, self._placement.device)


def _attending_seqs(mode: KVMode, pages: int) -> list[SeqMetadata]:
    """Returns a step of `SEQUENCES`, whose pages are interleaved and in falling order."""
    seqs = []
    for index, (context, queries) in enumerate(SEQUENCES):
        own_pages = range(pages - 1 - index, -1, -len(SEQUENCES))
        seqs.append(SeqMetadata(own_pages, context, _kv_lens(mode, context, queries)))
    return seqs


def _kv_lens(mode: KVMode, context: int, queries: int) -> Ints:
    """Returns the mask that is usual in a mode: causal text, an image after a time token, or cross attention."""
    if mode is KVMode.STORED:
        return context + 1 + np.arange(queries)
    if mode is KVMode.NONE:
        return np.full(queries, context)
    kv_lens = np.full(queries, context + queries)
    kv_lens[0] = context + 1
    return kv_lens
