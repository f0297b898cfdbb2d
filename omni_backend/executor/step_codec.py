"""A step and its results as bytes. The device waits for both, and a step leaves the CPU's caches cold for pickle."""

import operator
import pickle
from collections.abc import Sequence

import msgspec

from omni_backend.executor.result import Result
from omni_backend.messages import Progress, TextOutput
from omni_backend.scheduler.output import ScheduledRequest

_Output = TextOutput | Progress | None
_Usual = tuple[int | None, bool, _Output, bool, bool]  # the other results are pickled

encode_steps = _encode = msgspec.msgpack.Encoder(enc_hook=operator.index).encode  # a family's ids may be numpy's
decode_steps = msgspec.msgpack.Decoder(list[list[ScheduledRequest]]).decode
_decode_results = msgspec.msgpack.Decoder(list[_Usual | bytes]).decode


def encode_results(results: Sequence[Result]) -> bytes:
    items: list[_Usual | bytes] = []
    for result in results:
        unusual = result.error or result.then or result.chunks or result.report or result.waits_for
        if unusual or not isinstance(result.output, _Output):
            items.append(pickle.dumps(result))
        else:
            items.append((result.token, bool(result.done), result.output, result.needs_input, result.spare_input))
    return _encode(items)


def decode_results(data: bytes) -> list[Result]:
    return [
        pickle.loads(each) if isinstance(each, bytes) else Result(each[0], each[1], each[2], None, None, (), *each[3:])
        for each in _decode_results(data)
    ]
