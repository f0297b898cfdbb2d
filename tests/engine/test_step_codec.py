from dataclasses import fields

import numpy as np

from omni_backend.errors import Code, RequestError
from omni_backend.executor.result import Deferred, Result
from omni_backend.executor.step_codec import decode_results, decode_steps, encode_results, encode_steps
from omni_backend.messages import Progress, TextOutput
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, block_table
from omni_backend.scheduler.parts import PartsUpdate


def test_a_step_comes_back_whole_also_with_numpys_ids():
    step = [
        ScheduledRequest("a", (ScheduledSequence(1, block_table([3, 4]), 7, (np.int64(5), 2**40), "style"),), 2, True)
    ]
    assert decode_steps(encode_steps([step])) == [step]


def test_every_field_of_a_result_comes_back():
    values = {"token": np.int64(0), "done": True, "then": "a job", "chunks": [b""], "needs_input": True}
    values |= {"spare_input": True, "report": "a report", "waits_for": Deferred()}
    values["parts"] = PartsUpdate(running=(), has_next=False)
    assert {*values, "output", "error"} == {field.name for field in fields(Result)}
    results = [Result(**{name: value}) for name, value in values.items()]
    outputs = (None, TextOutput([1], "é", 2, "stop"), Progress(1, 2, b"x"), Deferred())
    results += [Result(output=output) for output in outputs]
    *decoded, failed = decode_results(encode_results([*results, Result(error=RequestError(Code.INTERNAL, "NaN"))]))
    assert decoded == results
    assert (failed.error.code, failed.error.message) == (Code.INTERNAL, "NaN")
