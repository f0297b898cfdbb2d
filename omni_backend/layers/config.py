"""The sizes of a model that the memory plan and the ranks depend on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Describes the whole model, before it is split over ranks. It has no effect on what a model computes."""

    num_layers: int
    hidden_size: int
    intermediate_size: int  # of a dense MLP, or 0 if the model has only experts
    heads: int
    kv_heads: int
    head_dim: int
    experts: int = 0
    top_k: int = 0
    expert_size: int = 0  # the intermediate size of one expert
    state_heads: int = 0  # of a recurrent layer. The ranks must split them evenly.
