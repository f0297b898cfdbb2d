"""Serves /capabilities, which tells the playground which controls to offer for a model."""

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.config.roles import DRAWING, TEXT_ROLES, Role
from omni_backend.gateway import wire
from omni_backend.gateway.backend import KINDS, Backend, Model, Task, Triton
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.fields import Json
from omni_backend.gateway.voices import voices_of

router = APIRouter()


@router.get("/capabilities", include_in_schema=False)
async def capabilities(triton: Triton, model: str) -> Response:
    found = await triton.choose(model, *KINDS)
    pipeline = found._replace(adapter=None)  # an adapter has its pipeline's capabilities
    offered: Json = {"sizes": [], "previews": False, "voices": []}
    offered |= await _task_and_inputs(triton, pipeline)
    if pipeline.kind == "speech" and Task.SPEAK in pipeline.tasks:
        listed = await voices_of(triton, pipeline)
        offered["voices"] = listed["voices"]
        if listed["clones_voices"]:
            offered["stored_voices"] = [voice["name"] for voice in listed["uploaded_voices"]]
        elif pipeline.has_role(Role.SYNTHESIZE):
            offered["takes_instructions"] = True
    return wire.as_json(offered)


async def _task_and_inputs(triton: Backend, model: Model) -> Json:
    """Returns the playground's task for a model, and the combinations of inputs that the model accepts."""
    if model.kind == "embedding":
        return {"task": "embedding", "inputs": [["text_input"]]}
    if model.kind == "speech" and not model.has_role(*TEXT_ROLES):
        if "audio" not in model.inputs:
            return {"task": "speech", "inputs": [["text_input"]]}
        if Task.ANSWER not in model.tasks:
            return {"task": "transcription", "inputs": [["audio"]]}

    listed = await _list_inputs(triton, model)
    if model.kind == "video":
        return listed | {"task": "video"}
    if model.kind == "image":
        return listed | {"task": "image", "inputs": _with_audio(model, listed["inputs"])}
    chats = [inputs for inputs in listed["inputs"] if "messages" in inputs]
    if not chats:  # a base model, which has no chat template
        return {"task": "completion", "inputs": listed["inputs"]}
    return {"task": "chat", "inputs": _with_audio(model, chats)}


async def _list_inputs(triton: Backend, model: Model) -> Json:
    """Returns the `inputs`, `sizes` and `previews` of the model that makes the pipeline's main result."""
    try:
        answer = await triton.answer(model, "any prompt", "model", list_inputs=True)
    except ApiError as error:
        if error.param != "list_inputs":
            raise
        # Only functions or Triton models make the result, so the names of their inputs are all that is known.
        prompt = "text_input" if model.kind in DRAWING else "messages"
        return {"inputs": [[prompt], [prompt, "image"]] if "image" in model.inputs else [[prompt]]}
    return {name: value for name, value in (answer.stats or {}).items() if name in ("inputs", "sizes", "previews")}


def _with_audio(model: Model, combinations: list[list[str]]) -> list[list[str]]:
    """Adds a recording to each combination of inputs, if a stage before the model takes one."""
    if "audio" not in model.inputs:
        return combinations
    return combinations + [[*inputs, "audio"] for inputs in combinations if "audio" not in inputs]
