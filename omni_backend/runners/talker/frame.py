"""Holds the device's work before and after the talker's blocks. A CUDA graph can capture all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_backend.runners.talker.inputs import NO_CODE, NO_ROW, FrameInputs, TokenInputs
from omni_backend.runners.talker.model import TalkerModel
from omni_backend.runners.talker.predictor import CodePredictor
from omni_backend.runners.talker.sampling import TalkerSampling, top_k_rules

FIRST_ROW = NO_ROW + 1  # the row of a step's first frame in the table of the latest frames


class FrameSampler:
    """Embeds a step's tokens, and samples frames from the blocks' output.

    It keeps the latest step's frames on the device, where the next step reads them before the host has seen them.
    """

    def __init__(self, model: TalkerModel, predictor: CodePredictor, sampling: TalkerSampling) -> None:
        self.model = model
        self.predictor = predictor
        self.groups = 1 + predictor.model.num_groups
        self._sampling = sampling

    def allocate(self, max_frames: int) -> None:
        device = self.model.placement.device
        self.predictor.allocate(max_frames)
        self._latest_frames = torch.full((FIRST_ROW + max_frames, self.groups), NO_CODE, device=device)
        self._all_codes = torch.arange(self.model.config.vocab_size, device=device)

    def embed(self, tokens: TokenInputs, text: Sequence[Tensor]) -> Tensor:
        # In one of the two, each token has NO_CODE, which is below every code.
        codes = tokens.codes.maximum(self._latest_frames.index_select(0, tokens.pending_rows))
        in_range = codes.clamp(min=0)
        first = self.model.embed(in_range[:, :1])
        others = self.predictor.model.embed_all_groups(in_range[:, 1:])
        is_absent = codes[..., None] == NO_CODE
        of_codes = torch.cat([first, others], dim=1).masked_fill_(is_absent, 0).sum(1)
        added = tokens.added.index_select(0, tokens.added_rows).to(of_codes.dtype)
        return of_codes + added + self.model.embed_text(*text)

    def sample(self, last_hidden: Tensor, frames: FrameInputs) -> Tensor:
        """Returns the frames as [frames, groups]. The next call overwrites them."""
        normed = self.model.final_norm(last_hidden)
        first_codes = self._sample_first_codes(self.model.first_code_logits(normed), frames)
        prompts = torch.stack([normed, self.model.embed(first_codes.clamp(min=0))], dim=1)
        other_codes = self.predictor.predict(prompts, frames.other_settings, frames.other_keys)
        sampled = torch.cat([first_codes[:, None], other_codes], dim=1)
        # After a restart, the last frame that the client has received replaces the sampled one.
        chosen = torch.where(frames.played == NO_CODE, sampled, frames.played)
        return self._latest_frames[FIRST_ROW : FIRST_ROW + len(chosen)].copy_(chosen)

    def _sample_first_codes(self, logits: Tensor, frames: FrameInputs) -> Tensor:
        pending_codes = self._latest_frames.index_select(0, frames.pending_rows)[:, :1]
        seen = frames.seen_codes | (self._all_codes == pending_codes)
        logits = self._sampling.penalized(logits, seen).masked_fill_(frames.forbidden_codes, -torch.inf)
        rules = top_k_rules(logits, frames.first_settings, frames.first_keys, self._sampling.top_k)
        return self.model.kernels.ops.sample(logits, rules)
