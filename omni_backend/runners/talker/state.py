"""Defines what the talker knows of one request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from omni_backend.attention.metadata import Flags
from omni_backend.runners.talker.text import TalkerInput, TalkerText
from omni_backend.sampling.sampler import SamplingState


@dataclass(kw_only=True)
class TalkerState:
    text: TalkerText
    first_code: SamplingState
    other_codes: SamplingState
    seen_codes: Flags  # for each code of the first group: whether a frame has had it
    max_frames: int
    frames: list[list[int]] = field(default_factory=list)
    sent_frames: int = 0
    last_played: list[int] | None = None  # after a restart, it stands in for the next sampled frame
    awaits_prefill: bool = False  # the played frames are not in the scheduler's sequence yet

    def resume_after(self, played: list[list[int]]) -> None:
        """Takes the frames that an earlier attempt has sent to the client, to compute them along with the prompt.

        The last one is that step's result, so the request then goes on or ends just as the earlier attempt did.
        """
        *self.frames, self.last_played = played
        self.seen_codes[[frame[0] for frame in self.frames]] = True
        self.awaits_prefill = True

    def take_played_keys(self) -> list[int]:
        """Returns the played frames' keys for the prefix cache, once, as soon as the text beside them has arrived."""
        if not self.awaits_prefill or self.needs_input:
            return []
        self.awaits_prefill = False
        start = len(self.text.prompt)
        return self.text.keys_after_prompt(map(self.input_at, range(start, start + len(self.frames))))

    @property
    def needs_input(self) -> bool:
        return not self.text.can_sample(len(self.frames))

    @property
    def spare_input(self) -> bool:
        return self.text.can_sample(len(self.frames) + 1)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        return [*self.text.feed(data, last), *self.take_played_keys()]

    def input_at(self, index: int) -> TalkerInput:
        """After the prompt, each token has the frame before it, and one more token of the text."""
        prompt = self.text.prompt
        if index < len(prompt):
            return prompt[index]
        frame = index - len(prompt)
        # The codes of a frame that the step in flight is sampling are only on the device.
        codes = self.frames[frame] if frame < len(self.frames) else ()
        return TalkerInput(self.text.after_prompt(frame), codes)
