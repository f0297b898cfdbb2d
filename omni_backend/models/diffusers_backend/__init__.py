"""The diffusers backend. It serves an image or video checkpoint by calling the checkpoint's own diffusers pipeline."""

import re

from omni_backend.config.roles import Role
from omni_backend.runners.family import Family

# Matches the names of diffusers' video pipelines. The command line chooses a kind of pipeline without importing torch,
# so it cannot look at the class itself.
_VIDEO_CLASSES = re.compile(
    r"Video|World|[TI]2V|(Cosmos3.*|MiniMaxH3|PAN2)Modular"
    r"|^(Allegro|AnimateDiff|AnyFlow|Chrono|ConsisID|EasyAnimate|Helios|Latte|LTX|Mochi|SanaWM|SkyReels|Wan)"
)


def kind_of_class(name: str) -> str:
    return "video" if _VIDEO_CLASSES.search(name) else "image"


FAMILY = Family(
    architectures=("DiffusionPipeline",),
    runners={"draw": f"{__name__}.runner", "video": f"{__name__}.video_stage"},
    stages={"diffusion": Role.DRAW},
    recognizes=lambda checkpoint: checkpoint.is_pipeline,
    kind_of=lambda checkpoint: kind_of_class(checkpoint.architecture),
    loads_dummy=True,
)
