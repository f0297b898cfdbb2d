"""What a family declares about itself. The command line reads this, so it must not need torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import CONFIGS, WEIGHTS, Checkpoint


@dataclass(frozen=True)
class Family:
    """Tells the registry which checkpoints a family serves, and which modules load its stages."""

    architectures: tuple[str, ...]  # transformers' model types, or the class names of diffusers pipelines
    # For each job, the module that has its `load` function. A job is one of:
    # - text, image, video or embedding, for the stages of such a pipeline;
    # - tensors, for a diffusion stage with a tensors edge, or speech, for the stage before a talker;
    # - the role draw, transcribe, speak, synthesize, talk or vocode.
    runners: Mapping[str, str]
    stages: Mapping[str, Role] = field(default_factory=dict)  # in order, if they are not those of its kind of pipeline
    recognizes: Callable[[Checkpoint], bool] | None = None  # claims a checkpoint whose architecture no family names
    configs: tuple[str, ...] = CONFIGS  # the hub's patterns for the files that are fetched first
    weights: tuple[str, ...] = WEIGHTS
    locate: Callable[[str, StageConfig], Checkpoint] | None = None  # fetches a checkpoint that has no config.json
    files: Callable[[Checkpoint, StageConfig], list[str]] | None = None  # lists the files that `locate` has fetched
    # True if the family loads from the configs alone when `checkpoint.dummy` is set, also on the device meta. A stage
    # is then checked, and its memory planned, before any weight is fetched.
    loads_dummy: bool = False
    declines: Callable[[Checkpoint], bool] | None = None  # leaves a checkpoint of its architectures to another family
    kind_of: Callable[[Checkpoint], str] | None = None  # chooses among the kinds of pipeline that the family serves


def lacks_flow_euler(checkpoint: Checkpoint) -> bool:
    """Tells whether a diffusers pipeline's noise scheduler is another than the flow-matching Euler scheduler."""
    return checkpoint.pipeline_index().get("scheduler") != ["diffusers", "FlowMatchEulerDiscreteScheduler"]
