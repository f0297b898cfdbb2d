"""Stores, lists and deletes a pipeline's voices, and adds a stored voice's recording to each request that names it.

The recording travels with the request, so a stage needs no access to the folder. Only the stage knows its built-in
voices, and whether it can clone, so `worker/voices.py` decides what becomes of the recording.
"""

import json
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from omni_backend.config.params import SpeechParams, StoredVoice
from omni_backend.config.query import ListVoices, Query
from omni_backend.config.roles import TEXT_TO_SPEECH_ROLES
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.voice_admin import CANNOT_CLONE, StoreVoice
from omni_backend.errors import Code, ErrorDetails, Reason, RequestError, cancelled, invalid, shown, unavailable
from omni_backend.pipeline.disk_queue import DiskQueue
from omni_backend.pipeline.request_handler import Client, Trace
from omni_backend.pipeline.responses import Tensors, strings
from omni_backend.pipeline.voice_store import UnreadableVoice, VoiceStore, default_folder

log = logging.getLogger(__name__)

MAX_WAITING_READS = 8192  # A client may send all the segments of a text at once.
MAX_WAITING_CHANGES = 64
_DISK = "the folder of stored voices"

Stats = dict[str, Any]
Admit = Callable[[Query, Client, Trace | None], None]  # gives a query to the router, or raises RequestError
Refuse = Callable[[Client, str, RequestError], None]  # fails the request with this id, and counts it


class Voices:
    def __init__(self, pipeline: PipelineConfig, admit: Admit, refuse: Refuse) -> None:
        folder = Path(pipeline.voice_folder) if pipeline.voice_folder else default_folder()
        self._store = VoiceStore(folder, pipeline.max_voices)
        self._may_clone = any(pipeline.role(stage) in TEXT_TO_SPEECH_ROLES for stage in pipeline.stages)
        self._admit = admit
        self._refuse = refuse
        # A write waits for the disk, so speech requests do not share its queue.
        self._reads = DiskQueue(_DISK, MAX_WAITING_READS)
        self._changes = DiskQueue(_DISK, MAX_WAITING_CHANGES)
        self._waiting_segments: Counter[str] = Counter()  # by session id
        self._lock = threading.Lock()

    def submit(self, query: Query, client: Client, trace: Trace | None) -> None:
        """Admits a query: at once if it needs nothing from the disk, and else later. Raises RequestError."""
        if isinstance(query.admin, StoreVoice):
            self._admit(query, _AfterStage(client, self._changes, partial(self._put, query, client)), trace)
        elif isinstance(query.admin, ListVoices):
            self._admit(query, _AfterStage(client, self._changes, self._list), trace)
        elif self._needs_disk(query):
            self._admit_later(query, client, trace)
        else:
            self._admit(query, client, trace)

    def delete(self, name: str, client: Client, request_id: str) -> None:
        """Deletes a voice if the pipeline can clone. Any other shares the default folder, and must leave it alone."""

        def delete(stats: Stats) -> Stats:
            if not stats["clones_voices"]:
                raise invalid("delete_voice", CANNOT_CLONE)
            with self._reporting_disk_errors():
                if not self._store.delete(name):
                    details = ErrorDetails(field="delete_voice", reason=Reason.VOICE_NOT_FOUND)
                    raise RequestError(Code.INVALID_ARG, f"delete_voice: no voice {shown(name)} is stored", details)
            log.info("request %s has deleted a stored voice", request_id)
            return {}

        if not self._may_clone:
            raise invalid("delete_voice", CANNOT_CLONE)
        question = Query(SpeechParams(), seed=0, id=request_id, admin=ListVoices())
        self._admit(question, _AfterStage(client, self._changes, delete), None)

    def close(self) -> None:
        self._reads.close()
        self._changes.close()

    # Speaking with a stored voice.

    def _needs_disk(self, query: Query) -> bool:
        if query.admin or not self._may_clone:
            return False
        with self._lock:
            follows_a_waiting_segment = query.session in self._waiting_segments  # It must not overtake that one.
        return follows_a_waiting_segment or any(map(_names_a_voice, query.speech_params))

    def _admit_later(self, query: Query, client: Client, trace: Trace | None) -> None:
        def admit(with_voices: Query) -> None:
            self._admit(with_voices, client, trace)
            self._count_waiting(query.session, -1)

        def refuse(error: RequestError) -> None:
            self._count_waiting(query.session, -1)
            self._refuse(client, query.id, error)

        self._count_waiting(query.session, 1)
        try:
            self._reads.submit(partial(query.with_speech_params, self._with_stored_voice), admit, refuse)
        except RequestError as error:
            refuse(error)

    def _count_waiting(self, session: str, change: int) -> None:
        if session:
            with self._lock:
                self._waiting_segments[session] += change
                if not self._waiting_segments[session]:
                    del self._waiting_segments[session]

    def _with_stored_voice(self, params: SpeechParams) -> SpeechParams:
        if not _names_a_voice(params):
            return params
        try:
            stored = self._store.find(params.voice or "")
        except UnreadableVoice as error:
            stored = StoredVoice(problem=str(error))
        except OSError as error:
            stored = StoredVoice(problem=f"cannot be read: {error.strerror}")
        return replace(params, stored_voice=stored)

    # Administration. Each of these runs once the stage has answered, and gets that answer.

    def _put(self, query: Query, client: Client, stats: Stats) -> Stats:
        assert isinstance(query.admin, StoreVoice) and isinstance(query.params, SpeechParams)
        if client.cancelled():
            raise cancelled()
        with self._reporting_disk_errors():
            header = self._store.put(query.admin, query.params.ref_audio, query.params.ref_text)
        log.info("request %s has stored a voice in %s", query.id, self._store.folder)
        return stats | {"voice": header.for_client()}

    def _list(self, stats: Stats) -> Stats:
        if not stats["clones_voices"]:
            return stats | {"uploaded_voices": []}
        with self._reporting_disk_errors():
            headers, problems = self._store.headers()
        built_in = {name.lower() for name in stats["voices"]}
        for header in headers:
            if header.name.lower() in built_in:
                problems[header.name] = "is hidden by the built-in voice of that name"
        usable = [header for header in headers if header.name not in problems]
        listed = {
            "voices": stats["voices"] + [header.name for header in usable],
            "uploaded_voices": [header.for_client() for header in usable],
        }
        if problems:
            listed["warnings"] = [f"voice: the stored voice {shown(name)} {why}" for name, why in problems.items()]
        return stats | listed

    @contextmanager
    def _reporting_disk_errors(self) -> Iterator[None]:
        """Turns an OSError into one for the client. Only the log gets the folder's path."""
        try:
            yield
        except OSError as error:
            log.error("cannot use voice_folder %s: %s", self._store.folder, error.strerror)
            raise unavailable(f"the server cannot use its voice_folder: {error.strerror}") from None


class _AfterStage:
    """Stands in for a client, and completes the stage's answer with a disk operation before the client gets it."""

    def __init__(self, client: Client, queue: DiskQueue, complete: Callable[[Stats], Stats]) -> None:
        self._client = client
        self._queue = queue
        self._complete = complete

    def cancelled(self) -> bool:
        return self._client.cancelled()

    def send(self, tensors: Tensors, last: bool) -> None:
        if last:
            stats = json.loads(tensors["stats"][0])
            self._queue.submit(partial(self._complete, stats), partial(_answer, self._client), self.fail)

    def fail(self, error: RequestError) -> None:
        self._client.fail(cancelled() if self._client.cancelled() else error)


def _names_a_voice(params: SpeechParams) -> bool:
    return bool(params.voice) and not params.ref_audio


def _answer(client: Client, stats: Stats) -> None:
    if client.cancelled():
        raise cancelled()
    client.send({"stats": strings(json.dumps(stats))}, last=True)
