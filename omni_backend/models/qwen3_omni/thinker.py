"""The thinker's stage. It generates the answer, and streams the prompt's and the answer's embeddings to the talker.

In this file, media are the images, the videos and the audio clips in a prompt.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints
from omni_backend.config.chat import Message
from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.adapters import AdapterFiles, peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.loading.weights import Weights, open_weights
from omni_backend.messages import Add
from omni_backend.models.qwen3_omni.config import read_config
from omni_backend.models.qwen3_omni.model import ThinkerModel
from omni_backend.models.qwen3_omni.prompt import MediaProcessor
from omni_backend.ops.device import MemoryMeter, Placement, download, upload
from omni_backend.runners.autoregressive import GenerationState
from omni_backend.runners.base import Batch, OverlappingRunner, RunnerSpec
from omni_backend.runners.chunks import Arrays, next_chunk_size
from omni_backend.runners.language_model import LanguageModel
from omni_backend.runners.media_encoder import advance_encoder, encoder_inputs, make_resumable
from omni_backend.runners.media_prompt import Media, Piece, Prompt, key_of, pieces_in, step_positions
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.runners.vision_runner import ENCODER_WORKSPACE_BYTES
from omni_backend.sampling.sampler import Pending, SamplerOutput
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec

FIRST_CHUNK_TOKENS = 1
LARGEST_CHUNK_TOKENS = 8
PROMPT_CHUNK_TOKENS = 256  # The user's turns are sent to the talker in chunks of this many tokens.
READ_ALOUD = "Read this aloud, word for word: "


@dataclass
class ThinkerState:
    prompt: Prompt
    positions: Ints  # of the prompt's tokens, as [3, tokens]
    media_hidden: Tensor | None = None  # the hidden states of the prompt's media, until the talker has been sent them
    prompt_is_sent: bool = False
    in_tool_call: bool = False  # The tokens of a tool call are not sent to the talker.
    unsent_tokens: list[int] = field(default_factory=list)
    sent_tokens: int = 0


class Thinker(LanguageModel, OverlappingRunner[GenerationState]):
    """Generates text, and keeps one layer's hidden states of the prompt's media for the talker.

    Those hidden states are stored in the KV cache's pages, as extra layers after the model's own. So they are also
    available after a prefix cache hit.
    """

    def __init__(self, checkpoint: Checkpoint, placement: Placement, stage: StageConfig) -> None:
        self._config = read_config(checkpoint)
        self._stage = stage
        self._device = placement.device
        weights = open_weights(checkpoint, placement)
        model = ThinkerModel(self._config.thinker_config, weights, placement)
        tokenizer = load_tokenizer(checkpoint.folder)
        super().__init__(checkpoint, stage, tokenizer, model.config.vocab_size, [self._config.im_end_token_id])
        self._model = model
        self._model_runner = ModelRunner(model, _adapter_files(checkpoint, weights, model))
        self._processor = MediaProcessor(checkpoint, tokenizer, self._config.thinker_config)
        make_resumable(model.visual.blocks)
        make_resumable(model.audio_tower.layers)
        # Chunks are embedded from a copy of the table on the host. A read from the GPU would wait for the running step.
        table = model.embed_tokens.weight
        self._host_embeddings = table if table.is_meta else table.cpu()
        self.spec = RunnerSpec.paged(
            self._model_runner,
            max_model_len=model.max_model_len,
            vocab_size=model.config.vocab_size,
            side_width=model.config.hidden_size,
            workspace_bytes=ENCODER_WORKSPACE_BYTES,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        params = add.query.params
        messages = add.query.messages
        assert isinstance(params, SpeechParams)
        forced_tokens = []
        if params.verbatim:
            words = messages[0].content
            forced_tokens = self.encode(self.control_tokens.escape(words), add_special_tokens=False)
            forced_tokens.append(self._config.im_end_token_id)
            params = structs.replace(params, max_tokens=len(forced_tokens), stop=(), ignore_eos=False)
            messages = (Message("user", READ_ALOUD + words),)
        if add.seqs:  # Only the profile run's requests arrive with sequences.
            prompt = Prompt(list(add.seqs[0].tokens), [])
        else:
            prompt = self._checked_prompt(structs.replace(add.query, params=params, messages=messages))
        task = self.start(add, params, prompt.tokens)
        task.family = ThinkerState(prompt, prompt.positions(np.arange(len(prompt.tokens))))
        task.script = forced_tokens
        seq = SequenceSpec((*prompt.seq, *add.delivered), salt=params.cache_salt)
        inputs = encoder_inputs(prompt.media, self._model.model_config)
        return RequestSpec((seq,), max_new_tokens=task.tokens_left, encoder_inputs=inputs), task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        return self._checked_prompt(query).tokens

    def advance_encoder(self, task: GenerationState, position: int, blocks_done: int) -> None:
        advance_encoder(task.family.prompt.media, position, blocks_done, self._encode)

    def profile_media(self, task: GenerationState, tokens: int, meter: MemoryMeter, room: int) -> None:
        for media in self._processor.largest(self.max_model_len):
            self._encode(media)

    def launch(self, batch: Batch[GenerationState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        tasks = [task for _, task in batch]
        states: list[ThinkerState] = [task.family for task in tasks]
        step = SamplingStep(self._model, batch, tasks, pending)
        # Media tokens have negative ids. They are clamped here, and `_run_with_media` replaces their embeddings.
        hidden = self._model.embed(step.input_tokens().clamp(min=0))
        pieces = list(pieces_in(step.seqs, [state.prompt.media for state in states], self._encode))
        positions = step_positions(step.seqs, step.metadata, [state.positions for state in states])
        model_input = ModelInput(hidden, self._model.cos_sin(positions), step.metadata, cache)
        hidden = self._run_with_media(model_input, pieces, cache) if pieces else self._model_runner.run(model_input)
        for index in step.sampling_requests:
            state = states[index]
            seq = step.seqs[index]
            if tasks[index].streams and not state.prompt_is_sent and not seq.pending:
                state.media_hidden = download(self._read_hidden(cache, seq, _media_indices(state.prompt)))
        return step.sample(hidden, self._model.compute_logits)

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[Arrays]:
        state: ThinkerState = task.family
        chunks: list[Arrays] = []
        if not state.prompt_is_sent:
            chunks += self._prompt_chunks(state)
            state.prompt_is_sent = True
            state.media_hidden = None
        done = task.finish_reason is not None
        # As in transformers, the last token only ends the text, and is not sent to the talker.
        spoken = fresh[:-1] if done else fresh
        for token, _ in spoken:
            state.in_tool_call = state.in_tool_call or self._opens_tool_call(task, token)
            if not state.in_tool_call:
                state.unsent_tokens.append(token)
        while state.unsent_tokens:
            size = next_chunk_size(
                self._stage, state.sent_tokens, default_first=FIRST_CHUNK_TOKENS, default_largest=LARGEST_CHUNK_TOKENS
            )
            if len(state.unsent_tokens) < size and not done:
                break
            chunks.append({"text": self._embed(state.unsent_tokens[:size])})
            state.unsent_tokens = state.unsent_tokens[size:]
            state.sent_tokens += size
        return chunks

    def _checked_prompt(self, query: Query) -> Prompt:
        params = query.params
        assert isinstance(params, SpeechParams)
        for name in ("prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(params, name) is not None:
                raise invalid(name, "is not supported by this model")
        messages = self.fitting(query, lambda kept: len(self._prompt(kept, params, math.inf).tokens))
        return self._prompt(messages, params, self.max_model_len)

    def _prompt(self, messages: Sequence[Message], params: SpeechParams, limit: float) -> Prompt:
        tokens = self.chat_tokens(messages, params, mark_media=self._processor.with_placeholders)
        return self._processor.expand_placeholders(tokens, messages, limit)

    def _encode(self, media: Media) -> list[Tensor]:
        if media.is_video:
            features = self._processor.videos.patches(media, self._model.placement)
        else:
            features = media.features.to(self._device, self._model.placement.dtype)
        if media.grid is None:
            frames = torch.tensor([features.shape[1]], device=self._device)
            return [self._model.audio_tower(features, feature_lens=frames).last_hidden_state]
        output = self._model.visual(features, grid_thw=media.grid.to(self._device))
        return [output.pooler_output, *output.deepstack_features]

    def _run_with_media(self, step: ModelInput, pieces: Sequence[Piece], cache: KVCache) -> Tensor:
        """Runs the blocks for a step that contains media.

        The pass pauses after each of the first blocks, to add the images' DeepStack features. It also pauses after
        the block whose hidden states the talker needs, to store them.
        """
        num_layers = self._model.model_config.num_layers
        talker_layer = self._config.talker_config.accept_hidden_layer
        num_features = min(max(len(piece.encoded) - 1 for piece in pieces), num_layers)
        hidden = step.hidden
        for piece in pieces:
            hidden[piece.where] = piece.encoded[0]
        if talker_layer == 0:
            self._store_hidden(cache, pieces, hidden)
        for first, end in pairwise(sorted({*range(num_features + 1), talker_layer, num_layers})):
            hidden = self._model_runner.run(replace(step, hidden=hidden, layers=range(first, end)))
            if end == talker_layer:
                # transformers applies the final norm to the last layer's hidden states, and to no others.
                self._store_hidden(cache, pieces, self._model.final_norm(hidden) if end == num_layers else hidden)
            for piece in pieces:
                if end < len(piece.encoded):
                    hidden[piece.where] += piece.encoded[end]
        return hidden

    def _store_hidden(self, cache: KVCache, pieces: Sequence[Piece], hidden: Tensor) -> None:
        layout = cache.layout
        shape = (layout.side_layers(self.spec.side_width), 2, layout.heads, layout.head_dim)
        for piece in pieces:
            padded = F.pad(hidden[piece.where], (0, math.prod(shape) - self.spec.side_width))
            cache.tensor[self._hidden_slots(cache, piece.seq, piece.indices)] = padded.unflatten(1, shape)

    def _read_hidden(self, cache: KVCache, seq: ScheduledSequence, indices: Ints) -> Tensor:
        padded = cache.tensor[self._hidden_slots(cache, seq, indices)].flatten(1)
        return padded[:, : self.spec.side_width]

    def _hidden_slots(self, cache: KVCache, seq: ScheduledSequence, indices: Ints) -> tuple[Any, ...]:
        """Returns the index into `cache.tensor` that selects these tokens' stored hidden states."""
        page_indices, slots = np.divmod(indices, cache.layout.block_size)
        pages = np.array(seq.pages)[page_indices]
        side_layers = slice(-cache.layout.side_layers(self.spec.side_width), None)
        return upload(pages, self._device), side_layers, slice(None), upload(slots, self._device)

    def _opens_tool_call(self, task: GenerationState, token: int) -> bool:
        call_format = self.template.call_format(task.params)
        if not call_format:
            return False
        return task.params.tool_choice.demands or call_format.is_opened_by(self.vocabulary.piece(token)[0])

    def _prompt_chunks(self, state: ThinkerState) -> Iterator[Arrays]:
        """Yields the talker's chunks for the prompt: the user's turns, and then the opening of the assistant's turn."""
        config = self._config
        prompt = state.prompt
        tokens = np.array(prompt.tokens)
        turn_starts = np.flatnonzero(tokens[:-1] == config.im_start_token_id)
        turn_roles = tokens[turn_starts + 1]
        assistant_starts = turn_starts[turn_roles == config.assistant_token_id]
        if not len(assistant_starts):
            raise invalid("messages", "the model's chat template did not open the assistant's turn")
        turn_of_token = np.searchsorted(turn_starts, np.arange(len(tokens)), "right") - 1
        in_user_turns = np.flatnonzero(turn_roles[turn_of_token.clip(min=0)] == config.user_token_id)

        assert state.media_hidden is not None
        in_media = _media_indices(prompt)
        embeddings = self._embed(prompt.tokens)
        embeddings[in_media] = state.media_hidden.float().numpy()
        # The keys stand for these tokens in the talker's prefix cache.
        # A media token's hidden state depends on all tokens before it, so each key hashes the whole prefix.
        keys = np.array(list(accumulate(prompt.seq, key_of, initial=0))[1:], np.int64)
        positions = prompt.positions(in_user_turns)
        for start in range(0, len(in_user_turns), PROMPT_CHUNK_TOKENS):
            part = slice(start, start + PROMPT_CHUNK_TOKENS)
            indices = in_user_turns[part]
            yield {
                "prompt": embeddings[indices],
                "media": np.isin(indices, in_media),
                "positions": positions[:, part],
                "keys": keys[indices],
            }
        marks = self._embed([config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id])
        yield {"marks": marks, "text": embeddings[assistant_starts[-1] :]}

    def _embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._host_embeddings[list(tokens)].float().numpy()


def _media_indices(prompt: Prompt) -> Ints:
    return np.array([index for media in prompt.media for index in range(media.start, media.end)], np.int64)


def _adapter_files(checkpoint: Checkpoint, weights: Weights, model: ThinkerModel) -> AdapterFiles:
    """Accepts LoRA adapters that were trained on the whole Qwen3-Omni model, or on the thinker alone."""

    def rename(layer: str) -> str:
        return re.sub(r"^(thinker\.)?model\.(language_model\.)?", f"{model.prefix}.", layer)

    return peft_adapters(checkpoint, weights, rf"{re.escape(model.prefix)}\.{model.adaptable}", rename)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Thinker:
    return Thinker(checkpoint, placement, config)
