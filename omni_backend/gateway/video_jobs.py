"""Runs video jobs in turn, and keeps those that have ended until they expire.

A job is sent to Triton only when a replica is free for it, so its wait does not count towards its timeout.
"""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from omni_backend.errors import shown
from omni_backend.gateway.backend import Backend, Events, Model
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.fields import Json
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.video_files import size_and_seconds_of
from omni_backend.gateway.video_store import ID_PREFIX, Job, VideoStore, remove_abandoned_folders
from omni_client import Result

log = logging.getLogger(__name__)

T = TypeVar("T")

REFERENCE = "input_reference"
MAX_UNFINISHED = 32
MAX_UNFINISHED_SECONDS = 86_400
MAX_KEPT = 256  # jobs that have ended
MAX_KEPT_BYTES = 1 << 30
KEEP_SECONDS = 3600
VALIDATION_SECONDS = 10.0  # if the stages have not checked a job by then, it is accepted unchecked
METADATA_TIMEOUT_SECONDS = 5.0
RETRY_SECONDS = 1.0
MAX_ATTEMPTS = 3  # if Triton goes down this often during one job, the job may be the cause
STOP_SECONDS = 3.0


class VideoJobs:
    """Queues the gateway's video jobs, runs them in Triton, and stores their results."""

    def __init__(self, backend: Backend, folder: Path) -> None:
        """Resumes the jobs that an earlier gateway left in the folder. This must be called inside the event loop."""
        self._backend = backend
        self._store = VideoStore(folder)
        self._disk = ThreadPoolExecutor(1, "omni-videos")  # one thread, so that a removal cannot overtake a write
        self._jobs: dict[str, Job] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # each lasts until its job is forgotten
        self._accepting = 0  # counts the jobs that are being validated or written to disk
        self._running: set[str] = set()
        self._replicas: dict[str, int] = {}  # the number of each pipeline's denoising replicas
        self._turn_changed = asyncio.Event()
        remove_abandoned_folders()
        for job in self._store.load():
            self._track(job)

    async def start(self, model: Model, video_fields: Json, parameters: Json, input_image: bytes | None) -> Job:
        """Has the stages check the request, and queues it. The job is on disk before this returns."""
        unfinished = sum(not job.has_ended for job in self._jobs.values())
        if unfinished + self._accepting >= MAX_UNFINISHED:
            raise ApiError(429, f"{MAX_UNFINISHED} videos are unfinished, which is the limit; try again later")
        job = Job(
            video_object=_new_video_object(video_fields),
            pipeline=model.pipeline,
            adapter=model.adapter,
            parameters=parameters,
            has_input=input_image is not None,
        )
        self._accepting += 1
        try:
            await self._validate(job, input_image)
            await self._on_disk(self._store.add, job, input_image)
        except BaseException:  # this includes a cancel: a client that has left will never learn the job's id
            self._disk.submit(self._store.remove, job)
            raise
        finally:
            self._accepting -= 1
        self._track(job)
        return job

    def get(self, video_id: str) -> Job:
        if video_id not in self._jobs:
            cause = f"there is no video {shown(video_id)}; it may have expired"
            raise ApiError(404, f"video_id: {cause}", "video_id", "video_not_found")
        return self._jobs[video_id]

    def after(self, cursor: str | None, newest_first: bool) -> list[Job]:
        """Lists the jobs that follow the id `cursor` in the given order, or all jobs if there is no cursor."""
        ids = sorted(self._jobs, reverse=newest_first)
        if cursor and newest_first:
            ids = [video_id for video_id in ids if video_id < cursor]
        elif cursor:
            ids = [video_id for video_id in ids if video_id > cursor]
        return [self._jobs[video_id] for video_id in ids]

    def video_path(self, job: Job) -> Path:
        return self._store.video_path(job)

    async def delete(self, job: Job) -> None:
        """Forgets a job and removes its files, and cancels it if it runs."""
        await asyncio.shield(self._forget(job))

    async def close(self) -> None:
        """Stops the work in Triton. The jobs stay on disk for the next gateway."""
        for task in self._tasks.values():
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=STOP_SECONDS)
        self._disk.shutdown()
        self._store.close()

    def _track(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._tasks[job.id] = asyncio.create_task(self._run_and_keep(job))

    def _forget(self, job: Job) -> asyncio.Future[None]:
        """Drops a job, and returns a future for the removal of its files, which runs even if nobody awaits it."""
        del self._jobs[job.id]
        self._tasks.pop(job.id).cancel()
        self._end_turn(job)
        return asyncio.wrap_future(self._disk.submit(self._store.remove, job))

    async def _on_disk(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.wrap_future(self._disk.submit(function, *arguments))
        except OSError as error:
            log.error("the folder of video jobs cannot be used: %s", error)
            raise ApiError(507, f"the gateway cannot store this video: {error.strerror}") from None

    # Running a job, and expiring it.

    async def _run_and_keep(self, job: Job) -> None:
        if not job.has_ended:
            outcome = await self._outcome(job)
            now = int(time.time())
            video_object = job.video_object | outcome | {"completed_at": now, "expires_at": now + KEEP_SECONDS}
            # Clients see the job end only once that is on disk. If the write fails, the next gateway runs it again.
            with suppress(ApiError):
                await self._on_disk(self._store.end, replace(job, video_object=video_object))
            job.video_object = video_object
            self._end_turn(job)
            self._forget_beyond_limits(newest=job)
        await asyncio.sleep(job.video_object["expires_at"] - time.time())
        self._forget(job)

    async def _outcome(self, job: Job) -> Json:
        """Runs the job, and returns the fields that its video object gains when it has completed or failed."""
        seconds_left = job.video_object["created_at"] + MAX_UNFINISHED_SECONDS - time.time()
        try:
            async with asyncio.timeout(seconds_left):
                await self._wait_for_turn(job)
                result = await self._generate(job)
            (video,) = result.video_files
            measured = await asyncio.to_thread(size_and_seconds_of, video)
            await self._on_disk(self._store.write_video, job, video)
        except TimeoutError:
            error = ApiError(503, f"the video was not made within {MAX_UNFINISHED_SECONDS} s of its request")
        except ApiError as refusal:
            error = refusal
        except Exception:
            log.exception("%s failed", job.id)
            error = ApiError(500, "the gateway failed; its log has more")
        else:
            outputs = outputs_field(result)
            job.video_bytes = len(video)
            if outputs:  # They count towards MAX_KEPT_BYTES, since they may hold files.
                job.video_bytes += len(json.dumps(outputs))
            return measured | outputs | {"status": "completed", "progress": 100, "stats": result.stats}
        code = error.body["code"] or error.body["type"]
        return {"status": "failed", "error": error.body | {"code": code}}

    def _forget_beyond_limits(self, newest: Job) -> None:
        ended = [job for job in self._jobs.values() if job.has_ended and job is not newest]
        ended.sort(key=lambda job: job.video_object["completed_at"])
        kept_bytes = sum(job.video_bytes for job in self._jobs.values())
        while ended and (len(ended) >= MAX_KEPT or kept_bytes > MAX_KEPT_BYTES):
            oldest = ended.pop(0)
            kept_bytes -= oldest.video_bytes
            self._forget(oldest)

    # The queue.

    async def _wait_for_turn(self, job: Job) -> None:
        await self._count_replicas(job)
        while not self._is_next(job):
            await self._turn_changed.wait()
        self._running.add(job.id)
        self._wake_waiting_jobs()  # there may be a replica for the next one too

    def _is_next(self, job: Job) -> bool:
        """Tells whether a replica is free, and no job with a lower `priority`, or an older one, waits for it."""
        unfinished = [each for each in self._jobs.values() if each.pipeline == job.pipeline and not each.has_ended]
        waiting = [each for each in unfinished if each.id not in self._running]
        num_running = len(unfinished) - len(waiting)
        if num_running >= self._replicas.get(job.pipeline, 1):
            return False
        return job is min(waiting, key=lambda each: (each.parameters.get("priority", 0), each.id))

    def _end_turn(self, job: Job) -> None:
        self._running.discard(job.id)
        self._wake_waiting_jobs()

    def _wake_waiting_jobs(self) -> None:
        self._turn_changed.set()
        self._turn_changed = asyncio.Event()

    # Calls to Triton.

    async def _validate(self, job: Job, input_image: bytes | None) -> None:
        try:
            async with asyncio.timeout(VALIDATION_SECONDS):
                async for _ in self._events(job, input_image, validate_only=True):
                    pass
        except TimeoutError:
            pass
        except ApiError as error:
            if error.param != "validate_only":  # A function that makes the video cannot check a request beforehand.
                raise

    async def _generate(self, job: Job) -> Result:
        """Sends the job to Triton, and retries if Triton's queue was full or Triton went down."""
        input_image = await self._on_disk(self._store.read_input, job) if job.has_input else None
        attempts = 0
        while True:
            # During a restart, the queued jobs would otherwise fail one after another.
            while await self._ask(job, health_check=True) is None:
                await asyncio.sleep(RETRY_SECONDS)
            await self._count_replicas(job)
            try:
                return await self._attempt(job, input_image)
            except ApiError as error:
                if error.status != 429:
                    attempts += 1
                    triton_is_down = error.status == 503 and await self._ask(job, describe=True) is None
                    if not triton_is_down or attempts == MAX_ATTEMPTS:
                        raise
            job.video_object |= {"status": "queued", "progress": 0}
            await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self, job: Job, input_image: bytes | None) -> Result:
        job.video_object["status"] = "in_progress"
        async with aclosing(self._events(job, input_image)) as events:
            async for event in events:
                step = event.progress
                if step:  # 100 is kept for the end, since the video is still to be decoded after the last step
                    job.video_object["progress"] = min(100 * step.step // step.steps, 99)
        return event

    async def _events(self, job: Job, input_image: bytes | None, **more: Any) -> Events:
        model = Model(job.pipeline, "video", job.adapter)
        images = [] if input_image is None else [input_image]
        events = self._backend.events(
            model, job.video_object["prompt"], "prompt", images=images, **job.parameters, **more
        )
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
        except ApiError as error:
            if error.param in ("image", "image[0]"):
                raise error.renamed(REFERENCE) from None
            raise

    async def _count_replicas(self, job: Job) -> None:
        description = await self._ask(job, describe=True) or {}
        self._replicas[job.pipeline] = description.get("denoising_replicas") or 1
        self._wake_waiting_jobs()

    async def _ask(self, job: Job, **question: bool) -> Json | None:
        """Sends a health check or `describe` to the job's pipeline. Returns its `stats`, or None if it fails."""
        events = self._backend.events(Model(job.pipeline, "video"), "", "", **question)
        try:
            async with asyncio.timeout(METADATA_TIMEOUT_SECONDS), aclosing(events):
                answer = await anext(events)
        except (ApiError, TimeoutError):
            return None
        return answer.stats or {}


def _new_video_object(video_fields: Json) -> Json:
    return {
        "id": f"{ID_PREFIX}{time.time_ns():016x}{secrets.token_hex(16)}",  # ids sort by age, for the queue and paging
        "object": "video",
        "created_at": int(time.time()),
        **video_fields,
        "status": "queued",
        "progress": 0,
        "completed_at": None,
        "expires_at": None,
        "error": None,
        "remixed_from_video_id": None,
    }
