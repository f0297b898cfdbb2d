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
    played_frames: list[list[int]]  # which an earlier attempt has sent to the client
    frames: list[list[int]] = field(default_factory=list)
    sent_frames: int = 0

    @property
    def needs_input(self) -> bool:
        return not self.text.can_sample(len(self.frames))

    @property
    def spare_input(self) -> bool:
        return self.text.can_sample(len(self.frames) + 1)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        return self.text.feed(data, last)

    def input_at(self, index: int) -> TalkerInput:
        """After the prompt, each token has the frame before it, and one more token of the text."""
        prompt = self.text.prompt
        if index < len(prompt):
            return prompt[index]
        frame = index - len(prompt)
        # The codes of a frame that the step in flight is sampling are only on the device.
        codes = self.frames[frame] if frame < len(self.frames) else ()
        return TalkerInput(self.text.after_prompt(frame), codes)
