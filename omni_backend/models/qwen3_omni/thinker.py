"""The thinker writes the answer, and sends the talker the embeddings of the user's turns and of each new token."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints, last_of
from omni_backend.config.chat import Message
from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.messages import Add
from omni_backend.models.qwen3_omni.parts import Tower, chunk_size, load_part
from omni_backend.models.qwen3_omni.prompt import Senses
from omni_backend.ops.device import MemoryMeter, Placement, download, upload
from omni_backend.runners.autoregressive import GenerationState, input_tokens
from omni_backend.runners.base import Batch, OverlappingRunner
from omni_backend.runners.chunks import Arrays
from omni_backend.runners.language_model import LanguageModel
from omni_backend.runners.media_encoder import advance_encoder, encoder_inputs, make_resumable
from omni_backend.runners.media_prompt import Media, Prompt, key_of, pieces_in
from omni_backend.sampling.sampler import Pending, SamplerOutput, latest_of, sample
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec

FIRST_TOKENS = 1  # in the first chunk
TOKENS = 8  # in each later one
PROMPT_TOKENS = 256  # in a chunk of the user's turns
READ_ALOUD = "Read this aloud, word for word: "


@dataclass
class Thought:
    prompt: Prompt
    positions: Ints
    heard: Tensor | None = None  # the hidden states of the prompt's media, until the talker has been sent them
    opened: bool = False
    calling: bool = False  # it has begun a tool call, which is not spoken
    unsent: list[int] = field(default_factory=list)
    sent: int = 0


class Thinker(LanguageModel, OverlappingRunner[GenerationState]):
    """The talker reads media from the hidden states of one layer. Those lie in the pages too, in layers after the
    model's own, so a prefix hit has them.
    """

    workspace_bytes = 2 << 30  # to encode the largest image

    def __init__(self, checkpoint: Checkpoint, placement: Placement, settings: StageConfig) -> None:
        thinker, self._config = load_part(checkpoint, "thinker", placement)
        tokenizer = load_tokenizer(checkpoint.folder)
        text = thinker.config.text_config
        super().__init__(checkpoint, settings, tokenizer, text.vocab_size, [self._config.im_end_token_id])
        self._settings = settings
        self._placement = placement
        self._model = thinker.model
        self._language = thinker.model.language_model
        self._head = thinker.lm_head
        make_resumable(self._model.visual.blocks)
        make_resumable(self._model.audio_tower.layers)
        # For the chunks. Asking the device for them would wait for the step in flight.
        table = self._language.embed_tokens.weight
        self._embeddings = table if table.is_meta else table.cpu()
        self._senses = Senses(checkpoint, tokenizer, thinker.config)
        self._tower = tower = Tower(checkpoint, "thinker", self._language, placement)
        self.weight_bytes = weight_bytes(thinker) + tower.stack.weight_bytes
        self.side_width = text.hidden_size
        self._tapped = self._config.talker_config.accept_hidden_layer
        self.heads = tower.heads
        self.head_dim = tower.head_dim
        self.max_model_len = text.max_position_embeddings
        self.stack = tower.stack
        self.layers = tuple(range(tower.depth))
        self.vocab_size = text.vocab_size

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        params = add.query.params
        messages = add.query.messages
        assert isinstance(params, SpeechParams)
        script = []
        if params.verbatim:
            words = messages[0].content
            script = self.encode(self.control_tokens.escape(words), add_special_tokens=False)
            script.append(self._config.im_end_token_id)
            params = replace(params, max_tokens=len(script), stop=(), ignore_eos=False)
            messages = (Message("user", READ_ALOUD + words),)
        if add.seqs:  # a profile run
            prompt = Prompt(list(add.seqs[0].tokens), [])
        else:
            prompt = self._checked_prompt(replace(add.query, params=params, messages=messages))
        task = self.start(add, params, prompt.tokens)
        task.family = Thought(prompt, prompt.positions(np.arange(len(prompt.tokens))))
        task.script = script
        seq = SequenceSpec((*prompt.seq, *add.delivered), salt=params.cache_salt)
        inputs = encoder_inputs(prompt.media, self._tower.stack.shape)
        return RequestSpec((seq,), max_new_tokens=task.tokens_left, encoder_inputs=inputs), task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        return self._checked_prompt(query).tokens

    def _checked_prompt(self, query: Query) -> Prompt:
        params = query.params
        assert isinstance(params, SpeechParams)
        for name in ("prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(params, name) is not None:
                raise invalid(name, "is not supported by this model")
        messages = self.fitting(query, lambda some: len(self._prompt(some, params, math.inf).tokens))
        return self._prompt(messages, params, self.max_model_len)

    def advance_encoder(self, task: GenerationState, position: int, blocks_done: int) -> None:
        advance_encoder(task.family.prompt.media, position, blocks_done, self._encode)

    def launch(self, batch: Batch[GenerationState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        scheduled_seqs = [scheduled.seqs[0] for scheduled, _ in batch]
        tasks = [task for _, task in batch]
        step = self._tower.begin(scheduled_seqs, [t.family.positions for t in tasks], cache)
        latest = latest_of(pending)
        tokens = input_tokens(scheduled_seqs, step.plan, latest, self._placement.device)
        hidden = self._language.embed_tokens(tokens.clamp(min=0))  # a medium's tokens are its keys
        spans = list(pieces_in(scheduled_seqs, [task.family.prompt.media for task in tasks], self._encode))
        for _, _, where, encoded in spans:
            hidden[where] = encoded[0]
        deep = max((len(encoded) - 1 for *_, encoded in spans), default=0)
        depth = self._tower.depth
        tapped = hidden
        bounds = sorted({*range(min(deep, depth) + 1), self._tapped if spans else 0, depth})
        for first, end in pairwise(bounds):
            hidden = self._tower.stack.run(hidden, step, range(first, end))
            if end == self._tapped and spans:
                tapped = self._language.norm(hidden) if end == depth else hidden.clone()
            for _, _, where, encoded in spans:
                if end < len(encoded):
                    hidden[where] += encoded[end]
        for scheduled_seq, places, where, _ in spans:
            self._store(cache, scheduled_seq, places, tapped[where])

        wanted = [index for index, (scheduled, _) in enumerate(batch) if scheduled.catches_up]
        logits = self._head(self._language.norm(last_of(scheduled_seqs, wanted, hidden))).float() if wanted else None
        for index in wanted:
            thought = tasks[index].family
            if tasks[index].streams and not thought.opened and not scheduled_seqs[index].pending:
                thought.heard = download(self._fetch(cache, scheduled_seqs[index], _places(thought.prompt.media)))
        return sample(self._tower.stack.kernels.ops.sample, logits, tasks, wanted, latest)

    def profile_media(self, task: GenerationState, tokens: int, meter: MemoryMeter, room: int) -> None:
        for media in self._senses.largest(self.max_model_len):
            self._encode(media)

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[Arrays]:
        thought: Thought = task.family
        chunks = [] if thought.opened else list(self._opening(thought))
        done = task.finish_reason is not None
        # The last token ends the text and is not spoken, as in transformers.
        spoken = fresh[:-1] if done else fresh
        calls = self.template.call_format(task.params)
        for token, _ in spoken:
            if calls and (task.params.tool_choice.demands or calls.is_opened_by(self.vocabulary.piece(token)[0])):
                thought.calling = True
            if not thought.calling:
                thought.unsent.append(token)
        while thought.unsent:
            size = chunk_size(self._settings, FIRST_TOKENS, TOKENS, thought.sent)
            if len(thought.unsent) < size and not done:
                break
            chunks.append({"text": _array(self._embed(thought.unsent[:size]))})
            thought.unsent = thought.unsent[size:]
            thought.sent += size
        return chunks

    def _prompt(self, messages: Sequence[Message], params: SpeechParams, limit: float) -> Prompt:
        tokens = self.chat_tokens(messages, params, mark_media=self._senses.marked)
        return self._senses.expand(tokens, messages, limit)

    def _opening(self, thought: Thought) -> Iterator[Arrays]:
        config = self._config
        prompt = thought.prompt
        tokens = np.array(prompt.tokens)
        starts = np.flatnonzero(tokens[:-1] == config.im_start_token_id)
        answers = starts[tokens[starts + 1] == config.assistant_token_id]
        if not len(answers):
            raise invalid("messages", "the model's chat template did not open the assistant's turn")
        roles = tokens[starts[np.maximum(np.searchsorted(starts, np.arange(len(tokens)), "right") - 1, 0)] + 1]
        kept = np.flatnonzero(roles == config.user_token_id)
        places = _places(prompt.media)
        embeddings = self._embed(prompt.tokens)
        assert thought.heard is not None
        embeddings[torch.from_numpy(places)] = thought.heard
        thought.heard = None
        thought.opened = True
        # A medium's hidden state depends on all before it, so each key does.
        keys = np.array(list(accumulate(prompt.seq, key_of, initial=0))[1:], np.int64)
        positions = prompt.positions(kept)
        values = _array(embeddings)
        for at in range(0, len(kept), PROMPT_TOKENS):
            part = kept[at : at + PROMPT_TOKENS]
            where = positions[:, at : at + PROMPT_TOKENS]
            yield {"prompt": values[part], "media": np.isin(part, places), "positions": where, "keys": keys[part]}
        marks = self._embed([config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id])
        yield {"marks": _array(marks), "text": values[answers[-1] :]}

    def _embed(self, tokens: Sequence[int]) -> Tensor:
        return self._embeddings[list(tokens)]

    def _encode(self, media: Media) -> list[Tensor]:
        device = self._placement.device
        features = media.features.to(device, self._placement.dtype)
        if media.grid is None:
            frames = torch.tensor([features.shape[1]], device=device)
            return [self._model.audio_tower(features, feature_lens=frames).last_hidden_state]
        seen = self._model.visual(features, grid_thw=media.grid.to(device))
        return [seen.pooler_output, *seen.deepstack_features]

    def _slots(self, cache: KVCache, scheduled_seq: ScheduledSequence, places: Ints) -> tuple[Any, ...]:
        pages, slots = np.divmod(places, cache.layout.block_size)
        pages = np.array(scheduled_seq.pages)[pages]
        device = self._placement.device
        side = slice(-cache.layout.side_layers(self.side_width), None)
        return upload(pages, device), side, slice(None), upload(slots, device)

    def _store(self, cache: KVCache, scheduled_seq: ScheduledSequence, places: Ints, hidden: Tensor) -> None:
        shape = (cache.layout.side_layers(self.side_width), 2, cache.layout.heads, self.head_dim)
        padded = F.pad(hidden, (0, int(np.prod(shape)) - self.side_width))
        cache.tensor[self._slots(cache, scheduled_seq, places)] = padded.unflatten(1, shape)

    def _fetch(self, cache: KVCache, scheduled_seq: ScheduledSequence, places: Ints) -> Tensor:
        return cache.tensor[self._slots(cache, scheduled_seq, places)].flatten(1)[:, : self.side_width]


def _places(media: Sequence[Media]) -> Ints:
    return np.array([place for each in media for place in range(each.start, each.end)], np.int64)


def _array(tensor: Tensor) -> Any:
    return tensor.float().numpy()


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Thinker:
    return Thinker(checkpoint, placement, config)
