"""Collects a request's outputs into the tensors of its responses."""

import base64
import json
import secrets
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from omni_backend.config.params import EmbeddingParams, ImageParams, SpeechParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.config.values import Value
from omni_backend.media.wav import wav_file
from omni_backend.messages import (
    AudioOutput,
    EmbeddingOutput,
    FurtherOutputs,
    ImageOutput,
    Payload,
    Progress,
    Report,
    Stats,
    TextOutput,
    Transcript,
    TranscriptDelta,
)
from omni_backend.pipeline.further_outputs import further_tensors

Tensors = dict[str, NDArray[np.generic]]


def strings(*values: str | bytes) -> NDArray[np.object_]:
    """Makes a tensor of Triton's type BYTES."""
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    return np.array(encoded, dtype=np.object_)


class _ImageResponses:
    """Builds the responses of an image or video model: progress, any generated text, and then the files."""

    def __init__(self, query: Query) -> None:
        assert isinstance(query.params, ImageParams)
        self._files = [b""] * query.params.n
        self._steps_sent: dict[tuple[str, int], int] = {}  # by stage and index
        self._query = query
        self._tensor_name = "video_output" if isinstance(query.params, VideoParams) else "image_output"
        self._texts = _TextResponses(query) if query.params.writes else None

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        if isinstance(payload, TextOutput):
            self._texts = self._texts or _TextResponses(self._query)
            return self._texts.add(index, stage, payload, send)
        if isinstance(payload, ImageOutput):
            self._files[index] = base64.b64encode(payload.file)
        # After a restart the steps are repeated, and their progress is not sent a second time.
        elif isinstance(payload, Progress) and send and payload.step > self._steps_sent.get((stage, index), 0):
            self._steps_sent[stage, index] = payload.step
            progress: dict[str, object] = {"stage": stage, "step": payload.step, "steps": payload.steps, "index": index}
            if payload.preview is not None:
                progress["preview"] = base64.b64encode(payload.preview).decode()
            return {"progress": strings(json.dumps(progress))}
        return None

    def flush(self) -> Tensors:
        tensors = self._texts.flush() if self._texts else {}
        if any(self._files):
            tensors[self._tensor_name] = strings(*self._files)
        return tensors


class _TextResponses:
    """Builds responses as Triton's vLLM backend does: one element for each of `n`, and in a stream only deltas."""

    def __init__(self, query: Query) -> None:
        assert not isinstance(query.params, EmbeddingParams)
        self._query = query
        self._unsent: list[list[TextOutput]] = [[] for _ in range(query.params.n)]
        self._finish_reasons: list[str | None] = [None] * query.params.n
        self._cumulative_logprobs = [0.0] * query.params.n
        self._prompt_tokens = 0
        self._has_logprobs = query.params.logprobs is not None
        self._unsent_prompt_logprobs: object = None

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        assert isinstance(payload, TextOutput)
        self._unsent[index].append(payload)
        self._finish_reasons[index] = payload.finish_reason
        self._prompt_tokens = payload.prompt_tokens
        if payload.prompt_logprobs and index == 0:
            self._unsent_prompt_logprobs = payload.prompt_logprobs
        for token, logprobs in zip(payload.tokens, payload.logprobs or (), strict=False):
            self._cumulative_logprobs[index] += logprobs[token].logprob
        return self.flush() if send else None

    def interrupt(self) -> None:
        self._finish_reasons = ["abort"] * len(self._finish_reasons)

    def flush(self) -> Tensors:
        """Returns the tensors for all that has not been sent yet."""
        unsent = self._unsent
        self._unsent = [[] for _ in unsent]
        prefix = self._query.prompt if self._query.echo else ""
        texts = [prefix + "".join(delta.text for delta in deltas) for deltas in unsent]
        tensors: Tensors = {"text_output": strings(*texts)}
        if any(delta.reasoning for deltas in unsent for delta in deltas):
            reasonings = ["".join(delta.reasoning for delta in deltas) for deltas in unsent]
            tensors["reasoning_output"] = strings(*reasonings)
        if any(delta.calls for deltas in unsent for delta in deltas):
            tensors["tool_calls"] = strings(*map(_tool_calls_json, unsent))
        if self._unsent_prompt_logprobs:
            tensors["prompt_logprobs"] = strings(msgspec.json.encode(self._unsent_prompt_logprobs))
            self._unsent_prompt_logprobs = None
        for name in self._query.returns:
            match name:
                case "finish_reason":
                    tensors[name] = strings(*map(str, self._finish_reasons))
                case "cumulative_logprob":
                    tensors[name] = np.array(self._cumulative_logprobs, np.float32)
                case "logprobs":
                    tensors[name] = strings(*map(self._logprobs_json, unsent))
                case "num_input_tokens":
                    tensors[name] = np.array([self._prompt_tokens], np.uint32)
                case "num_output_tokens":
                    counts = [sum(len(delta.tokens) for delta in deltas) for deltas in unsent]
                    tensors[name] = np.array(counts, np.uint32)
        return tensors

    def _logprobs_json(self, deltas: list[TextOutput]) -> bytes:
        if not self._has_logprobs:
            return b"null"
        return msgspec.json.encode([entry for delta in deltas for entry in delta.logprobs or ()])


def _tool_calls_json(deltas: list[TextOutput]) -> str:
    """Formats tool calls as OpenAI's chat deltas do.

    A call that began in an earlier response has only its index and its further arguments.
    """
    calls: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        for part in delta.calls:
            call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.arguments
            if part.name:
                call["id"] = f"call_{secrets.token_hex(12)}"
                call["type"] = "function"
                call["function"]["name"] = part.name
    return json.dumps(list(calls.values()))


class _SpeechResponses(_TextResponses):
    """Adds the transcript and the audio to the text. In a stream, each piece of audio is a WAV file of its own."""

    def __init__(self, query: Query) -> None:
        super().__init__(query)
        self._samples = [bytearray() for _ in range(query.params.n)]
        self._rate = 0
        self._unsent_transcript: str | None = None
        self._has_transcript = False  # Each of the `n` outputs brings the same one.
        self._sends_deltas = query.stream and isinstance(query.params, SpeechParams) and query.params.transcribe
        self._unsent_delta = ""
        self._delta_characters = 0  # in all deltas so far

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        if isinstance(payload, TextOutput):
            return super().add(index, stage, payload, send)
        if isinstance(payload, AudioOutput):
            self._samples[index] += payload.samples
            self._rate = payload.rate
        elif isinstance(payload, TranscriptDelta) and not self._has_transcript:
            self._unsent_delta += payload.text
            self._delta_characters += len(payload.text)
        elif isinstance(payload, Transcript) and not self._has_transcript:
            self._unsent_delta += payload.texts[-1][self._delta_characters :]
            self._unsent_transcript = payload.texts[-1]
            self._has_transcript = True
        if not send:
            return None
        return self._flush_transcript_and_audio() or None

    def flush(self) -> Tensors:
        return super().flush() | self._flush_transcript_and_audio()

    def _flush_transcript_and_audio(self) -> Tensors:
        tensors: Tensors = {}
        if self._unsent_delta and self._sends_deltas:
            tensors["transcript_delta"] = strings(self._unsent_delta)
            self._unsent_delta = ""
        if self._unsent_transcript is not None:
            tensors["transcript"] = strings(self._unsent_transcript)
            self._unsent_transcript = None
        needs_empty_file = self._rate and not self._query.stream
        if any(self._samples) or needs_empty_file:
            files = [base64.b64encode(wav_file(samples, self._rate)) for samples in self._samples]
            tensors["audio_output"] = strings(*files)
            self._samples = [bytearray() for _ in self._samples]
        return tensors


class _EmbeddingResponses:
    """Builds the one response of an embedding model, which has the texts' embeddings or their scores."""

    def __init__(self, query: Query) -> None:
        self._has_scores = query.rerank_query is not None
        self._tensors: Tensors = {}

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> None:
        assert isinstance(payload, EmbeddingOutput)
        values = np.frombuffer(payload.values, np.float32)
        if self._has_scores:
            self._tensors["score"] = values
        else:
            self._tensors["embedding"] = values.reshape(-1, payload.width)
        self._tensors["num_input_tokens"] = np.array([payload.prompt_tokens], np.uint32)

    def flush(self) -> Tensors:
        return self._tensors


class ResponseBuilder:
    """Turns the outputs of one request into responses, in the format of its kind of pipeline."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._content: _ImageResponses | _TextResponses | _EmbeddingResponses
        if isinstance(query.params, ImageParams):
            self._content = _ImageResponses(query)
        elif isinstance(query.params, SpeechParams):
            self._content = _SpeechResponses(query)
        elif isinstance(query.params, EmbeddingParams):
            self._content = _EmbeddingResponses(query)
        else:
            self._content = _TextResponses(query)
        self._warnings: dict[str, None] = {}  # an ordered set, since each output and attempt repeats its warnings
        self._facts: dict[str, Any] = {}
        self._further: list[dict[str, Value]] = [{} for _ in range(query.params.n)]

    def add(self, index: int, stage: str, payload: Payload | FurtherOutputs, last: bool) -> Tensors | None:
        """Takes an output, and returns a response if there is one to send now."""
        if isinstance(payload, Report):
            self._warnings |= dict.fromkeys(payload.warnings)
            self._facts |= payload.facts
            return None
        if isinstance(payload, FurtherOutputs):
            self._further[index] = payload.values
            return None
        if isinstance(payload, Progress) and not isinstance(self._content, _ImageResponses):
            return None  # Only a diffusion pipeline's models have an output for it.
        return self._content.add(index, stage, payload, send=self._query.stream and not last)

    def interrupt(self) -> None:
        """Sets the finish reason of every output to `abort`."""
        assert isinstance(self._content, _TextResponses)
        self._content.interrupt()

    def finish(self, stage_stats: dict[str, Stats], turn: int | None) -> Tensors:
        """Returns the last response. `turn` is the number of a conversation's turn."""
        stats = {"seed": self._query.seed, "stages": stage_stats, **self._facts, "id": self._query.id}
        if turn is not None:
            stats["turn"] = turn
        if self._warnings:
            stats["warnings"] = list(self._warnings)
        further = further_tensors(self._further)
        return self._content.flush() | further.tensors | {"stats": strings(msgspec.json.encode(stats | further.stats))}
