"""The poster pipeline's own stage."""

from PIL import Image

from omni_backend import InvalidRequest

MAX_SCALE = 4


def upscale(image: Image.Image, scale: int = 2) -> Image.Image:
    """Enlarges an image. `scale` has a default, so it is a parameter that a request may set."""
    if not 1 <= scale <= MAX_SCALE:
        raise InvalidRequest(f"scale: must be from 1 to {MAX_SCALE}")
    return image.resize((image.width * scale, image.height * scale), Image.Resampling.LANCZOS)
