"""The base class of text-to-speech runners.

Such a stage receives text clause by clause, while the previous stage generates it. A step synthesizes one clause for
each request in the batch.
"""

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

MAX_UNREADABLE_SHARE = 0.5  # A verbatim request is refused if the voice cannot read more of its text than this.


@dataclass
class SpeechState:
    voice: Any
    clauses: deque[str]  # received, and not yet synthesized
    ended: bool  # whether the last clause has been received
    skip: int  # how many of the clauses still to come were synthesized by an earlier attempt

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
    """Synthesizes speech from text. A subclass implements `voice` and `speak`."""

    spec = RunnerSpec(saturation=1)  # A step then has one clause: the one whose audio is needed first.
    voices: Sequence[str] = ()  # the names that `list_voices` returns

    def __init__(self, config: StageConfig) -> None:
        self._config = config

    @abstractmethod
    def voice(self, params: SpeechParams) -> Any:
        """Checks a request's parameters, and returns whatever `speak` needs of them."""

    @abstractmethod
    def speak(self, voice: Any, text: str) -> AudioOutput:
        """Synthesizes one clause."""

    def unreadable(self, voice: Any, text: str) -> tuple[float, str]:
        """Returns the share of the text that the voice cannot read, and the reason."""
        return 0.0, ""

    def prepare(self, add: Add) -> tuple[RequestSpec, SpeechState]:
        assert isinstance(add.query.params, SpeechParams)
        voice = self.voice(add.query.params)
        job = RequestSpec((), step_tokens=1)
        already_spoken = len(add.spoken)
        if add.source is not None:
            return job, SpeechState(voice, clauses=deque(), ended=False, skip=already_spoken)
        text = with_times(add.query.messages[0].content)
        pieces = Clauses(self._config).push(text, last=True)
        clauses = [clause for clause in map(speakable, pieces) if clause]
        if not clauses:
            clauses = [""]  # The client gets an audio file even if there is nothing to say.
        share, cause = self.unreadable(voice, " ".join(clauses))
        if share > MAX_UNREADABLE_SHARE:
            raise invalid("text_input", cause)
        return job, SpeechState(voice, clauses=deque(clauses[already_spoken:]), ended=True, skip=0)

    def forward(self, batch: Batch[SpeechState], cache: KVCache) -> Sequence[AudioOutput | None]:
        return [self.speak(task.voice, task.clauses[0]) if task.clauses else None for _, task in batch]

    def advance(self, task: SpeechState, output: AudioOutput | None) -> Result:
        report = None
        if task.clauses:
            share, cause = self.unreadable(task.voice, task.clauses.popleft())
            if share:
                report = Report(warnings=(f"voice: {cause}",))
        return Result(done=task.ended and not task.clauses, output=output, report=report)
