"""Decodes the chunks of a step in as few passes of the model as their lengths allow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.metadata import Ints
from omni_backend.errors import Code, RequestError
from omni_backend.media.audio import Samples
from omni_backend.ops.device import download, upload
from omni_backend.runners.codec.graphs import LENGTHS, CodecGraphs
from omni_backend.runners.codec.model import CodecModel

# The most frames in one pass. On a CPU, the activations of more would be slow to allocate and would leave its caches.
CPU_PASS_FRAMES = 32
GPU_PASS_FRAMES = 200
# An upper bound on a pass's activations, in copies of the widest. The plain convolution makes one for each tap.
ACTIVATION_COPIES = 16


class StreamState(NamedTuple):
    """Holds what a stream's next chunk depends on. It never changes, so it can be cached, and a step repeated."""

    values: Tensor
    frames: int  # that have been decoded


class Chunk(NamedTuple):
    codes: Ints  # [frames, groups]
    state: StreamState
    is_last: bool = False


@dataclass
class Decoded:
    parts: list[Tensor]  # of the samples, on the host
    state: StreamState  # for the next chunk. After a last chunk, only its `frames` are valid.

    def samples(self) -> Samples:
        """Joins the parts. The device must have finished the step."""
        return np.concatenate([part.numpy() for part in self.parts])


class ChunkDecoder:
    """Gives the samples of one pass over a whole stream, however it is cut. It never waits for the device."""

    def __init__(self, model: CodecModel) -> None:
        self.model = model
        self._device = model.placement.device
        self._pass_frames = CPU_PASS_FRAMES if self._device.type == "cpu" else GPU_PASS_FRAMES
        self._graphs: CodecGraphs | None = None
        self.first_state = StreamState(
            torch.zeros(model.layout.size, dtype=model.placement.dtype, device=self._device), 0
        )

    @property
    def pass_bytes(self) -> int:
        """Returns an upper bound on the memory of the largest pass, without its states."""
        frame_bytes = ACTIVATION_COPIES * self.model.upsampler.widest_frame * self.model.placement.dtype.itemsize
        return self._pass_frames * frame_bytes

    @torch.inference_mode()
    def capture(self, requests: int) -> None:
        if self.model.placement.uses_graphs:
            self._graphs = CodecGraphs(self.model, requests, self._pass_frames)

    def decode(self, chunks: Sequence[Chunk]) -> list[Decoded]:
        for chunk in chunks:
            self._check(chunk.codes)
        results = [Decoded([], chunk.state) for chunk in chunks]
        while passes := self._next_passes(chunks, results):
            for length, indices in passes:
                self._run(length, [chunks[index] for index in indices], [results[index] for index in indices])
        return results

    def state_after(self, codes: Ints, state: StreamState) -> StreamState:
        """Advances a stream's state over codes whose samples are not needed."""
        self._check(codes)
        # The upsampler's state depends only on the last frames. On a GPU, its graphs are faster even for all frames.
        early = 0 if self._graphs else max(len(codes) - self.model.upsampler.reach_frames, 0)
        if early:
            states = state.values[None].clone()
            for start in range(0, early, GPU_PASS_FRAMES):
                piece = codes[None, start : min(start + GPU_PASS_FRAMES, early)]
                self.model.latents(upload(piece, self._device), states, upload([state.frames + start], self._device))
            state = StreamState(states[0], state.frames + early)
        return self.decode([Chunk(codes[early:], state)])[0].state

    def _check(self, codes: Ints) -> None:
        """An edge's processor may have changed the codes. On a GPU, one out of range would end the worker."""
        groups = self.model.config.num_quantizers
        size = self.model.config.codebook_size
        if codes.dtype != np.int64 or codes.shape[1:] != (groups,) or ((codes < 0) | (codes >= size)).any():
            raise RequestError(Code.INTERNAL, f"codes: must be int64 of shape [frames, {groups}], from 0 to {size - 1}")

    def _next_passes(self, chunks: Sequence[Chunk], results: Sequence[Decoded]) -> list[tuple[int, list[int]]]:
        """Returns the passes of the greatest length that any chunk needs next, each with its chunks' indices.

        What is left of those chunks can then share a pass with shorter ones.
        """
        by_length = defaultdict(list)
        for index, (chunk, result) in enumerate(zip(chunks, results, strict=True)):
            frames = len(_codes_left(chunk, result))
            if frames and self._graphs:  # Padding would spoil the state, which a last chunk does not need.
                by_length[self._graphs.length_for(frames, may_pad=chunk.is_last)].append(index)
            elif frames:
                by_length[min(frames, LENGTHS[-1])].append(index)
        if not by_length:
            return []
        length = max(by_length)
        indices = by_length[length]
        size = self._graphs.max_batch(length) if self._graphs else self._pass_frames // length
        return [(length, indices[first : first + size]) for first in range(0, len(indices), size)]

    def _run(self, length: int, chunks: Sequence[Chunk], results: Sequence[Decoded]) -> None:
        """Runs one pass, and adds its samples and states to the results."""
        pieces = [_codes_left(chunk, result)[:length] for chunk, result in zip(chunks, results, strict=True)]
        codes = np.stack([np.pad(piece, ((0, length - len(piece)), (0, 0))) for piece in pieces])
        starts = np.array([result.state.frames for result in results], np.int64)
        states = [result.state.values for result in results]
        if self._graphs:
            samples, next_states = self._graphs.replay(codes, states, starts)
        else:
            next_states = torch.stack(states)
            samples = self.model(upload(codes, self._device), next_states, upload(starts, self._device))
        # Each stream gets a tensor of its own, so that one which pauses does not keep the whole batch's memory.
        own_states = [torch.empty_like(state) for state in states]
        torch.split_with_sizes_copy(next_states.flatten(), [len(state) for state in states], out=own_states)
        for result, piece, own_samples, values in zip(results, pieces, download(samples), own_states, strict=True):
            first = 0 if result.state.frames else self.model.upsampler.trimmed_samples
            result.parts.append(own_samples[first : len(piece) * self.model.config.samples_per_frame])
            result.state = StreamState(values, result.state.frames + len(piece))


def _codes_left(chunk: Chunk, result: Decoded) -> Ints:
    return chunk.codes[result.state.frames - chunk.state.frames :]
