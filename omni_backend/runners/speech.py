"""What stages that speak share: they take text in clauses as it is written, and a step speaks one clause of each."""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import SpeechParams
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.executor.result import Result
from omni_backend.messages import Add, AudioOutput, Report
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.scheduler.request import RequestSpec
from omni_backend.text.clauses import Clauses
from omni_backend.text.spoken_text import speakable, with_times


@dataclass
class SpeechState:
    voice: Any
    clauses: deque[str]
    ended: bool
    skip: int  # clauses that an earlier attempt has spoken

    @property
    def needs_input(self) -> bool:
        return not (self.clauses or self.ended)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        if data and self.skip:
            self.skip -= 1
        elif data:
            self.clauses.append(data.decode())
        self.ended = last
        return ()


class SpeechRunner(Runner[SpeechState]):
    spec = RunnerSpec(saturation=1)  # so a step is one clause: the one that is needed first
    voices: Sequence[str] = ()  # their names

    def __init__(self, config: StageConfig) -> None:
        self._config = config

    @abstractmethod
    def voice(self, params: SpeechParams) -> Any:
        """Checks a request, and gives whatever `speak` needs of it."""

    @abstractmethod
    def speak(self, voice: Any, text: str) -> AudioOutput: ...

    def unreadable(self, voice: Any, text: str) -> tuple[float, str]:
        """The share of the text that the voice cannot read, and why."""
        return 0.0, ""

    def prepare(self, add: Add) -> tuple[RequestSpec, SpeechState]:
        assert isinstance(add.query.params, SpeechParams)
        voice = self.voice(add.query.params)
        if add.source is not None:
            return RequestSpec((), step_tokens=1), SpeechState(voice, deque(), False, len(add.spoken))
        pieces = Clauses(self._config).push(with_times(add.query.messages[0].content), last=True)
        clauses = list(filter(None, map(speakable, pieces))) or [""]  # the client gets a file even if it is empty
        share, cause = self.unreadable(voice, " ".join(clauses))
        if share > 0.5:
            raise invalid("text_input", cause)
        return RequestSpec((), step_tokens=1), SpeechState(voice, deque(clauses[len(add.spoken) :]), True, 0)

    def forward(self, batch: Batch[SpeechState], cache: KVCache) -> Sequence[AudioOutput | None]:
        return [self.speak(task.voice, task.clauses[0]) if task.clauses else None for _, task in batch]

    def advance(self, task: SpeechState, output: AudioOutput | None) -> Result:
        share, cause = self.unreadable(task.voice, task.clauses.popleft()) if task.clauses else (0, "")
        report = Report((f"voice: {cause}",)) if share else None
        return Result(done=task.ended and not task.clauses, output=output, report=report)
