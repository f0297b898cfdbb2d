"""Serves /capabilities, which tells the playground which controls to offer for a model."""

from fastapi import APIRouter
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import KINDS, Backend, Model, Task, Triton
from omni_backend.gateway.fields import Json

router = APIRouter()


@router.get("/capabilities", include_in_schema=False)
async def capabilities(triton: Triton, model: str) -> Response:
    found = await triton.choose(model, *KINDS)
    pipeline = found._replace(adapter=None)  # an adapter has its pipeline's capabilities
    offered: Json = {"sizes": [], "previews": False, "voices": []}
    offered |= await _task_and_inputs(triton, pipeline)
    if pipeline.kind == "speech" and Task.SPEAK in pipeline.tasks:
        answer = await triton.answer(pipeline, "", "model", list_voices=True)
        offered["voices"] = (answer.stats or {})["voices"]
    return wire.as_json(offered)


async def _task_and_inputs(triton: Backend, model: Model) -> Json:
    """Returns the playground's task for a model, and the combinations of inputs that the model accepts."""
    if model.kind == "embedding":
        return {"task": "embedding", "inputs": [["text_input"]]}
    if Task.ANSWER not in model.tasks:
        if Task.SPEAK in model.tasks:
            return {"task": "speech", "inputs": [["text_input"]]}
        return {"task": "transcription", "inputs": [["audio"]]}

    answer = await triton.answer(model, "any prompt", "model", list_inputs=True)
    stats = answer.stats or {}
    if model.kind in ("image", "video"):
        return {"task": model.kind, "inputs": stats["inputs"], "sizes": stats["sizes"], "previews": stats["previews"]}

    chats = [inputs for inputs in stats["inputs"] if "messages" in inputs]
    if not chats:  # a base model, which has no chat template
        return {"task": "completion", "inputs": stats["inputs"]}
    if model.kind == "speech" and Task.TRANSCRIBE in model.tasks:
        chats += [[*inputs, "audio"] for inputs in chats if "audio" not in inputs]
    return {"task": "chat", "inputs": chats}
