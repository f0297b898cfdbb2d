"""The `vocode` stage. A step decodes one chunk of codes for each request in the batch.

A chunk has the array `codes`. A request's first chunk may also have `context`: the codes of a cloned voice's recording,
which come before the request's own and are not played.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints
from omni_backend.config.params import SpeechParams
from omni_backend.config.settings import StageConfig
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.media.audio import SpeedChanger, to_pcm
from omni_backend.messages import Add, AudioOutput
from omni_backend.runners.base import Batch, Runner, RunnerSpec, most_requests
from omni_backend.runners.chunks import unpack_arrays
from omni_backend.runners.codec.decoder import Chunk, ChunkDecoder, Decoded, StreamState
from omni_backend.runners.codec.model import CodecModel
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import RequestSpec

# The most chunks in one step.
CPU_SATURATION = 4
GPU_SATURATION = 16
STATES_PER_CHUNK = 3  # in a step, beside the request's own: in the batch, between two passes, and for the next chunk
CACHED_VOICES = 32  # At the published size, a state has 2.6 MB in bfloat16.
SKIPPED_FRAMES_PER_STEP = 128  # More would hold up the other streams.


@dataclass
class CodecTask:
    played_chunks: int  # which an earlier attempt has sent to the client, and this one has yet to pass
    cache_salt: str
    speed: SpeedChanger
    skips_played: bool  # False at another speed, since the speed changer's state depends on all earlier samples
    skipped: list[Ints] = field(default_factory=list)  # played chunks, over which the next step only advances the state
    state: StreamState | None = None  # None before the first chunk
    codes: Ints | None = None  # [frames, groups], until they are decoded
    context: Ints | None = None
    ended: bool = False

    @property
    def needs_input(self) -> bool:
        if self.ended or self.codes is not None:
            return False
        if self.skipped:
            return self.played_chunks > 0 and sum(map(len, self.skipped)) < SKIPPED_FRAMES_PER_STEP
        return True

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        arrays = unpack_arrays(data)
        self.codes = arrays.get("codes")
        self.context = arrays.get("context", self.context)
        self.ended = last
        if self.codes is not None and self.played_chunks and self.skips_played:
            self.skipped.append(self.codes)
            self.played_chunks -= 1
            self.codes = None
        return ()


class CodecRunner(Runner[CodecTask]):
    def __init__(self, model: CodecModel, config: StageConfig) -> None:
        self._decoder = ChunkDecoder(model)
        self._sample_rate = model.sample_rate
        self._saturation = CPU_SATURATION if model.placement.device.type == "cpu" else GPU_SATURATION
        self._caches_voices = config.enable_prefix_caching
        self._voices: LRUCache[tuple[bytes, str], StreamState] = LRUCache(CACHED_VOICES)
        states = config.max_num_seqs + CACHED_VOICES + STATES_PER_CHUNK * self._saturation
        self.spec = RunnerSpec(
            layer_kernels=model.kernels,
            weight_bytes=weight_bytes(model),
            workspace_bytes=self._decoder.pass_bytes + states * self._decoder.first_state.values.nbytes,
            saturation=self._saturation,
        )

    def capture(self, cache: KVCache, limits: Limits) -> None:
        self._decoder.capture(min(most_requests(limits), self._saturation))

    def prepare(self, add: Add) -> tuple[RequestSpec, CodecTask]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        speed = SpeedChanger(self._sample_rate, params.speed)
        task = CodecTask(len(add.spoken), params.cache_salt, speed, skips_played=params.speed == 1)
        return RequestSpec((), step_tokens=1), task

    def forward(self, batch: Batch[CodecTask], cache: KVCache) -> Sequence[Decoded | None]:
        tasks = [task for _, task in batch]
        chunks = [Chunk(task.codes, self._state_of(task), task.ended) for task in tasks if task.codes is not None]
        decoded = iter(self._decoder.decode(chunks))
        return [self._skip(task) if task.codes is None else next(decoded) for task in tasks]

    def advance(self, task: CodecTask, output: Decoded | None) -> Result:
        codes = b"" if task.codes is None else task.codes.tobytes()
        samples = output.samples() if output and codes else np.zeros(0, np.float32)
        samples = task.speed.push(samples, last=task.ended)
        audio = None
        if task.skipped:
            task.skipped = []
        elif output and task.played_chunks:
            task.played_chunks -= 1
        elif output or len(samples):
            audio = AudioOutput(to_pcm(samples), self._sample_rate, codes)
        if output:
            task.state = output.state
        task.codes = None
        return Result(done=task.ended, output=audio)

    def _skip(self, task: CodecTask) -> Decoded | None:
        if not task.skipped:
            return None
        return Decoded([], self._decoder.state_after(np.concatenate(task.skipped), self._state_of(task)))

    def _state_of(self, task: CodecTask) -> StreamState:
        if task.state is not None:
            return task.state
        if task.context is None:
            return self._decoder.first_state
        key = hashlib.sha256(task.context.tobytes()).digest(), task.cache_salt
        state = self._voices.get(key) or self._decoder.state_after(task.context, self._decoder.first_state)
        if self._caches_voices:
            self._voices[key] = state
        return state
