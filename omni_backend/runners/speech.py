"""The base class of text-to-speech runners.

Such a stage receives text clause by clause, while the previous stage generates it. Or it gets a `verbatim` text, whole
or in segments, and splits that into clauses itself. A step synthesizes one clause for each request in the batch.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from omni_backend.text.spoken_text import speakable, with_times, without_undecided_star

MAX_UNREADABLE_SHARE = 0.5  # A verbatim request is refused if the voice cannot read more of its text than this.


class VerbatimText:
    """Turns a client's text into the clauses to speak. They do not depend on where its segments were cut."""

    def __init__(self, config: StageConfig) -> None:
        self._clauses = Clauses(config)
        self._text = ""
        self._pushed = 0  # how much of the rewritten text `_clauses` has
        self._has_spoken = False

    def push(self, segment: str, last: bool) -> list[str]:
        self._text += segment
        rewritten = with_times(self._text if last else without_undecided_star(self._text))
        pieces = self._clauses.push(rewritten[self._pushed :], last)
        self._pushed = len(rewritten)
        clauses = [clause for clause in map(speakable, pieces) if clause]
        self._has_spoken |= bool(clauses)
        if last and not self._has_spoken:
            return [""]  # The client gets an audio file even if there is nothing to say.
        return clauses


@dataclass
class SpeechState:
    voice: Any
    skip: int  # how many of the clauses still to come were synthesized by an earlier attempt
    verbatim: VerbatimText | None = None  # set if the chunks are the client's segments, and not clauses
    clauses: deque[str] = field(default_factory=deque)  # received, and not yet synthesized
    ended: bool = False  # whether the last clause has been received

    @property
    def needs_input(self) -> bool:
        return not (self.clauses or self.ended)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        if self.verbatim:
            self.add_clauses(self.verbatim.push(data.decode(), last), last)
        else:
            self.add_clauses([data.decode()] if data else [], last)
        return ()

    def add_clauses(self, clauses: list[str], last: bool) -> None:
        self.clauses += clauses[self.skip :]
        self.skip = max(self.skip - len(clauses), 0)
        self.ended = last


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
        task = SpeechState(voice, skip=len(add.spoken))
        if add.text_follows:
            task.verbatim = VerbatimText(self._config)
        elif add.source is None:
            clauses = VerbatimText(self._config).push(add.query.messages[0].content, last=True)
            share, cause = self.unreadable(voice, " ".join(clauses))
            if share > MAX_UNREADABLE_SHARE:
                raise invalid("text_input", cause)
            task.add_clauses(clauses, last=True)
        return job, task

    def forward(self, batch: Batch[SpeechState], cache: KVCache) -> Sequence[AudioOutput | None]:
        return [self.speak(task.voice, task.clauses[0]) if task.clauses else None for _, task in batch]

    def advance(self, task: SpeechState, output: AudioOutput | None) -> Result:
        report = None
        if task.clauses:
            share, cause = self.unreadable(task.voice, task.clauses.popleft())
            if share:
                report = Report(warnings=(f"voice: {cause}",))
        return Result(done=task.ended and not task.clauses, output=output, report=report)
