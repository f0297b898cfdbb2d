"""Runs one step of Whisper on a batch of windows, each of which may be at another point of its decoding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.kv.layout import pages_for
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.models.whisper.alignment import alignment_scores
from omni_backend.models.whisper.decoder import WhisperDecoder
from omni_backend.models.whisper.encoder import WindowEncoder
from omni_backend.models.whisper.rules import LogitsRules
from omni_backend.models.whisper.segments import TICK
from omni_backend.models.whisper.vocabulary import ENGLISH, WhisperVocabulary
from omni_backend.models.whisper.window_state import AtStart, Sampled, WindowOutput, WindowState
from omni_backend.ops.device import Placement, download, upload
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.sampling.sampler import sample
from omni_backend.scheduler.output import ScheduledSequence


class ScheduledWindow(NamedTuple):
    state: WindowState
    seq: ScheduledSequence  # its pages, and the tokens that the step computes
    is_new: bool  # its pages do not have the encoder's keys and values yet

    @classmethod
    def of(cls, state: WindowState, block_table: bytes, is_new: bool) -> "ScheduledWindow":
        start, tokens = state.next_tokens()
        return cls(state, ScheduledSequence(0, block_table, start, tokens), is_new)


class _Choices(NamedTuple):
    """Holds what a step has sampled. The tensors may be read once the device has finished the step."""

    tokens: Tensor
    logprobs: Tensor
    # For each window that begins an attempt, by its row in `tokens`: the probability of no speech, and each language's.
    at_start: dict[int, Tensor]


class WindowDecoder:
    """Holds the encoder and the decoder, and launches their steps without waiting for the device."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        weights = open_weights(checkpoint, placement)
        self.vocabulary = WhisperVocabulary(checkpoint, config)
        self.encoder = WindowEncoder(checkpoint, config, weights, placement)
        self.model = WhisperDecoder(config, weights, placement)
        self.model.kernels.others.append(self.encoder.kernels)
        self.model_runner = ModelRunner(self.model)
        heads = checkpoint.read_json("generation_config.json").get("alignment_heads") or []
        # Some distilled checkpoints still name their teacher's heads, in layers that they do not have.
        has_all_heads = all(layer < config.decoder_layers for layer, _ in heads)
        self.alignment_heads: list[list[int]] = heads if has_all_heads else []  # each is a layer and a head
        self._device = placement.device
        self._rules = LogitsRules(self.vocabulary, placement.device)
        self._languages = list(self.vocabulary.language_tokens)
        start_tokens = [self.vocabulary.no_speech_token, *self.vocabulary.language_tokens.values()]
        self._tokens_after_start = torch.tensor(start_tokens).to(placement.device)

    def step(self, windows: Sequence[ScheduledWindow], cache: KVCache) -> Iterator[WindowOutput]:
        """Launches a step. The iterator has each window's output, and may be read once the device has finished."""
        self._encode([window for window in windows if window.is_new], cache)
        is_aligning = [window.state.is_aligning for window in windows]
        sampling = [window for window in windows if not window.state.is_aligning]
        sampled = self._read(self._decode(sampling, cache)) if sampling else iter(())
        scores = iter([self._align(window, cache) for window in windows if window.state.is_aligning])
        return (next(scores).numpy() if aligns else next(sampled) for aligns in is_aligning)

    def choose_tokens(self, logits: Tensor, states: Sequence[WindowState]) -> tuple[Tensor, Tensor]:
        """Returns each window's next token, and its log probability.

        As in openai/whisper, that probability is taken after the rules and before the temperature.
        """
        sampling = [state.sampling for state in states]
        logits = self._rules.apply(logits, [each.written for each in sampling])
        output = sample(self.model.kernels.ops.sample, logits, sampling, range(len(states)))
        assert output.tokens is not None and output.on_host is not None
        logprobs = logits.log_softmax(1).gather(1, output.tokens.clamp(min=0)[:, None])
        return output.on_host, download(logprobs)

    def _encode(self, windows: Sequence[ScheduledWindow], cache: KVCache) -> None:
        if not windows:
            return
        batch = self.encoder.encode([window.state.window.samples for window in windows])
        for window, encoded in zip(windows, batch, strict=True):
            self.model.store_encoded(encoded, cache, window.seq.pages)

    def _decode(self, windows: Sequence[ScheduledWindow], cache: KVCache) -> _Choices:
        step = self._model_input(windows, cache)
        hidden = self.model_runner.run(step)
        states = [window.state for window in windows]
        starts = {row: state.start_index for row, state in enumerate(states) if state.start_index is not None}
        if not starts:
            return _Choices(*self.choose_tokens(self.model.compute_logits(hidden), states), at_start={})
        last_tokens = step.metadata.counts.cumsum() - 1
        start_tokens = step.metadata.first_tokens[list(starts)] + list(starts.values())
        wanted = upload(np.concatenate([last_tokens, start_tokens]), self._device)
        logits, start_logits = self.model.compute_logits(hidden[wanted]).split([len(states), len(starts)])
        probabilities = download(start_logits.softmax(1)[:, self._tokens_after_start])
        return _Choices(*self.choose_tokens(logits, states), at_start=dict(zip(starts, probabilities, strict=True)))

    def _read(self, choices: _Choices) -> Iterator[Sampled]:
        for row, (token, (logprob,)) in enumerate(zip(choices.tokens.tolist(), choices.logprobs.tolist(), strict=True)):
            at_start = None
            if row in choices.at_start:
                no_speech_prob, *language_probs = choices.at_start[row].tolist()
                language = self._languages[np.argmax(language_probs)] if language_probs else ENGLISH
                at_start = AtStart(no_speech_prob, language)
            yield Sampled(token, logprob, at_start)

    def _align(self, window: ScheduledWindow, cache: KVCache) -> Tensor:
        """Computes a window's chosen tokens in one eager pass, and returns their alignment scores."""
        step = self._model_input([window], cache)
        by_layer: list[Tensor] = []
        self.model(step.hidden, self.model_runner.eager.prepare(step), by_layer)
        prefix_length = len(window.state.prefix)
        frames = self.model.encoder_tokens
        pages = upload(step.metadata.pages[: pages_for(frames, cache.layout.block_size)], self._device)
        queries = [by_layer[layer][prefix_length:, head] for layer, head in self.alignment_heads]
        paged_keys = [cache.tensor[:, layer, 0, :, head] for layer, head in self.alignment_heads]
        keys = [each[pages].flatten(0, 1)[:frames] for each in paged_keys]
        own_frames = max(len(window.state.window.samples) // TICK, 1)
        return download(alignment_scores(queries, keys, own_frames))

    def _model_input(self, windows: Sequence[ScheduledWindow], cache: KVCache) -> ModelInput:
        metadata = AttentionMetadata.causal([window.seq for window in windows])
        on_host = [token for window in windows for token in window.seq.tokens]
        tokens, positions = upload(np.array([on_host, metadata.kv_lens - 1]), self._device)
        hidden, cos_sin = self.model.step_inputs(tokens, positions)
        return ModelInput(hidden, cos_sin, metadata, cache)
