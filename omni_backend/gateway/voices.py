"""Serves /v1/audio/voices, which lists, stores and deletes voices as vLLM-Omni does."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from omni_backend.config.roles import SPEECH_ROLES
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Model, Task, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import Json, StrictModel, refused

router = APIRouter()

_RECORDING = "audio_sample"
_ROUTES_FIELDS = {"ref_audio": _RECORDING, "store_voice": "name", "delete_voice": "name"}  # by the pipeline's name


class VoiceForm(StrictModel):
    name: str
    consent: str | None = None
    ref_text: str | None = None
    speaker_description: str | None = None
    model: str | None = None  # needed only if several pipelines can clone

    UNUSED = {
        "speaker_embedding": refused("is not supported; send the recording as audio_sample"),
        "type": refused("must be audio_sample", "audio_sample"),
    }


@router.get("/v1/audio/voices")
async def list_voices(triton: Triton, model: str | None = None) -> Response:
    listed = await voices_of(triton, await _cloning_pipeline(triton, model))
    return wire.as_json({name: listed[name] for name in ("voices", "uploaded_voices", "warnings") if name in listed})


async def voices_of(triton: Backend, model: Model) -> Json:
    """Returns a pipeline's answer to `list_voices`."""
    if not model.has_role(*SPEECH_ROLES):  # A function or a Triton model that gives audio lists no voices.
        return {"voices": [], "uploaded_voices": [], "clones_voices": False}
    answer = await triton.answer(model, "", "model", list_voices=True)
    return answer.stats or {}


@router.post("/v1/audio/voices", openapi_extra=wire.form_schema(VoiceForm, _RECORDING))
async def store_voice(request: Request, triton: Triton) -> Response:
    if not wire.is_form(request):
        raise bad("body", f"must be a multipart form, with the fields name and {_RECORDING}")
    form, files = await wire.read_form(request, VoiceForm, _RECORDING)
    if len(files[_RECORDING]) > 1:
        raise bad(_RECORDING, "must be one file")
    stats = await _ask(
        triton,
        form.model,
        store_voice=form.name,
        ref_audio=files[_RECORDING][0],
        ref_text=form.ref_text,
        consent=form.consent,
        speaker_description=form.speaker_description,
    )
    voice = stats["voice"]
    body = {"success": True, "voice": voice}
    # These fields are OpenAI's voice object.
    body |= {"object": "audio.voice", "type": "audio_sample", "id": voice["name"]}
    body |= {"name": voice["name"], "created_at": voice["created_at"]}
    if "warnings" in stats:
        body["warnings"] = stats["warnings"]
    return wire.as_json(body)


@router.delete("/v1/audio/voices/{name:path}")
async def delete_voice(name: str, triton: Triton, model: str | None = None) -> Response:
    await _ask(triton, model, delete_voice=name)
    return wire.as_json({"success": True, "message": f"The voice {name} is deleted."})


async def _ask(triton: Backend, model_name: str | None, **parameters: object) -> Json:
    """Sends a request that stores or deletes a voice, and gives the field in its error the route's own name."""
    model = await _cloning_pipeline(triton, model_name)
    try:
        answer = await triton.answer(model, "", "model", **parameters)
    except ApiError as error:
        if error.param in _ROUTES_FIELDS:
            raise error.renamed(_ROUTES_FIELDS[error.param]) from None
        raise
    return answer.stats or {}


async def _cloning_pipeline(triton: Backend, name: str | None) -> Model:
    """Returns the pipeline with this name. Without a name, it prefers one that can clone to the first that speaks."""
    first = await triton.choose(name, "speech", tasks=[Task.SPEAK])
    if name is not None:
        return first
    pipelines = [model for listed, model in await triton.models() if listed == model.pipeline]
    speaking = [model for model in pipelines if model.kind == "speech" and Task.SPEAK in model.tasks]
    if len(speaking) > 1:
        for model in speaking:
            if (await voices_of(triton, model))["clones_voices"]:
                return model
    return first
