"""Loads transformers' processor of an image-text model, for images alone and with a Pillow image processor."""

import sys
from importlib import import_module
from typing import Any

from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.models.transformers_backend.library import Unsupported, failing_as

_PIXTRAL = "transformers.models.pixtral"
_FILES = ("processor_config.json", "preprocessor_config.json")


class _Absent(str):
    """Stands for a processor's part for video or audio. It is a string, since a processor logs itself as JSON."""

    model_input_names = ()


def load_processor(checkpoint: Checkpoint, config: Any) -> Any:
    with failing_as("its processor needs torchvision or another package, or its files are missing"):
        processor_class = importable(_processor_class(checkpoint, config))
        # transformers tells some processors by their class's name, so the subclass has the same.
        images_only: Any = type(processor_class.__name__, (processor_class,), {})
        images_only.check_argument_for_proper_class = lambda *arguments: None
        parts: dict[str, Any] = {"tokenizer": load_tokenizer(checkpoint.folder)}
        for name in processor_class.get_attributes():
            if name not in ("tokenizer", "image_processor"):
                parts[name] = _Absent()
        processor = images_only.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False, **parts)
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise Unsupported("its processor has no token that stands for an image in the prompt")
    return processor


def importable(processor_class: Any) -> Any:
    """Returns the real class of Pixtral's processor, which Mistral 3 uses. Any other class is returned as it is.

    Without torchvision, transformers gives a dummy for it. Its module imports one function from the torchvision image
    processor, and the Pillow one has that function too.
    """
    if processor_class.__name__ != "PixtralProcessor" or not getattr(processor_class, "is_dummy", False):
        return processor_class
    with_torchvision = f"{_PIXTRAL}.image_processing_pixtral"
    sys.modules[with_torchvision] = import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
    try:
        return import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[with_torchvision]


def _processor_class(checkpoint: Checkpoint, config: Any) -> Any:
    for name in _FILES:
        if class_name := checkpoint.optional_json(name).get("processor_class"):
            return processor_class_from_name(class_name) or PROCESSOR_MAPPING[type(config)]
    return PROCESSOR_MAPPING[type(config)]
