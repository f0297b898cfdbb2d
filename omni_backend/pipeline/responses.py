"""Collects a request's outputs into the tensors of its responses."""

import base64
import json
import secrets
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from omni_backend.config.params import ImageParams, SpeechParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.media.wav import wav_file
from omni_backend.messages import AudioOutput, ImageOutput, Payload, Progress, Report, Stats, TextOutput, Transcript

Tensors = dict[str, NDArray[np.generic]]


def strings(*values: str | bytes) -> NDArray[np.object_]:
    return np.array([value.encode() if isinstance(value, str) else value for value in values], dtype=np.object_)


class _Images:
    def __init__(self, query: Query) -> None:
        self._files = [b""] * query.params.n
        self._steps = [0] * query.params.n
        self._name = "video_output" if isinstance(query.params, VideoParams) else "image_output"
        assert isinstance(query.params, ImageParams)
        self._texts = _Texts(query) if query.params.writes else None

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        if isinstance(payload, TextOutput) and self._texts:
            return self._texts.add(index, stage, payload, send)
        if isinstance(payload, ImageOutput):
            self._files[index] = base64.b64encode(payload.file)
        elif isinstance(payload, Progress) and send and payload.step > self._steps[index]:  # not again after a restart
            self._steps[index] = payload.step
            progress: dict[str, object] = {"stage": stage, "step": payload.step, "steps": payload.steps, "index": index}
            if payload.preview is not None:
                progress["preview"] = base64.b64encode(payload.preview).decode()
            return {"progress": strings(json.dumps(progress))}
        return None

    def rest(self) -> Tensors:
        texts = self._texts.rest() if self._texts else {}
        return texts | {self._name: strings(*self._files)} if any(self._files) else texts


class _Texts:
    """As Triton's vLLM backend answers: one element for each of `n`, and in a stream only what is new."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._unsent: list[list[TextOutput]] = [[] for _ in range(query.params.n)]
        self._reasons: list[str | None] = [None] * query.params.n
        self._totals = [0.0] * query.params.n
        self._prompt_tokens = 0
        self._has_logprobs = query.params.logprobs is not None
        self._prompt_logprobs: object = None  # until they are sent

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        assert isinstance(payload, TextOutput)
        self._unsent[index].append(payload)
        self._reasons[index], self._prompt_tokens = payload.finish_reason, payload.prompt_tokens
        if payload.prompt_logprobs and not index:
            self._prompt_logprobs = payload.prompt_logprobs
        for token, logprobs in zip(payload.tokens, payload.logprobs or (), strict=False):
            self._totals[index] += logprobs[token].logprob
        return self.rest() if send else None

    def interrupt(self) -> None:
        self._reasons = ["abort"] * len(self._reasons)

    def rest(self) -> Tensors:
        unsent, self._unsent = self._unsent, [[] for _ in self._unsent]
        start = self._query.prompt if self._query.echo else ""
        tensors: Tensors = {"text_output": strings(*(start + "".join(t.text for t in texts) for texts in unsent))}
        if any(text.reasoning for texts in unsent for text in texts):
            tensors["reasoning_output"] = strings(*("".join(text.reasoning for text in texts) for texts in unsent))
        if any(text.calls for texts in unsent for text in texts):
            tensors["tool_calls"] = strings(*map(_tool_calls, unsent))
        if self._prompt_logprobs:
            tensors["prompt_logprobs"], self._prompt_logprobs = (
                strings(msgspec.json.encode(self._prompt_logprobs)),
                None,
            )
        for name in self._query.returns:
            match name:
                case "finish_reason":
                    tensors[name] = strings(*map(str, self._reasons))
                case "cumulative_logprob":
                    tensors[name] = np.array(self._totals, np.float32)
                case "logprobs":
                    found = ([each for t in texts for each in t.logprobs or ()] for texts in unsent)
                    tensors[name] = strings(
                        *(msgspec.json.encode(each if self._has_logprobs else None) for each in found)
                    )
                case "num_input_tokens":
                    tensors[name] = np.array([self._prompt_tokens], np.uint32)
                case "num_output_tokens":
                    tensors[name] = np.array([sum(len(t.tokens) for t in texts) for texts in unsent], np.uint32)
        return tensors


def _tool_calls(texts: list[TextOutput]) -> str:
    """As in OpenAI's chat. A call that an earlier response has begun has only its index and further arguments."""
    calls: dict[int, dict[str, Any]] = {}
    for delta in (delta for text in texts for delta in text.calls):
        call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
        call["function"]["arguments"] += delta.arguments
        if delta.name:
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            call["function"]["name"] = delta.name
    return json.dumps(list(calls.values()))


class _Speech(_Texts):
    """In a stream, a response has text or audio, and each audio is a WAV file of its own."""

    def __init__(self, query: Query) -> None:
        super().__init__(query)
        self._samples = [bytearray() for _ in range(query.params.n)]
        self._rate = 0
        self._transcript: str | None = None  # until it is sent
        self._heard = False

    def add(self, index: int, stage: str, payload: Payload, send: bool) -> Tensors | None:
        if isinstance(payload, TextOutput):
            return super().add(index, stage, payload, send)
        if isinstance(payload, AudioOutput):
            self._samples[index] += payload.samples
            self._rate = payload.rate
        elif isinstance(payload, Transcript) and not self._heard:
            self._transcript, self._heard = payload.texts[-1], True
        return (self._heard_and_spoken() or None) if send else None

    def rest(self) -> Tensors:
        return super().rest() | self._heard_and_spoken()

    def _heard_and_spoken(self) -> Tensors:
        tensors: Tensors = {}
        if self._transcript is not None:
            tensors["transcript"], self._transcript = strings(self._transcript), None
        if any(self._samples) or (self._rate and not self._query.stream):
            tensors["audio_output"] = strings(*(base64.b64encode(wav_file(each, self._rate)) for each in self._samples))
            self._samples = [bytearray() for _ in self._samples]
        return tensors


class ResponseBuilder:
    def __init__(self, query: Query) -> None:
        self._query = query
        texts = _Speech if isinstance(query.params, SpeechParams) else _Texts
        self._parts = _Images(query) if isinstance(query.params, ImageParams) else texts(query)
        self._warnings: dict[str, None] = {}  # each once, though every output and attempt reports it
        self._facts: dict[str, Any] = {}

    def add(self, index: int, stage: str, payload: Payload, last: bool) -> Tensors | None:
        """A response to send now, if there is one."""
        if isinstance(payload, Report):
            self._warnings |= dict.fromkeys(payload.warnings)
            self._facts |= payload.facts
            return None
        return self._parts.add(index, stage, payload, send=self._query.stream and not last)

    def interrupt(self) -> None:
        assert isinstance(self._parts, _Texts)
        self._parts.interrupt()

    def finish(self, stats: dict[str, Stats], **more: object) -> Tensors:
        report = {"seed": self._query.seed, "stages": stats, **self._facts, **more}
        report |= {"warnings": list(self._warnings)} if self._warnings else {}
        return self._parts.rest() | {"stats": strings(msgspec.json.encode(report))}
