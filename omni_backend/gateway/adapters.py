"""Serves /v1/load_lora_adapter and /v1/unload_lora_adapter, as vLLM does."""

import io

from fastapi import APIRouter
from PIL import Image
from starlette.responses import PlainTextResponse, Response

from omni_backend.gateway.backend import KINDS, Backend, Model, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json, StrictModel, ignored, refused

router = APIRouter()

# The cheapest request for each kind of pipeline. Any other kind generates one token.
_TRIAL_PARAMETERS: dict[str, Json] = {
    "image": {"num_inference_steps": 1},
    "video": {"num_inference_steps": 1, "num_frames": 1},
}
_TRIAL_PROMPT = "A"


class UnloadBody(StrictModel):
    lora_name: str
    model: str | None = None  # needed only if several pipelines have a lora_folder

    UNUSED = ignored("lora_int_id")


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False

    UNUSED = {"is_3d_lora_weight": refused("experts take no adapters", False)}


@router.post("/v1/load_lora_adapter")
async def load(body: LoadBody, triton: Triton) -> Response:
    """Loads an adapter by running one small request with it, so that every stage has read it."""
    model = await _choose_pipeline(triton, body)
    existing = dict(await triton.models()).get(body.lora_name)
    if existing is not None and not (body.load_inplace and existing.adapter):
        raise bad("lora_name", "is in use; for an adapter, set load_inplace to replace it")
    parameters: Json = {"lora": body.lora_name, "load_lora": body.lora_path}
    parameters |= _TRIAL_PARAMETERS.get(model.kind, {"max_tokens": 1})
    try:
        await _change_adapters(triton, model, **parameters)
    except ApiError as error:
        if error.param != "image":
            raise
        # This model needs an input image.
        await _change_adapters(triton, model, images=[_blank_png()], **parameters)
    return PlainTextResponse(f"The adapter {body.lora_name} is loaded.\n")


@router.post("/v1/unload_lora_adapter")
async def unload(body: UnloadBody, triton: Triton) -> Response:
    model = await _choose_pipeline(triton, body)
    await _change_adapters(triton, model, lora=body.lora_name, unload_lora=True)
    return PlainTextResponse(f"The adapter {body.lora_name} is unloaded.\n")


def _blank_png() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (256, 256)).save(file, "png")
    return file.getvalue()


async def _choose_pipeline(triton: Backend, body: UnloadBody) -> Model:
    """Returns the pipeline that `model` names, else the one that has the adapter, else the first that can load one."""
    triton.forget_models()
    known = await triton.models()
    if body.model is not None:
        candidates = [await triton.choose(body.model, *KINDS)]
    else:
        candidates = [model for name, model in known if name == body.lora_name]
        candidates += [model for name, model in known if name != body.lora_name]
    for model in candidates:
        if triton.loads_adapters(model):
            return model._replace(adapter=None)
    raise ApiError(404, "adapters are loaded only where the setting lora_folder says from where")


async def _change_adapters(triton: Backend, model: Model, **parameters: object) -> None:
    """Sends a request that loads or unloads an adapter, and renames the field in its error to the route's own."""
    try:
        await triton.answer(model, _TRIAL_PROMPT, "lora_path", **parameters)
    except ApiError as error:
        if error.param not in ("lora", "load_lora"):
            raise
        field = "lora_path" if "load_lora" in parameters else "lora_name"
        raise error.renamed(field) from None
    finally:
        triton.forget_models()
