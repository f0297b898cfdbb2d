"""Builds modular pipelines, whose checkpoints have a modular_model_index.json.

diffusers' own loading would import any module that the index names. Here only diffusers' installed blocks are used.
"""

from typing import Any

from diffusers import ModularPipeline, ModularPipelineBlocks

from omni_backend.errors import StartError
from omni_backend.loading.parts import named_class
from omni_backend.models.diffusers_backend.classes import IMAGE, MASK, TEXT, USUAL_ARGUMENTS, check_kind
from omni_backend.models.diffusers_backend.parts import Parts

# diffusers' names for the workflows of each kind. The first that the blocks have is taken.
_WORKFLOWS = {
    TEXT: ("text2video", "t2v", "t2va", "text2image"),
    IMAGE: ("image2video", "i2v", "image2image", "img2img", "image_conditioned"),
    MASK: ("inpainting",),
}


def modular_pipelines(index: dict[str, Any], parts: Parts, video: bool) -> dict[str, Any]:
    """Builds a pipeline for each workflow that a request can ask for."""
    cls = named_class("diffusers", index.get("_class_name"), ModularPipeline)
    blocks_name = index.get("_blocks_class_name")
    if blocks_name in (None, "SequentialPipelineBlocks"):  # the latter is saved for a pipeline of one workflow
        blocks_name = cls.default_blocks_name
    blocks = named_class("diffusers", blocks_name, ModularPipelineBlocks)()
    check_kind(cls.__name__, blocks.input_names, video)

    pipelines = {}
    for kind, workflow in _workflows(blocks).items():
        required = {each.name for each in workflow.inputs if each.required}
        if set(workflow.input_names) >= USUAL_ARGUMENTS and required <= USUAL_ARGUMENTS | {"image", "mask_image"}:
            pipelines[kind] = _build(cls, workflow, index, parts)
    if not pipelines:
        raise StartError(f"model: {blocks_name} has no workflow that generates from a prompt, a size and a step count")
    return pipelines


def _workflows(blocks: Any) -> dict[str, Any]:
    if blocks._workflow_map is None:
        needs_image = any(each.name == "image" and each.required for each in blocks.inputs)
        return {IMAGE if needs_image else TEXT: blocks}
    workflows = {}
    for kind, names in _WORKFLOWS.items():
        present = [name for name in names if name in blocks.available_workflows]
        if present:
            workflows[kind] = blocks.get_workflow(present[0])
    return workflows


def _build(cls: Any, blocks: Any, index: dict[str, Any], parts: Parts) -> Any:
    _hide_progress_bars(blocks)
    pipeline = cls(blocks=blocks)
    components = {}
    for spec in blocks.expected_components:
        match index.get(spec.name):
            case [str(), _]:
                components[spec.name] = parts.get(spec.name)
    pipeline.register_components(**components)
    pipeline.register_to_config(
        **{each.name: index[each.name] for each in blocks.expected_configs if each.name in index}
    )
    return pipeline


def _hide_progress_bars(block: Any) -> None:
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for sub_block in block.sub_blocks.values():
        _hide_progress_bars(sub_block)
