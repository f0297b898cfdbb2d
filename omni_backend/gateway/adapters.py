"""/v1/load_lora_adapter and /v1/unload_lora_adapter, as in vLLM."""

import io

from fastapi import APIRouter
from PIL import Image
from starlette.responses import PlainTextResponse, Response

from omni_backend.gateway.backend import KINDS, Backend, Model, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json, Strict, hints, refused

router = APIRouter()

_SMALL: dict[str, Json] = {"image": {"num_inference_steps": 1}, "video": {"num_inference_steps": 1, "num_frames": 1}}


class UnloadBody(Strict):
    lora_name: str
    model: str | None = None  # if several pipelines have a lora_folder

    UNUSED = hints("lora_int_id")


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False

    UNUSED = {"is_3d_lora_weight": refused("experts take no adapters", False)}


@router.post("/v1/load_lora_adapter")
async def load(body: LoadBody, triton: Triton) -> Response:
    """It answers one small request with the adapter, so that every stage has read it."""
    model, taken = await _pipeline(triton, body), dict(await triton.models())
    if body.lora_name in taken and not (body.load_inplace and taken[body.lora_name].adapter):
        raise bad("lora_name", "is in use; for an adapter, set load_inplace to replace it")
    small = {"lora": body.lora_name, "load_lora": body.lora_path, **_SMALL.get(model.kind, {"max_tokens": 1})}
    try:
        await _change(triton, model, **small)
    except ApiError as error:
        if error.body["param"] != "image":
            raise
        Image.new("RGB", (256, 256)).save(file := io.BytesIO(), "png")  # this model cannot start without one
        await _change(triton, model, images=[file.getvalue()], **small)
    return PlainTextResponse(f"The adapter {body.lora_name} is loaded.\n")


@router.post("/v1/unload_lora_adapter")
async def unload(body: UnloadBody, triton: Triton) -> Response:
    await _change(triton, await _pipeline(triton, body), lora=body.lora_name, unload_lora=True)
    return PlainTextResponse(f"The adapter {body.lora_name} is unloaded.\n")


async def _pipeline(triton: Backend, body: UnloadBody) -> Model:
    triton.forget_models()
    known = await triton.models()
    if body.model is not None:
        known = [("", await triton.choose(body.model, *KINDS))]
    able = [
        model
        for name, model in sorted(known, key=lambda each: each[0] != body.lora_name)
        if triton.loads_adapters(model)
    ]
    if not able:
        raise ApiError(404, "adapters are loaded only where the setting lora_folder says from where")
    return able[0]._replace(adapter=None)


async def _change(triton: Backend, model: Model, **parameters: object) -> None:
    try:
        await triton.answer(model, "A", "lora_path", **parameters)
    except ApiError as error:
        if error.body["param"] not in ("lora", "load_lora"):
            raise
        raise bad("lora_path" if "load_lora" in parameters else "lora_name", str(error).partition(": ")[2]) from None
    finally:
        triton.forget_models()
