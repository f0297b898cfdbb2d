"""What a family declares about itself. The command line reads this, so it must not need torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import CONFIGS, WEIGHTS, Checkpoint


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # a transformers model's type, or a diffusers pipeline's class
    # For each job, the module that has its `load`. A job is text, image, video, speech (for the stage before a talker),
    # tensors (for an image's stages with such an edge), or one of the roles draw, transcribe, speak, talk and vocode.
    runners: Mapping[str, str]
    stages: Mapping[str, Role] = field(default_factory=dict)  # in order, if they are not those of its kind of pipeline
    recognizes: Callable[[Checkpoint], bool] | None = None  # a checkpoint whose architecture no family names
    configs: tuple[str, ...] = CONFIGS  # the files that are fetched first, as the hub's patterns
    weights: tuple[str, ...] = WEIGHTS
    locate: Callable[[str, StageConfig], Checkpoint] | None = None  # for checkpoints that have no config.json
    files: Callable[[Checkpoint, StageConfig], list[str]] | None = None  # those that `locate` has fetched
    # It loads from the configs alone if `checkpoint.dummy`, also on the device meta. It is then checked, and its memory
    # planned, before any weight is fetched.
    loads_dummy: bool = False
    declines: Callable[[Checkpoint], bool] | None = None  # a checkpoint of its architectures that it leaves to another


def lacks_flow_euler(checkpoint: Checkpoint) -> bool:
    """Whether a diffusers pipeline has another noise scheduler than the one that these models are published with."""
    return checkpoint.read_json("model_index.json").get("scheduler") != ["diffusers", "FlowMatchEulerDiscreteScheduler"]
