"""A transformers decoder, whose blocks run in our stack."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GenerationConfig
from transformers.activations import ACT2FN

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, Ints, last_of
from omni_backend.errors import StartError
from omni_backend.layers.block import Layer, Mixture, Mlp, Shape
from omni_backend.layers.linear import Linear
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.loading.weights import MLP_PARTS, Weights, open_weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import input_tokens
from omni_backend.runners.make_stack import make_stack
from omni_backend.sampling.sampler import Latest
from omni_backend.scheduler.output import ScheduledSequence


def _layer(weights: Weights, name: str, layer: Any, config: Any, shape: Shape) -> Layer:
    def linear(part: str) -> Linear:
        return weights.scaled(f"{name}.{part}", Linear.of(layer.get_submodule(part)))

    attention = layer.self_attn
    mlp = None
    mixture = None
    if config.model_type == "phi3":
        kv_size = shape.kv_heads * shape.head_dim
        q, k, v = linear("self_attn.qkv_proj").split(shape.heads * shape.head_dim, kv_size, kv_size)
        gate, up = linear("mlp.gate_up_proj").split(shape.intermediate_size, shape.intermediate_size)
        mlp = Mlp(gate, up, linear("mlp.down_proj"))
    else:
        q, k, v = (linear(f"self_attn.{part}_proj") for part in "qkv")
        if layer.mlp is None:
            mixture = _mixture(weights, name, config, shape)
        else:
            mlp = Mlp(*(linear(f"mlp.{part}") for part in MLP_PARTS))
    window = config.sliding_window if config.model_type in ("mistral", "mixtral", "phi3") else None
    return Layer(
        layer.input_layernorm.weight,
        q,
        k,
        v,
        linear("self_attn.o_proj"),
        layer.post_attention_layernorm.weight,
        mlp,
        q_norm=attention.q_norm.weight if hasattr(attention, "q_norm") else None,
        k_norm=attention.k_norm.weight if hasattr(attention, "k_norm") else None,
        window=getattr(attention, "sliding_window", window),
        mixture=mixture,
    )


def _mixture(weights: Weights, name: str, config: Any, shape: Shape) -> Mixture:
    published = weights.has(f"{name}.block_sparse_moe.gate.weight")  # Mixtral's names
    name, parts = (f"{name}.block_sparse_moe", ("w1", "w3", "w2")) if published else (f"{name}.mlp", MLP_PARTS)
    router = weights.tensor(f"{name}.gate.weight", shape.experts, shape.hidden_size)
    if router.itemsize == 1:
        router = weights.scaled(f"{name}.gate", Linear(router)).widened().weight
    experts = weights.experts(f"{name}.experts", shape, parts)
    return Mixture(router, experts, shape.top_k, getattr(config, "norm_topk_prob", True))


def _without_experts(config: Any) -> Any:
    """Checkpoints keep those in another form than transformers' modules do."""
    model = AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:
        layer.mlp = None if hasattr(layer.mlp, "experts") else layer.mlp
    return model


def _mapped(checkpoint: Checkpoint, weights: Weights, tower: str) -> tuple[Any, Tensor | None]:
    """The model without its head, and the head's weight unless that is the embeddings'."""
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    head = "lm_head.weight"
    if tower != "model":
        text = config.get_text_config()
        core = weights.module(lambda: AutoModel.from_config(text), f"{tower}.")
        tied = (config.tie_word_embeddings or getattr(text, "tie_word_embeddings", False)) and head not in weights.names
        return core, None if tied else weights.tensor(head, text.vocab_size, text.hidden_size)
    if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
        raise StartError(f"model: {config.architectures} is not a causal language model")
    aliases = {f"model.{name}": name for name in weights.names}  # some are saved without the prefix
    embeddings = aliases.get("model.embed_tokens.weight", "model.embed_tokens.weight")
    tied = config.tie_word_embeddings and not (head in weights.names and embeddings in weights.names)
    if tied:
        aliases |= dict.fromkeys((head, "model.embed_tokens.weight"), head if head in weights.names else embeddings)
    model = weights.module(lambda: _without_experts(config), aliases=aliases)
    return model.model, None if tied else model.lm_head.weight


def _longest(config: Any) -> int:
    rope = config.rope_parameters
    longest = config.max_position_embeddings
    if rope["rope_type"] == "longrope":
        # Beyond this length transformers switches every position to other frequencies, and with them
        # the keys that are already in the pages. Dynamic RoPE does so beyond max_position_embeddings.
        return int(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # which model cards have users add, and nothing else
        return max(longest, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return int(longest)


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        writes: bool,
        layers: int | None = None,
        tower: str = "model",
    ) -> None:
        """Unless it `writes`, it only stores keys and values. With `layers`, only so many are kept.

        `tower` is its place in a checkpoint that has other parts too.
        """
        settings = checkpoint.read_json("config.json")
        if settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
            raise StartError("model: its tokens attend both ways, which paged attention would get wrong")
        if settings.get("hidden_act", "silu") not in ACT2FN:
            raise StartError(f"model: transformers does not know its hidden_act, {settings['hidden_act']!r}")
        weights = open_weights(checkpoint, placement, fp8=True)
        adapted = weights.adapt(checkpoint, rf"{re.escape(tower)}\.layers\.\d+\.(self_attn|mlp)\.\w+_proj")
        core, head_weight = _mapped(checkpoint, weights, tower)
        self.tokenizer = load_tokenizer(checkpoint.folder)
        self.config = config = core.config
        self.device = placement.device
        tied = head_weight is None
        eos = config.eos_token_id
        if (checkpoint.folder / "generation_config.json").exists():
            eos = GenerationConfig.from_pretrained(checkpoint.folder).eos_token_id
        configured_eos = eos if isinstance(eos, list) else [eos]
        self.eos = [*configured_eos, self.tokenizer.eos_token_id]
        modules = list(core.layers[:layers])
        self.layers = tuple(range(len(modules)))
        self.heads: int = config.num_key_value_heads
        self.head_dim: int = modules[0].self_attn.head_dim
        activation = F.silu if config.hidden_act == "silu" else ACT2FN[config.hidden_act]
        sizes = (config.hidden_size, config.intermediate_size, config.num_attention_heads, self.heads, self.head_dim)
        self._frequencies = core.rotary_emb.inv_freq.float().numpy()
        shape = Shape(
            len(modules), *sizes, config.rms_norm_eps, activation, 2 * len(self._frequencies), adapted=adapted
        )
        if any(module.mlp is None for module in modules):
            count = getattr(config, "num_experts", None) or config.num_local_experts
            inner = getattr(config, "moe_intermediate_size", config.intermediate_size)
            has_dense_layers = any(module.mlp is not None for module in modules)
            dense = shape.intermediate_size if has_dense_layers else 0
            top_k = config.num_experts_per_tok
            shape = replace(shape, intermediate_size=dense, experts=count, top_k=top_k, expert_size=inner)
        self.stack = make_stack(
            shape, lambda index: _layer(weights, f"{tower}.layers.{index}", modules[index], config, shape), placement
        )
        if core.embed_tokens.weight.itemsize == 1:
            raise StartError("model: its embeddings are quantized, and only linear layers can be")
        # A copy, or else the whole checkpoint would stay mapped.
        self._embeddings = core.embed_tokens.weight.to(self.device, placement.dtype, copy=True).contiguous()
        head = Linear(self._embeddings) if head_weight is None else weights.scaled("lm_head", Linear(head_weight))
        self._logits = self.stack.projection(core.norm.weight, head) if writes else None
        # In torch a head that is tied shares the embeddings' memory. The CPU kernel and quantization make their own.
        shared = writes and tied and self.stack.kernels.name != "native" and not placement.quantization
        self.weight_bytes = self.stack.weight_bytes + (0 if shared else self._embeddings.nbytes)
        self._rope_scale: float = core.rotary_emb.attention_scaling
        self.max_len = _longest(config)
        self._axes = np.zeros(len(self._frequencies), int)  # which of time, row and column turns each pair
        for axis, pairs in list(enumerate(getattr(core.rotary_emb, "mrope_section", ())))[1:]:
            self._axes[axis : 3 * pairs : 3] = axis

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._embeddings)

    def cos_sin(self, positions: Ints) -> Tensor:
        """From [tokens], or [3, tokens] with images."""
        # In numpy: the weights flush the caches at each step, after which torch takes 30 µs for any operation.
        own = positions[:, None] if positions.ndim == 1 else positions[self._axes].T
        angles = own.astype(np.float32) * self._frequencies
        return upload(np.array([np.cos(angles), np.sin(angles)]) * self._rope_scale, self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._logits is not None
        return self._logits(hidden)

    def hidden(
        self, scheduled_seqs: Sequence[ScheduledSequence], cache: KVCache, latest: Latest | None, keys_only: bool
    ) -> Tensor:
        """Stores the rows' keys and values, and gives the last block's output unless only those are wanted."""
        plan = AttentionMetadata.causal(scheduled_seqs)
        tokens = input_tokens(scheduled_seqs, plan, latest, self.device)
        return self.stack.run(self.embed(tokens), ForwardBatch(cache, plan, self.cos_sin(plan.kv_lens - 1), keys_only))

    def run(
        self, scheduled_seqs: Sequence[ScheduledSequence], cache: KVCache, wanted: Sequence[int] = ()
    ) -> Tensor | None:
        """The logits that follow each of the rows that are `wanted`, if any is."""
        hidden = self.hidden(scheduled_seqs, cache, None, keys_only=not wanted)
        return self.logits(last_of(scheduled_seqs, wanted, hidden)) if wanted else None
