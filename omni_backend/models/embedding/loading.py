"""Chooses between a model of ours and transformers' own module for a checkpoint, and loads it."""

from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_text_config
from omni_backend.loading.weights import open_weights
from omni_backend.models.embedding.library import LibraryTransformer
from omni_backend.models.embedding.modules import Modules
from omni_backend.models.embedding.transformer import DECODERS, ENCODERS, Decoder, Encoder, Transformer
from omni_backend.ops.device import Placement


def read_config(checkpoint: Checkpoint, model_impl: str) -> Any:
    """Returns transformers' config. It refuses a checkpoint that would not give the values that its authors get."""
    saved = checkpoint.read_json("config.json")
    if checkpoint.architecture not in CONFIG_MAPPING:
        cause = "which transformers does not have, and a checkpoint's own code is never run"
        raise StartError(f"model: its architecture is {shown(checkpoint.architecture)}, {cause}")
    has_own_code = any(name.startswith("AutoModel") for name in saved.get("auto_map") or ())
    if has_own_code and model_impl != "transformers":
        advice = f"if transformers' {checkpoint.architecture} is the same model, set model_impl to transformers"
        raise StartError(f"model: it has its own code for the model, which this server never runs; {advice}")
    if checkpoint.architecture in ENCODERS:
        if (saved.get("position_embedding_type") or "absolute") != "absolute":
            raise StartError(f"model: its position_embedding_type is {shown(saved['position_embedding_type'])}")
        if saved.get("is_decoder"):
            raise StartError("model: it is an encoder's architecture with is_decoder set")
    return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def load_transformer(
    checkpoint: Checkpoint, config: Any, modules: Modules, placement: Placement, model_impl: str, has_types: bool
) -> Transformer:
    """`has_types` tells whether the tokenizer gives the model each token's type."""
    if model_impl != "transformers" and _is_our_encoder(config, modules):
        return Encoder(config, modules, open_weights(checkpoint, placement, accepts_quantized=True), placement)
    if model_impl != "transformers" and _is_our_decoder(config, modules):
        weights = open_weights(checkpoint, placement, accepts_quantized=True)
        return Decoder(read_text_config(checkpoint, config), modules, weights, placement)
    if modules.score_tokens:
        raise StartError(f"model: its module LogitScore needs our own model of one of {', '.join(DECODERS)}")
    if model_impl == "native":
        raise StartError(f"model_impl: this {config.model_type} checkpoint has no native model, so set it to auto")
    return LibraryTransformer(checkpoint, config, modules, placement, has_types)


def _is_our_encoder(config: Any, modules: Modules) -> bool:
    return config.model_type in ENCODERS and not modules.score_tokens


def _is_our_decoder(config: Any, modules: Modules) -> bool:
    attends_both_ways = not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False)
    has_classifier = modules.is_cross_encoder and not modules.score_tokens
    return config.model_type in DECODERS and not attends_both_ways and not has_classifier
