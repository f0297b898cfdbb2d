"""Serves /v1/audio/transcriptions and /v1/audio/translations."""

import html
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import PlainTextResponse, Response

from omni_backend.errors import warn, warnings_so_far
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Backend, Events, Task, Triton
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Json, ignored, no_effect, refused
from omni_backend.gateway.further_outputs import outputs_field, with_headers
from omni_client import Result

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
        **dict.fromkeys(_SAMPLING_FIELDS, no_effect("a transcript is decoded with only a temperature")),
        "n": refused("a recording has one transcript", 1, "1"),
        "languages": no_effect("give one language, or none"),
        "to_language": refused("a model translates only into English, at /v1/audio/translations", "en"),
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
    if body.stream and response_format in ("srt", "vtt"):
        warn("response_format", "has no effect: a stream has events; with verbose_json, the last has the segments")
        response_format = "json"
    timestamps = None
    if response_format not in ("json", "text"):
        timestamps = "word" if "word" in body.timestamp_granularities else "segment"
    parameters = {
        "audio": [recording],
        "transcribe": True,
        "translate": task == "translate",
        "language": body.language,
        "timestamps": timestamps,
        "transcription_prompt": body.prompt,
        "transcription_temperature": body.temperature,
        **body.parameters(),
    }

    def fields_of(text: str, result: Result) -> Json:
        if response_format != "verbose_json":
            return {"text": text}
        stats = result.stats or {}
        details: Json = {name: stats[name] for name in ("language", "duration", "segments", "words") if name in stats}
        return {"text": text, "task": task, **details}

    if body.stream:
        events = _server_events(triton.events(model, "", "file", **parameters), fields_of)
        return with_headers(await wire.server_sent(events, done=True, named=False), warnings_so_far())

    result = await triton.answer(model, "", "file", **parameters)
    text = result.transcript or ""
    stats = result.stats or {}
    warnings = stats.get("warnings", [])
    if response_format in ("json", "verbose_json"):
        return with_headers(wire.as_json(fields_of(text, result) | outputs_field(result)), warnings)
    if response_format == "text":
        content = f"{text}\n"
    elif response_format == "srt":
        content = _srt(stats.get("segments", []))
    else:
        content = _vtt(stats.get("segments", []))
    return with_headers(PlainTextResponse(content), warnings, result)


async def transcript_deltas(results: Events) -> AsyncGenerator[tuple[str, Result], None]:
    """Yields each response of a streamed transcription, with the text that it adds."""
    characters = 0
    async with aclosing(results):
        async for result in results:
            # An exported model that lacks the output `transcript_delta` gives only the whole transcript.
            delta = result.transcript_delta or (result.transcript or "")[characters:]
            characters += len(delta)
            yield delta, result


def extra_fields(result: Result) -> Json:
    """Returns the fields that a transcript's last event has beyond OpenAI's: further outputs, and warnings."""
    warnings = (result.stats or {}).get("warnings")
    return outputs_field(result) | ({"warnings": warnings} if warnings else {})


async def _server_events(results: Events, fields_of: Callable[[str, Result], Json]) -> AsyncGenerator[Json, None]:
    """Yields OpenAI's events. Each also has `choices`, from which vLLM's clients read a streamed transcript."""
    text = ""
    async with aclosing(transcript_deltas(results)) as deltas:
        async for delta, result in deltas:
            text += delta
            if delta:
                yield {"type": "transcript.text.delta", "delta": delta, "choices": _choices(delta, None)}
            if result.stats is not None:
                fields = fields_of(text, result) | extra_fields(result)
                yield {"type": "transcript.text.done", **fields, "choices": _choices("", "stop")}


def _choices(text: str, finish_reason: str | None) -> list[Json]:
    return [{"delta": {"content": text}, "finish_reason": finish_reason}]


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
