"""Calls a user's function for one request or a batch, and turns what it returns or raises into outcomes."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import aclosing, closing, nullcontext
from typing import Any

from omni_backend.config.values import size_of
from omni_backend.errors import Code, InvalidRequest, RequestError, collecting_warnings
from omni_backend.executor.calls import BatchFailed, Outcome
from omni_backend.functions.annotations import Declaration
from omni_backend.functions.conversion import WrongOutput, checked, from_python, to_python
from omni_backend.messages import Add, Report, Values

log = logging.getLogger(__name__)

MAX_OUTPUT_BYTES = 256 << 20  # for one request, over all of a generator's pieces
MAX_PIECES = 100_000
MAX_REFUSAL_CHARACTERS = 2000

Send = Callable[[int, Values | Report], None]  # sends an output that is not the last, for the request at an index


class FunctionCall:
    """Makes one call to a function. Only a function that takes lists has several requests in it."""

    def __init__(
        self, stage: str, function: Callable[..., Any], declaration: Declaration, adds: Sequence[Add], send: Send
    ) -> None:
        self._stage = stage
        self._function = function
        self._declaration = declaration
        self._adds = adds
        self._send = send
        self._outcomes: list[Outcome] = [None] * len(adds)
        self._accepted: list[int] = []  # the indices of the requests whose inputs could be read
        self._pieces = 0
        self._bytes = [0] * len(adds)  # of each request's outputs so far

    def run(self, wanted: Callable[[], bool]) -> list[Outcome]:
        """Calls a function that is not async. A generator is closed once `wanted` returns False."""
        arguments = self._read_arguments()
        if not (self._accepted and wanted()):
            return self._outcomes
        try:
            result = self._function(**arguments)
            if not self._declaration.streams:
                return self._returned(result)
            self._expect_iterator(result, "__iter__")
            with closing(result) if hasattr(result, "close") else nullcontext():
                for piece in result:
                    self._send_piece(piece)
                    if not wanted():
                        return self._outcomes
            self._end_stream()
        except BaseException as error:  # also sys.exit
            self._raised(error)
        return self._outcomes

    async def run_async(self) -> list[Outcome]:
        """Calls an async function. Cancelling the task cancels the function."""
        arguments = self._read_arguments()
        if not self._accepted:
            return self._outcomes
        try:
            result = self._function(**arguments)
            if not hasattr(result, "__aiter__"):
                result = await result
            if not self._declaration.streams:
                return self._returned(result)
            self._expect_iterator(result, "__aiter__")
            async with aclosing(result) if hasattr(result, "aclose") else nullcontext():
                async for piece in result:
                    self._send_piece(piece)
                    await asyncio.sleep(0)  # A generator that never waits would keep out cancels and other calls.
            self._end_stream()
        except BaseException as error:
            self._raised(error)
        return self._outcomes

    def _read_arguments(self) -> dict[str, Any]:
        """Decodes the inputs. A request whose inputs are refused is left out of the call."""
        inputs = []
        parameters = {}
        for index, add in enumerate(self._adds):
            with collecting_warnings() as warnings:
                try:
                    parameters = self._parameters_of(add)  # They are the same for all requests of a batch.
                    inputs.append(self._inputs_of(add))
                    self._accepted.append(index)
                except Exception as error:
                    self._outcomes[index] = self._error_for(error)
            if warnings:
                self._send(index, Report(warnings=tuple(warnings)))
        if not self._declaration.batched:
            return parameters | inputs[0] if inputs else {}
        return parameters | {name: [each[name] for each in inputs] for name in self._declaration.inputs}

    def _parameters_of(self, add: Add) -> dict[str, Any]:
        annotations = self._declaration.parameters
        return {name: checked(name, value, annotations[name]) for name, value in add.arguments.items()}

    def _inputs_of(self, add: Add) -> dict[str, Any]:
        return {
            name: to_python(name, add.inputs[name], slot) if name in add.inputs else slot.default
            for name, slot in self._declaration.inputs.items()
        }

    def _returned(self, result: Any) -> list[Outcome]:
        count = len(self._accepted)
        if not self._declaration.batched or (result is None and not self._declaration.outputs):
            results = [result] * count
        elif isinstance(result, list | tuple) and len(result) == count:
            results = list(result)
        else:
            raise self._wrong("its result must be a list with one element for each request")
        for index, own in zip(self._accepted, results, strict=True):
            try:
                is_error = isinstance(own, BaseException)
                self._outcomes[index] = self._error_for(own) if is_error else self._values(index, own)
            except Exception as error:
                self._outcomes[index] = self._error_for(error)
        return self._outcomes

    def _raised(self, error: BaseException) -> None:
        outcome = BatchFailed() if len(self._accepted) > 1 else self._error_for(error)
        if isinstance(outcome, BatchFailed) and not isinstance(error, InvalidRequest | asyncio.CancelledError):
            log.warning("a batch failed with %s, so each of its requests is tried alone", type(error).__name__)
        for index in self._accepted:
            self._outcomes[index] = outcome

    def _expect_iterator(self, result: Any, method: str) -> None:
        if isinstance(result, str) or not hasattr(result, method):
            raise self._wrong(f"its result must be an iterator, not {type(result).__name__}")

    def _send_piece(self, piece: Any) -> None:
        if self._pieces >= MAX_PIECES:
            raise self._wrong(f"it has yielded more than {MAX_PIECES} pieces")
        self._send(0, self._values(0, piece))
        self._pieces += 1

    def _end_stream(self) -> None:
        """Ends with an empty piece, so that even an attempt that yields nothing replaces an earlier one's pieces."""
        self._outcomes[0] = Values({}, piece=self._pieces)

    def _values(self, index: int, result: Any) -> Values:
        values = {}
        for name, output in self._outputs_in(result).items():
            slot = self._declaration.outputs[name]
            if output is None and slot.port.optional:
                continue
            try:
                values[name] = from_python(output, slot, self._adds[index].formats.get(name))
            except WrongOutput as error:
                raise self._wrong(f"its output {name} {error}") from None
            self._bytes[index] += size_of(values[name])
        if self._bytes[index] > MAX_OUTPUT_BYTES:
            raise self._wrong(f"its outputs have more than {MAX_OUTPUT_BYTES >> 20} MiB")
        return Values(values, piece=self._pieces)

    def _outputs_in(self, result: Any) -> dict[str, Any]:
        names = self._declaration.outputs
        result_class = self._declaration.result_class
        if result is None:
            return dict.fromkeys(names)
        if not names:  # Otherwise a gate that returns False under `-> None` would pass.
            raise self._wrong(f"its result must be None, not {type(result).__name__}")
        if result_class is None:
            return dict.fromkeys(names, result)
        if not isinstance(result, result_class):
            raise self._wrong(f"its result must be of the type {result_class.__name__}, not {type(result).__name__}")
        return {name: getattr(result, name) for name in names}

    def _wrong(self, cause: str) -> RequestError:
        return RequestError(Code.INTERNAL, f"stage {self._stage}: {cause}")

    def _error_for(self, error: BaseException) -> RequestError:
        """Returns what the client may see. The text of an unexpected exception goes only to the log."""
        if isinstance(error, RequestError):
            return error
        if isinstance(error, InvalidRequest):
            message = str(error)[:MAX_REFUSAL_CHARACTERS].encode(errors="replace").decode()
            return RequestError(Code.INVALID_ARG, message or f"stage {self._stage} has refused the request")
        if not isinstance(error, asyncio.CancelledError):
            log.error("the function failed", exc_info=error)
        cause = f"stage {self._stage} failed with {type(error).__name__}; the server's log has more"
        return RequestError(Code.INTERNAL, cause)
