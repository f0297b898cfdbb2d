"""A `CausalLM` whose forward pass is that of transformers' decoder."""

import copy
import math
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import TiedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.model import weight_bytes
from omni_backend.models.transformers_backend.fusion import AttentionMatch, NativeSums, NoRotaryEmbedding
from omni_backend.models.transformers_backend.layers import (
    ATTENTION_IMPLEMENTATION,
    NO_ROTATION,
    GivenEmbeddings,
    GivenHiddenStates,
    PagedAttention,
    Step,
    Tokenwise,
)
from omni_backend.models.transformers_backend.library import (
    Unsupported,
    is_within,
    max_model_len,
    text_config,
    use_attention,
)
from omni_backend.models.transformers_backend.replace import Replacer, has_plain_experts, top_k_of
from omni_backend.models.transformers_backend.trace import Trace, is_experts
from omni_backend.models.transformers_backend.weights import LibraryWeights
from omni_backend.ops.device import Placement, upload

MROPE_AXES = 3  # time, row and column
# A step's `cos_sin` reaches every rank and every graph, so it also carries the token ids and the positions, which
# transformers' code needs. These are its columns when it is viewed as int64. The first holds `NO_ROTATION`.
_TOKEN_COLUMN = 1
_FIRST_POSITION_COLUMN = 2


class TransformersModel(CausalLM):
    """Its blocks are only the attention layers. The rest of the model lies in `decoder`, which runs as a whole."""

    def __init__(
        self,
        module: Any,
        trace: Trace,
        weights: LibraryWeights,
        placement: Placement,
        *,
        has_head: bool = True,
        fuses: bool = True,
        ranks: Collectives | None = None,
    ) -> None:
        """Takes `module`, which comes from `empty_module`, apart. The start-up check gives `ranks` of its own."""
        super().__init__(_sizes(module, trace), placement)
        self.ranks = ranks or self.ranks
        self.config = copy.copy(text_config(module.config))
        self.config.vocab_size = trace.vocab_size
        if getattr(self.config, "eos_token_id", None) is None:
            self.config.eos_token_id = getattr(module.config, "eos_token_id", None)
        self.max_model_len = max_model_len(self.config)
        self._position_axes = MROPE_AXES if hasattr(module.base_model, "get_rope_index") else 1
        self.cos_sin_pairs = 2 * (_FIRST_POSITION_COLUMN + self._position_axes)
        self.parts = trace.parts
        self._step = Step()
        use_attention(module, self.config, ATTENTION_IMPLEMENTATION)

        loader = self.loader(weights)
        replacer = Replacer(module, trace, loader, self.model_config, self._step, fuses)
        matcher = replacer.matcher
        matches = [matcher.attention(call) for call in trace.attention_calls]
        if fuses and all(matches) and _has_one_shape(trace):
            self._rotary_calls = matcher.rotary_calls
            given = self._fuse_attention(trace, loader, replacer, cast(list[AttentionMatch], matches))
        else:
            self._rotary_calls = []
            given = {}
            self._page_attention(module, trace, loader, replacer)
        embedding = module.get_submodule(trace.parts.embedding)
        given[trace.parts.embedding] = GivenEmbeddings(self._step, embedding, placement.device)
        self.decoder = replacer.convert(trace.parts.decoder, given)
        self.adaptable_shapes = dict(replacer.adaptable)
        self._note_obstacle_to_graphs(module, trace, replacer.kept)
        # The memory plan divides the blocks' bytes among the ranks, and gives the rest to the first.
        block_bytes = weight_bytes(self.decoder, self.layers) // len(self.layers)
        self.block_sizes = [block_bytes] * len(self.layers)

        self.ends = nn.ModuleDict()  # the layers before and after the decoder, which only the first rank has
        if self.ranks.is_first:
            self.ends["embedding"] = replacer.convert(trace.parts.embedding, {})
        if self.ranks.is_first and has_head:
            self.ends["head"] = self._make_head(module, trace, loader, replacer)

    @property
    def weight_bytes(self) -> int:
        return sum(self.block_sizes) + weight_bytes(self.ends)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.ends["embedding"](tokens[None])[0].to(self.placement.dtype)  # it may be kept in float32

    def cos_sin(self, positions: Ints) -> Tensor:
        by_axis = np.broadcast_to(positions, (MROPE_AXES, positions.shape[-1]))[: self._position_axes].copy()
        columns = np.zeros((2, positions.shape[-1], self.cos_sin_pairs), np.float32)
        columns[0, :, NO_ROTATION] = 1
        columns.view(np.int64)[0, :, _FIRST_POSITION_COLUMN:][:, : len(by_axis)] = by_axis.T
        for rotary, pairs in zip(self._rotary_calls, self._rotary_pairs, strict=True):
            columns[:, :, pairs] = rotary.cos_sin(by_axis).numpy()
        return upload(columns, self.placement.device)

    def step_inputs(self, tokens: Tensor, positions: Ints) -> tuple[Tensor, Tensor]:
        cos_sin = self.cos_sin(positions)
        cos_sin.view(torch.int64)[0, :, _TOKEN_COLUMN] = tokens
        return self.embed(tokens), cos_sin

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        step = self._step
        step.hidden = hidden if self._runs_only_kernels else hidden.clone()  # transformers may add to it in place
        step.batch = batch
        step.attention_calls = 0
        integers = batch.cos_sin.view(torch.int64)[0].T
        positions = integers[_FIRST_POSITION_COLUMN:][: self._position_axes]
        if self._position_axes > 1:
            positions = positions[:, None]
        ops = self.kernels.ops
        with NativeSums(ops) if ops.native and self._runs_only_kernels else nullcontext():
            output = self.decoder(input_ids=integers[None, _TOKEN_COLUMN], position_ids=positions, use_cache=False)
        return output.last_hidden_state[0].to(hidden.dtype)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        head = self.ends["head"]
        cast(GivenHiddenStates, head.get_submodule(self._body)).hidden = hidden[None]
        return head(inputs_embeds=hidden[None], use_cache=False).logits[0].float()

    def _fuse_attention(
        self, trace: Trace, loader: LayerLoader, replacer: Replacer, matches: list[AttentionMatch]
    ) -> dict[str, nn.Module]:
        """Builds the blocks, and returns what replaces the attention modules and the rotary embeddings."""
        self._rotary_pairs = []
        for rotary in self._rotary_calls:
            self._rotary_pairs.append(slice(self.cos_sin_pairs, self.cos_sin_pairs + rotary.pairs))
            self.cos_sin_pairs += rotary.pairs + rotary.pairs % 2  # a row must be a whole number of int64
        replacements: dict[str, nn.Module] = {
            rotary.name: NoRotaryEmbedding(rotary.module) for rotary in self._rotary_calls
        }

        def make_block(block_loader: LayerLoader, index: int) -> Attention:
            call = trace.attention_calls[index]
            match = matches[index]
            pairs = NO_ROTATION if match.rotary is None else self._rotary_pairs[match.rotary]
            attention = replacer.attention(block_loader, call, 2 * (pairs.stop - pairs.start), match.norm)
            replacements[call.module] = replacer.fused_attention(call, attention, pairs)
            return attention

        self.layers = self.make_blocks(loader, len(matches), make_block)
        return replacements

    def _page_attention(self, module: Any, trace: Trace, loader: LayerLoader, replacer: Replacer) -> None:
        """Builds the blocks, for attention modules that stay transformers' own."""
        calls = trace.attention_calls
        shards = self.ranks.parallel.tensor * self.ranks.parallel.expert
        if shards > 1 and not module.tp_plan.keys() - {trace.parts.lm_head}:
            raise Unsupported("its config has no tp_plan, so it cannot be split over ranks")
        if any(call.kv_heads % shards for call in calls):
            fewest = min(call.kv_heads for call in calls)
            raise Unsupported(f"its {fewest} KV heads cannot be split over {shards} ranks")

        def make_block(block_loader: LayerLoader, index: int) -> Attention:
            return replacer.attention(block_loader, calls[index], rotary_dim=2, norm=None)

        self._rotary_pairs = []
        self.layers = self.make_blocks(loader, len(calls), make_block)
        layers = cast(list[Attention], list(self.layers))
        paged_attention = PagedAttention(self._step, calls, layers, self.model_config, self.ranks)
        for call in calls:
            module.get_submodule(call.module).paged_attention = paged_attention

    def _make_head(self, module: Any, trace: Trace, loader: LayerLoader, replacer: Replacer) -> nn.Module:
        """Returns transformers' outer module, without its decoder and without the parts that text does not use."""
        head = module.get_submodule(trace.parts.head)
        self._body = trace.parts.body.removeprefix(f"{trace.parts.head}.")
        output_class = type(trace.calls[trace.parts.body][0].output)
        given: dict[str, nn.Module] = {trace.parts.body: GivenHiddenStates(output_class)}
        used = [name for name, uses in (trace.calls | trace.readers).items() if uses]
        for name, _ in head.named_modules(prefix=trace.parts.head):
            if not is_within(name, trace.parts.body) and not any(is_within(each, name) for each in used):
                given[name] = nn.Identity()

        weights = cast(LibraryWeights, loader.weights)
        lm_head = module.get_submodule(trace.parts.lm_head)
        sources = {weights.source_of(f"{name}.weight") for name in (trace.parts.lm_head, trace.parts.embedding)}
        if len(sources) == 1 and type(lm_head) is nn.Linear and lm_head.bias is None:
            linear = TiedLinear(loader.outside_blocks(), cast(Tensor, self.ends["embedding"].weight))
            given[trace.parts.lm_head] = Tokenwise(linear, None, lm_head, self.placement.device)
        return replacer.convert(trace.parts.head, given)

    def _note_obstacle_to_graphs(self, module: Any, trace: Trace, kept: list[str]) -> None:
        """Sets `eager_reason`, and turns graphs off, if a graph cannot hold what the `kept` modules compute."""
        in_torch = [(name, op) for name in kept for op in trace.ops[name] if op != "add" and not op.startswith("@")]
        on_host = [(name, trace.host_ops[name]) for name in kept if name in trace.host_ops]
        own_experts = [(name, "its own experts") for name in kept if is_experts(module.get_submodule(name))]
        self._runs_only_kernels = not in_torch and not own_experts
        obstacles = own_experts + (in_torch if self.placement.uses_native else on_host)
        self.eager_reason = ""
        if obstacles and (self.placement.uses_graphs or self.placement.uses_native) and not self.placement.eager:
            name, op = obstacles[0]
            self.eager_reason = f"{name} computes with {op}, which a graph on this device cannot hold"
            self.placement = replace(self.placement, eager=True)


def _has_one_shape(trace: Trace) -> bool:
    calls = trace.attention_calls
    shapes = {(call.kv_heads, dim) for call in calls for dim in (call.key_dim, call.value_dim)}
    return len(shapes) == 1


def _sizes(module: Any, trace: Trace) -> ModelConfig:
    calls = trace.attention_calls
    hidden_size = trace.calls[trace.parts.embedding][0].output.shape[-1]
    hidden_states = getattr(trace.calls[trace.parts.decoder][0].output, "last_hidden_state", None)
    if hidden_states is None or hidden_states.shape[2:] != (hidden_size,):
        raise Unsupported("its last hidden states do not have the shape of its embeddings")
    layers = dict(module.get_submodule(trace.parts.decoder).named_modules(prefix=trace.parts.decoder))
    widths = [max(layer.weight.shape) for layer in layers.values() if isinstance(layer, nn.Linear)]
    sizes = ModelConfig(
        num_layers=len(calls),
        hidden_size=hidden_size,
        intermediate_size=max(widths, default=4 * hidden_size),
        heads=math.gcd(*(call.heads for call in calls)),
        kv_heads=math.lcm(*(call.kv_heads for call in calls)),
        head_dim=max(max(call.key_dim, call.value_dim) for call in calls),
    )
    if sizes.heads % sizes.kv_heads:
        raise Unsupported("its layers' numbers of heads do not fit one KV cache")
    for name, layer in layers.items():
        if has_plain_experts(layer) and trace.calls[name]:
            experts, _, expert_size = layer.down_proj.shape
            return replace(sizes, experts=experts, top_k=top_k_of(name, trace), expert_size=expert_size)
    return sizes
