"""Reads SenseNova's config.json, and refuses the variants that are not implemented."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omni_backend.errors import StartError, shown
from omni_backend.layers.config import ModelConfig
from omni_backend.loading.checkpoint import Checkpoint

_REQUIRED = {"template": "neo1_0", "concat_time_token_num": 0}
_REQUIRED_OF_BLOCKS = {
    "hidden_act": "silu",
    "rope_scaling": None,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
}


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    """Describes one of the two sets of blocks."""

    sizes: ModelConfig
    suffix: str  # of its layers' names in the checkpoint
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float  # for time
    rope_theta_hw: float  # for the row and the column
    norm_topk_prob: bool
    tie_word_embeddings: bool

    @property
    def hidden_size(self) -> int:
        return self.sizes.hidden_size


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.read_json("config.json")
    _require(config, _REQUIRED)
    _require(config["llm_config"], _REQUIRED_OF_BLOCKS)
    if config["fm_head_layers"] > 2 and not config["use_pixel_head"]:
        raise StartError("model: SenseNova needs fm_head_layers of at most 2, or use_pixel_head")
    return config


def tower_config(config: Mapping[str, Any], denoises: bool) -> TowerConfig:
    llm = config["llm_config"]
    experts = llm.get("num_experts") or 0
    top_k = llm.get("num_experts_per_tok") or 0
    if denoises:
        experts = llm.get("gen_num_experts") or experts
        top_k = llm.get("gen_num_experts_per_tok") or top_k
    sizes = ModelConfig(
        num_layers=llm["num_hidden_layers"],
        hidden_size=llm["hidden_size"],
        intermediate_size=llm["intermediate_size"],
        heads=llm["num_attention_heads"],
        kv_heads=llm["num_key_value_heads"],
        head_dim=llm["head_dim"],
        experts=experts,
        top_k=top_k,
        expert_size=llm.get("moe_intermediate_size") or 0,
    )
    return TowerConfig(
        sizes=sizes,
        suffix="_mot_gen" if denoises else "",
        vocab_size=llm["vocab_size"],
        max_position_embeddings=llm["max_position_embeddings"],
        rms_norm_eps=llm["rms_norm_eps"],
        rope_theta=llm["rope_theta"],
        rope_theta_hw=llm["rope_theta_hw"],
        norm_topk_prob=llm.get("norm_topk_prob", False),
        tie_word_embeddings=llm.get("tie_word_embeddings", False),
    )


def cell_size(config: Mapping[str, Any]) -> int:
    """Returns the pixels along one token's side."""
    return int(config["vision_config"]["patch_size"] / config["downsample_ratio"])


def _require(settings: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for name, value in required.items():
        if settings.get(name, value) != value:
            raise StartError(f"model: SenseNova needs a {name} of {shown(value)}, not {shown(settings[name])}")
