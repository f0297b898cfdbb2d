"""The videos that are being made, and those that wait in memory to be fetched."""

import asyncio
import logging
import secrets
import time
from contextlib import aclosing
from dataclasses import dataclass, field

from omni_backend.errors import shown
from omni_backend.gateway.backend import Events
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.fields import Json
from omni_backend.gateway.video_files import facts_of

log = logging.getLogger(__name__)

MAX_RUNNING = 32
MAX_KEPT = 256  # of those that have ended
MAX_KEPT_BYTES = 1 << 30
KEEP_SECONDS = 3600.0
REFUSAL_SECONDS = 2.0  # for which a new job is watched, so that a refusal gets its status
STOP_SECONDS = 3.0


@dataclass
class Job:
    id: str
    facts: Json  # OpenAI's video object
    file: bytes = b""
    error: ApiError | None = None
    heard: asyncio.Event = field(default_factory=asyncio.Event)  # it has made a step, or ended


class VideoJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}  # in the order in which their jobs ended

    async def start(self, events: Events, facts: Json) -> Job:
        if len(self._running) >= MAX_RUNNING:
            raise ApiError(429, f"{MAX_RUNNING} videos are being made, which is the limit; try again later")
        name = f"video_{time.time_ns():016x}{secrets.token_hex(16)}"  # so that a deleted one can still mark a page
        facts = {"id": name, "object": "video", "created_at": int(time.time()), **facts}
        facts |= dict.fromkeys(("completed_at", "expires_at", "error", "remixed_from_video_id"))
        self._jobs[name] = job = Job(name, facts | {"status": "queued", "progress": 0})
        self._running[name] = task = asyncio.create_task(self._run(job, events))
        task.add_done_callback(lambda _: self._running.pop(name))
        try:
            await asyncio.wait_for(job.heard.wait(), REFUSAL_SECONDS)
        except TimeoutError:
            return job
        except asyncio.CancelledError:  # its client has left, and does not know the id
            self.drop(name)
            raise
        if job.error:
            self.drop(name)
            raise job.error
        return job

    def get(self, name: str) -> Job:
        if name not in self._jobs:
            cause = f"there is no video {shown(name)}; it may have expired"
            raise ApiError(404, f"video_id: {cause}", "video_id", "video_not_found")
        return self._jobs[name]

    def after(self, name: str | None, newest_first: bool) -> list[Job]:
        names = sorted(self._jobs, reverse=newest_first)
        return [self._jobs[each] for each in names if not name or (each < name if newest_first else each > name)]

    def drop(self, name: str) -> None:
        """Cancels it, if it runs."""
        if job := self._jobs.pop(name, None):
            job.heard.set()
        if work := self._expiries.pop(name, None) or self._running.get(name):
            work.cancel()

    async def close(self) -> None:
        for name in list(self._jobs):
            self.drop(name)
        if self._running:
            await asyncio.wait(self._running.values(), timeout=STOP_SECONDS)

    async def _run(self, job: Job, events: Events) -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    if step := event.progress:  # after the last step, it is still to be decoded
                        job.facts |= {"status": "in_progress", "progress": min(100 * step.step // step.steps, 99)}
                        job.heard.set()
            (file,) = event.video_files
            job.facts |= await asyncio.to_thread(facts_of, file)
            job.facts |= {"status": "completed", "progress": 100, "stats": event.stats}
            job.file = file
        except ApiError as error:
            job.error = ApiError(error.status, str(error), error.body["param"], error.body["code"])  # with no frames
        except Exception:
            log.exception("%s failed", job.id)
            job.error = ApiError(500, "the gateway failed; its log has more")
        self._keep(job)

    def _keep(self, job: Job) -> None:
        job.heard.set()
        if job.id not in self._jobs:
            return
        if job.error:
            body = job.error.body
            job.facts |= {"status": "failed", "error": body | {"code": body["code"] or body["type"]}}
        job.facts |= {"completed_at": int(time.time()), "expires_at": int(time.time() + KEEP_SECONDS)}
        self._expiries[job.id] = asyncio.get_running_loop().call_later(KEEP_SECONDS, self.drop, job.id)
        while len(self._expiries) > MAX_KEPT or sum(len(each.file) for each in self._jobs.values()) > MAX_KEPT_BYTES:
            self.drop(next(iter(self._expiries)))
