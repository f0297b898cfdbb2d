"""Serves /v1/audio/transcriptions and /v1/audio/translations."""

import html
from collections.abc import AsyncGenerator
from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import PlainTextResponse, Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Task, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Json, ignored, no_effect, refused
from omni_backend.gateway.further_outputs import outputs_field, with_headers

router = APIRouter()
_NO_DIARIZATION = refused("no model here tells speakers apart")

_SAMPLING_FIELDS = (
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "length_penalty",
    "use_beam_search",
    "max_completion_tokens",
    "ignore_eos",
    "include_stop_str_in_output",
    "transcript_mode",
)


class TranscriptionBody(wire.Body):
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float | None = None
    timestamp_granularities: list[Literal["segment", "word"]] = []
    stream: bool = False

    UNUSED = {
        **ignored("chunking_strategy", "stream_include_usage", "stream_continuous_usage_stats"),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), _NO_DIARIZATION),
        "include": no_effect("only verbose_json has scores, for its segments"),
        **dict.fromkeys(("keywords", "hotwords"), no_effect("put them in the prompt")),
        **dict.fromkeys(_SAMPLING_FIELDS, no_effect("Whisper is decoded in its own way, with only a temperature")),
        "n": refused("a recording has one transcript", 1, "1"),
        "languages": no_effect("give one language, or none"),
        "to_language": refused("Whisper translates only into English, at /v1/audio/translations", "en"),
    }


class JsonTranscriptionBody(TranscriptionBody):
    """Holds a request that is sent as JSON. The recording is a data URL, as in the files of vLLM's `run-batch`."""

    file_url: str

    UNUSED = {"file": refused("must be sent as multipart/form-data; in JSON, send a data URL as file_url")}


_SCHEMA = wire.form_or_json_schema(TranscriptionBody, JsonTranscriptionBody, "file")


@router.post("/v1/audio/transcriptions", openapi_extra=_SCHEMA)
async def transcriptions(request: Request, triton: Triton) -> Response:
    return await _transcribe(request, triton, "transcribe")


@router.post("/v1/audio/translations", openapi_extra=_SCHEMA)
async def translations(request: Request, triton: Triton) -> Response:
    return await _transcribe(request, triton, "translate")


async def _read_body(request: Request) -> tuple[TranscriptionBody, bytes]:
    """Returns the body and its recording, from a form or from JSON."""
    if not wire.is_form(request):
        body = await wire.read_json(request, JsonTranscriptionBody)
        return body, wire.inline_file("file_url", body.file_url)
    form, files = await wire.read_form(request, TranscriptionBody, "file")
    if len(files["file"]) > 1:
        raise bad("file", "must be one file")
    return form, files["file"][0]


async def _transcribe(request: Request, triton: Backend, task: str) -> Response:
    body, recording = await _read_body(request)
    response_format = body.response_format
    model = await triton.choose(body.model, "speech", tasks=[Task.TRANSCRIBE])
    timestamps = None
    if response_format not in ("json", "text"):
        timestamps = "word" if "word" in body.timestamp_granularities else "segment"
    result = await triton.answer(
        model,
        "",
        "file",
        audio=[recording],
        transcribe=True,
        translate=task == "translate",
        language=body.language,
        timestamps=timestamps,
        transcription_prompt=body.prompt,
        transcription_temperature=body.temperature,
        **body.parameters(),
    )
    text = result.transcript or ""
    stats = result.stats or {}
    warnings = stats.get("warnings", [])

    async def events() -> AsyncGenerator[Json, None]:
        yield {"type": "transcript.text.delta", "delta": text}
        yield {"type": "transcript.text.done", "text": text, **outputs_field(result)}

    if body.stream:
        return with_headers(await wire.server_sent(events()), warnings)
    if response_format in ("json", "verbose_json"):
        fields: Json = {"text": text}
        if response_format == "verbose_json":
            fields["task"] = task
            fields |= {name: stats[name] for name in ("language", "duration", "segments", "words") if name in stats}
        return with_headers(wire.as_json(fields | outputs_field(result)), warnings)
    if response_format == "text":
        content = f"{text}\n"
    elif response_format == "srt":
        content = _srt(stats.get("segments", []))
    else:
        content = _vtt(stats.get("segments", []))
    return with_headers(PlainTextResponse(content), warnings, result)


def _srt(segments: list[Json]) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        timing = _cue_timing(segment, decimal_mark=",")
        cues.append(f"{number}\n{timing}\n{_cue_text(segment)}\n\n")
    return "".join(cues)


def _vtt(segments: list[Json]) -> str:
    cues = []
    for segment in segments:
        timing = _cue_timing(segment, decimal_mark=".")
        text = html.escape(_cue_text(segment), quote=False)
        cues.append(f"{timing}\n{text}\n\n")
    return "WEBVTT\n\n" + "".join(cues)


def _cue_text(segment: Json) -> str:
    """Returns a segment's text on one line, and without the arrow that marks a timing line."""
    return " ".join(segment["text"].replace("-->", "->").split())


def _cue_timing(segment: Json, decimal_mark: str) -> str:
    return f"{_timestamp(segment['start'], decimal_mark)} --> {_timestamp(segment['end'], decimal_mark)}"


def _timestamp(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
