"""Defines the executor that runs a worker in the calling process."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, runtime_checkable
from weakref import WeakValueDictionary

from msgspec import structs

from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.config.query import ListInputs, ListVoices, Query, Tokenize, Validate
from omni_backend.config.roles import VOICE_ROLES
from omni_backend.config.voice_admin import StoreVoice
from omni_backend.errors import (
    RequestError,
    as_request_error,
    cancelled,
    collecting_warnings,
    invalid,
    split_warning,
    warn,
)
from omni_backend.executor.interface import Listener, Prepared
from omni_backend.executor.result import Deferred, Result
from omni_backend.host.work_queue import WorkQueue
from omni_backend.media.inputs import SharedInputs
from omni_backend.messages import Add, Payload, Report
from omni_backend.recordings import recording_of
from omni_backend.sampling.grammar import may_need_grammar
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec
from omni_backend.worker.accepted_inputs import accepted_inputs
from omni_backend.worker.build import Parts
from omni_backend.worker.voices import list_voices, with_voice_chosen

PREPARE_THREADS = 2
DECODE_THREADS = 4
VIDEO_THREADS = 2
GRAMMAR_THREADS = 8  # These threads mostly wait for a child process, and a slow grammar occupies one for seconds.
RENDER_THREADS = 1
LONG_TEXTS_CHARACTERS = 1 << 16  # tokenizing more than this for embeddings is as slow as decoding a file


@runtime_checkable
class _Tokenizes(Protocol):
    def describe_prompt(self, query: Query) -> dict[str, Any]: ...


@runtime_checkable
class _CachesVoices(Protocol):
    def has_cached_voice(self, recording: bytes, cache_salt: str) -> bool: ...


@dataclass(eq=False)
class _Request:
    add: Add
    inputs: SharedInputs  # its decoded input files, which the `n` outputs of one client request share
    task: Any = None  # the runner's own state for the request
    deferred: deque[Callable[[], Payload]] = field(default_factory=deque)  # outputs that are yet to be rendered
    awaited: Future[Any] | None = None  # the latest future that a result's `waits_for` named

    @property
    def group(self) -> Hashable:
        return _group(self.add)

    @property
    def needs_input(self) -> bool:
        return self.add.takes_chunks and self.task.needs_input

    @property
    def spare_input(self) -> bool:
        return getattr(self.task, "spare_input", False)


def _group(add: Add) -> Hashable:
    """Returns a key that all `n` outputs of a client's request share."""
    return add.query.id, add.arrival


class LocalExecutor:
    """Implements `Executor`, where its methods are documented. It keeps each request's task.

    Two kinds of work run on background threads, so that they do not stall the steps: preparing a request, and rendering
    an output, such as decoding latents into an image file.
    """

    _listener: Listener

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._worker = parts.worker
        self._adapters = parts.worker.runner.spec.adapters
        connector = parts.connector
        if parts.identity.role.produces or parts.identity.role.consumes:
            connector.start(lambda transfer_id, error: self._listener.read_ended(transfer_id, error))
        self.info = parts.describe()
        self.carries_pages = connector.carries_pages
        self.export = connector.export
        self.read = connector.read
        self.disconnect = connector.disconnect
        self.adopt_thread = parts.worker.adopt_thread
        self._requests: dict[str, _Request] = {}
        self._steps: deque[list[_Request]] = deque()  # the requests of each step in flight
        self._inputs: WeakValueDictionary[Hashable, SharedInputs] = WeakValueDictionary()
        # Decoding files and compiling grammars are slow. They have their own queues, so that no other request waits.
        self._preparing = WorkQueue("omni-prepare", PREPARE_THREADS)
        self._decoding = WorkQueue("omni-decode", DECODE_THREADS)
        self._decoding_videos = WorkQueue("omni-video", VIDEO_THREADS)
        self._compiling = WorkQueue("omni-grammar", GRAMMAR_THREADS)
        self._rendering = WorkQueue("omni-render", RENDER_THREADS)
        self._queues = (self._preparing, self._decoding, self._decoding_videos, self._compiling, self._rendering)
        self.drop_renders = self._rendering.drop

    @property
    def longest_wait(self) -> float:
        """Returns the longest time, in seconds, for which any background work has shown no progress."""
        return max(queue.longest for queue in self._queues)

    def warm_up(self) -> None:
        self._worker.runner.warm_up()

    def start(self, listener: Listener) -> None:
        self._listener = listener
        if self._parts.rank_workers:
            self._parts.rank_workers.watch(listener.fail)

    def prepare(self, add: Add) -> None:
        # An earlier stage may have given each of the `n` outputs another image.
        inputs = self._inputs.setdefault((_group(add), add.query.images), SharedInputs())
        request = _Request(add, inputs)
        self._requests[add.id] = request
        queue = self._queue_for(add.query)
        queue.submit(request.group, add.id, partial(self._prepare, add.id, queue))

    def step(self, planned: Sequence[Sequence[ScheduledRequest]]) -> list[Result]:
        if self._adapters:
            self._adapters.write()
        for batch in planned:
            requests = [self._requests[scheduled.request_id] for scheduled in batch]
            self._steps.append(requests)
            self._worker.submit([(scheduled, request.task) for scheduled, request in zip(batch, requests, strict=True)])
        if self._parts.profiler:
            wants_profile = any(request.add.query.params.profile for step in self._steps for request in step)
            self._parts.profiler.follow(wants_profile)
        if not self._steps:
            return []
        results = self._worker.collect()
        for request, result in zip(self._steps.popleft(), results, strict=True):
            if callable(result.output):
                request.deferred.append(result.output)
                result.output = Deferred()
            if result.waits_for is not None:
                assert isinstance(result.waits_for, Future)
                request.awaited = result.waits_for
                request.awaited.add_done_callback(partial(self._resume, request.add.id))
                result.waits_for = Deferred()
            if request.add.takes_chunks:
                result.needs_input = request.needs_input
                result.spare_input = request.spare_input
        return results

    def launch(self) -> None:
        """Launches the next step if one has been submitted. It is called once a step's results have been sent."""
        self._worker.launch()

    def cancel(self, request_id: str) -> None:
        self._worker.cancelled.add(request_id)

    def feed(self, request_id: str, data: bytes, last: bool) -> tuple[Sequence[int], bool, bool]:
        request = self._requests[request_id]
        tokens = request.task.feed(data, last)
        return tokens, request.needs_input, request.spare_input

    def render(self, request_id: str) -> None:
        request = self._requests[request_id]
        output = request.deferred.popleft()
        self._rendering.submit(request.group, request_id, partial(self._render, request_id, output))

    def forget(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            request = self._requests.pop(request_id)
            if request.awaited:
                request.awaited.cancel()
            self._worker.cancelled.discard(request_id)

    def close(self) -> None:
        self._requests.clear()
        self._steps.clear()
        for queue in self._queues:
            queue.close()
        self._parts.connector.close()
        if self._parts.rank_workers:
            self._parts.rank_workers.close()

    def _queue_for(self, query: Query) -> WorkQueue:
        if any(message.videos for message in query.messages):
            return self._decoding_videos
        if isinstance(query.params, TextParams) and may_need_grammar(query.params):
            return self._compiling
        has_files = query.images or any(message.files for message in query.messages)
        # A cross-encoder reads the query again with each text.
        characters = sum(map(len, query.texts)) + len(query.rerank_query or "") * len(query.texts)
        has_long_texts = characters > LONG_TEXTS_CHARACTERS
        if has_files or has_long_texts or query.adapter or isinstance(query.admin, ListInputs):
            return self._decoding
        return self._preparing

    def _has_new_recording(self, add: Add) -> bool:
        """Tells whether the runner may have to encode a voice, which can take seconds."""
        runner = self._worker.runner
        recording = recording_of(add)
        if not (recording and getattr(runner, "clones_voices", False)):
            return False
        return not (
            isinstance(runner, _CachesVoices) and runner.has_cached_voice(recording, add.query.params.cache_salt)
        )

    def _resume(self, request_id: str, awaited: Future[Any]) -> None:
        if not awaited.cancelled():
            self._listener.resumed(request_id)

    def _prepare(self, request_id: str, queue: WorkQueue) -> None:
        request = self._requests.get(request_id)
        if request is None:  # The request was aborted while it waited.
            return
        # `_queue_for` does not check this, since hashing a recording would stall the steps.
        if queue is self._preparing and self._has_new_recording(request.add):
            self._decoding.submit(request.group, request_id, partial(self._prepare, request_id, self._decoding))
            return

        def on_progress() -> None:
            if request_id not in self._requests:
                raise cancelled()
            queue.note_progress(request.group)

        outcome: Prepared | RequestError
        try:
            with request.inputs.reading(on_progress, request.add.query.params.n), collecting_warnings() as warnings:
                answer = self._spec_or_admin_answer(request)
            if isinstance(answer, RequestSpec):
                report = Report(tuple(warnings)) if warnings else None
                outcome = Prepared(job=answer, needs_input=request.needs_input, report=report)
            else:
                outcome = Prepared(job=None, needs_input=False, report=Report(tuple(warnings), answer))
        except Exception as error:
            outcome = as_request_error(error)
        self._listener.prepared(request_id, outcome)

    def _spec_or_admin_answer(self, request: _Request) -> RequestSpec | dict[str, Any]:
        """Returns the work to schedule, or the whole answer to an administrative message, which needs no step."""
        add = request.add
        admin = add.query.admin
        runner = self._worker.runner
        if isinstance(admin, ListInputs):
            return accepted_inputs(self._parts, add)
        self._reserve_adapter(add)
        if isinstance(admin, ListVoices):
            return list_voices(runner)
        if isinstance(admin, Tokenize):
            if not isinstance(runner, _Tokenizes):
                raise invalid("tokenize", "is not supported by this model")
            return runner.describe_prompt(add.query)
        if self._parts.identity.role in VOICE_ROLES and isinstance(add.query.params, SpeechParams):
            request.add = structs.replace(add, query=with_voice_chosen(add.query, runner))
        job = self._prepare_task(request)
        if (
            isinstance(admin, Validate | StoreVoice) and not add.transfer_id
        ):  # this is the last stage on the request's route
            self._parts.limits.check(job, self._parts.pages)
            return {}
        return job

    def _prepare_task(self, request: _Request) -> RequestSpec:
        """Has the runner prepare a request. If it refuses files that are optional, it gets the request without them."""
        add = request.add
        try:
            job, request.task = self._worker.runner.prepare(add)
        except RequestError as error:
            field = error.details.field
            if field is None or field not in add.query.optional_files:
                raise
            warn(field, f"was left out, since {split_warning(error.message)[1]}")
            request.add = structs.replace(add, query=add.query.without_files(field))
            return self._prepare_task(request)
        return job

    def _reserve_adapter(self, add: Add) -> None:
        def versions_in_use() -> set[str]:
            adapters = [request.add.query.adapter for request in list(self._requests.values())]
            return {adapter.version for adapter in adapters if adapter}

        if add.query.adapter and self._adapters:
            self._adapters.reserve(add.query.adapter, versions_in_use)

    def _render(self, request_id: str, output: Callable[[], Payload]) -> None:
        started = time.monotonic()
        outcome: Payload | RequestError
        try:
            outcome = self._worker.render(output)
        except Exception as error:
            outcome = as_request_error(error)
        self._listener.rendered(request_id, outcome, time.monotonic() - started)
