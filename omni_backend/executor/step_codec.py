"""Encodes a step and its results as bytes, for the pipe between an engine and its worker.

The device waits for both directions. Pickle is slow here, since each step leaves the CPU's caches cold, so the common
cases use msgpack.
"""

import operator
import pickle
from collections.abc import Sequence

import msgspec

from omni_backend.executor.result import Result
from omni_backend.messages import Progress, TextOutput
from omni_backend.scheduler.output import ScheduledRequest

_CommonOutput = TextOutput | Progress | None
_CommonResult = tuple[int | None, bool, _CommonOutput, bool, bool]  # token, done, output, needs_input, spare_input

# A family's token ids may be numpy integers, which the hook turns into Python's.
_encode = msgspec.msgpack.Encoder(enc_hook=operator.index).encode
_decode_results = msgspec.msgpack.Decoder(list[_CommonResult | bytes]).decode

encode_steps = _encode
decode_steps = msgspec.msgpack.Decoder(list[list[ScheduledRequest]]).decode


def encode_results(results: Sequence[Result]) -> bytes:
    items: list[_CommonResult | bytes] = []
    for result in results:
        has_rare_field = result.error or result.then or result.chunks or result.report or result.waits_for
        if has_rare_field or result.parts or not isinstance(result.output, _CommonOutput):
            items.append(pickle.dumps(result))
        else:
            items.append((result.token, bool(result.done), result.output, result.needs_input, result.spare_input))
    return _encode(items)


def decode_results(data: bytes) -> list[Result]:
    results = []
    for item in _decode_results(data):
        if isinstance(item, bytes):
            results.append(pickle.loads(item))
        else:
            token, done, output, needs_input, spare_input = item
            results.append(Result(token, done, output, needs_input=needs_input, spare_input=spare_input))
    return results
