"""Samples a frame's codes in a way that a CUDA graph can replay.

The text sampler chooses its ops by the step's requests. Here the ops are always the same, since a request sets only its
temperature and its seed.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.metadata import Flags, Ints
from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.ops.sampling import Rules
from omni_backend.sampling.sampler import GREEDY_BELOW

SPECIAL_CODES = 1024  # The talker's vocabulary ends with this many special tokens, which are not audio.


@dataclass(frozen=True, kw_only=True)
class TalkerSampling:
    """Holds a family's sampling parameters. Those without `predictor_` in their names are for a frame's first code."""

    temperature: float
    top_k: int  # 0 keeps all codes
    top_p: float = 1.0
    repetition_penalty: float
    predictor_temperature: float
    predictor_top_k: int
    predictor_top_p: float
    min_frames: int = 0  # before the audio may end
    end_code: int

    def params_for(self, params: SpeechParams) -> tuple[TextParams, TextParams]:
        """Returns a request's parameters for the first code and for the others. Both are greedy, or neither is."""
        temperature = params.voice_temperature
        if temperature is None:
            temperature = 0.0 if params.temperature < GREEDY_BELOW else self.temperature
        predictor_temperature = 0.0 if temperature < GREEDY_BELOW else self.predictor_temperature
        first_code = TextParams(temperature=temperature, top_p=self.top_p)
        other_codes = TextParams(temperature=predictor_temperature, top_p=self.predictor_top_p)
        return first_code, other_codes

    def forbidden_codes(self, frame_indices: Ints, vocab_size: int) -> Flags:
        """Returns the codes with which each frame must not start, as [frames, vocab_size]."""
        forbidden = np.zeros((len(frame_indices), vocab_size), bool)
        forbidden[:, -SPECIAL_CODES:] = True
        forbidden[:, self.end_code] = frame_indices < self.min_frames
        return forbidden

    def penalized(self, logits: Tensor, seen: Tensor) -> Tensor:
        """Applies the repetition penalty to the logits at which `seen` is true."""
        lowered = torch.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return torch.where(seen, lowered, logits)


def top_k_rules(logits: Tensor, settings: Tensor, keys: Tensor, top_k: int) -> Rules:
    vocab_size = logits.shape[1]
    floors = logits.topk(min(top_k or vocab_size, vocab_size), sorted=False).values.amin(1)
    return Rules(settings, keys, floors)
