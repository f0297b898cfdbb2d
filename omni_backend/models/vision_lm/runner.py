"""Text generation from a chat with images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from torch import Tensor
from transformers import AutoConfig

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.config.chat import Message
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError, invalid, shown, too_long
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_text_config
from omni_backend.loading.weights import open_weights
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.models.causal_lm.qwen import Qwen3VLText
from omni_backend.models.causal_lm.runner import MODELS
from omni_backend.models.vision_lm.encoders import ENCODERS
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.autoregressive import GenerationState, input_tokens
from omni_backend.runners.media_encoder import advance_encoder, encoder_inputs
from omni_backend.runners.media_prompt import Media, Prompt, key_of, pieces_in, step_positions
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.text_runner import TextRunner, load_causal_lm
from omni_backend.sampling.sampler import Latest
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec

ENCODER_WORKSPACE_BYTES = 2 << 30  # to encode the largest image
TEXT_MODELS = MODELS | {"qwen3_vl_text": Qwen3VLText}


@dataclass(frozen=True)
class Seen:
    media: Sequence[Media]
    positions: Ints  # of the prompt


class VisionRunner(TextRunner):
    def __init__(self, checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> None:
        whole = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        encoder_class = ENCODERS[whole.model_type]
        text = read_text_config(checkpoint, whole)
        if text.model_type not in TEXT_MODELS:
            raise StartError(f"model: cannot serve a vision model whose language model is {shown(text.model_type)}")
        model_runner = load_causal_lm(
            TEXT_MODELS[text.model_type], checkpoint, placement, text, encoder_class.tower, has_head=not role.produces
        )
        super().__init__(checkpoint, model_runner, role, config, takes_parts=True)
        self._encoder = encoder_class(checkpoint, whole, self.tokenizer, placement)
        if not role.consumes:
            self._encoder.load(open_weights(checkpoint, placement, fp8=True))
            all_weights = self.spec.weight_bytes + weight_bytes(*self._encoder.modules)
            self.spec = replace(self.spec, weight_bytes=all_weights, workspace_bytes=ENCODER_WORKSPACE_BYTES)

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        query = add.query
        if not any(message.images for message in query.messages):
            seq = add.seqs[0].tokens if add.seqs else (*self.prompt_tokens(query), *add.delivered)
            tokens = [self._encoder.token if token < 0 else token for token in seq[: len(seq) - len(add.delivered)]]
            job, task = self._job(add, seq, tokens)
            task.family = Seen((), np.tile(np.arange(len(tokens)) + add.facts.get("shift", 0), (3, 1)))
            return job, task
        prompt = self._prompt_with_images(query)
        job, task = self._job(add, (*prompt.seq, *add.delivered), prompt.tokens)
        task.family = seen = Seen(prompt.media, prompt.positions(np.arange(len(prompt.tokens))))
        shift = int(seen.positions[0, -1]) + 1 - len(prompt.tokens)
        inputs = encoder_inputs(prompt.media, self._model.model_config)
        return replace(job, facts={"shift": shift}, encoder_inputs=inputs), task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        if query.images:
            raise invalid("image", "needs messages, so that the chat template can place it")
        if any(message.images for message in query.messages):
            return self._prompt_with_images(query).tokens
        return super().prompt_tokens(query)

    def advance_encoder(self, task: GenerationState, position: int, blocks_done: int) -> None:
        advance_encoder(task.family.media, position, blocks_done, self._encoder.encode)

    def profile_media(self, task: GenerationState, tokens: int, meter: MemoryMeter, room: int) -> None:
        if not self._role.consumes:
            self._encoder.encode(self._encoder.largest(self.max_model_len))

    def _prompt_with_images(self, query: Query) -> Prompt:
        params = query.params
        assert isinstance(params, TextParams)
        for name in ("prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(params, name) is not None:
                raise invalid(name, "cannot go with images")
        if any(message.audio for message in query.messages):
            raise invalid("audio", "this pipeline has no stage that transcribes")
        messages = self.fitting(query, lambda some: len(self._prompt(some, params, math.inf).tokens))
        return self._prompt(messages, params, self.max_model_len)

    def _prompt(self, messages: Sequence[Message], params: TextParams, limit: float) -> Prompt:
        files = [file for each in messages for file in each.images]
        encoder = self._encoder
        media = []
        size = 0
        text, *after = self.template.render(messages, params).split(encoder.mark)
        if len(after) > len(files):
            raise invalid("messages", "have the model's own mark for an image in their text")
        if len(after) < len(files):
            raise invalid("messages", "have an image where the model's chat template takes none")
        for number, (file, following) in enumerate(zip(files, after, strict=True)):
            marks, own = read_image(number, file, encoder.look)
            text = text + marks + following
            key = key_of(file)
            media += [replace(each, key=key) for each in own]
            if (size := size + sum(each.offsets.shape[1] for each in own)) > limit:
                cause = f"takes the prompt to over {size} tokens, and max_model_len is {limit}"
                raise too_long("image", cause, int(limit))
        tokens = self.encode(text, add_special_tokens=bool(params.add_special_tokens))
        end = 0
        for each in media:
            each.start = tokens.index(encoder.token, end)
            end = each.end
        return Prompt(tokens, media)

    def _hidden(
        self,
        seqs: Sequence[ScheduledSequence],
        tasks: Sequence[GenerationState],
        cache: KVCache,
        latest: Latest | None,
        keys_only: bool,
    ) -> Tensor:
        decoder = self._model
        plan = AttentionMetadata.causal(seqs)
        depth = len(self.spec.kv_layers)
        cos_sin = decoder.cos_sin(step_positions(seqs, plan, [task.family.positions for task in tasks]))
        hidden = decoder.embed(
            input_tokens(seqs, plan, latest, decoder.placement.device).clamp(min=0)
        )  # an image's are keys
        pieces = list(pieces_in(seqs, [task.family.media for task in tasks], self._encoder.encode))
        for piece in pieces:
            hidden[piece.where] = piece.encoded[0]
        # Qwen3-VL adds more of the image after each of its first blocks.
        deep = min(max((len(piece.encoded) - 1 for piece in pieces), default=0), depth)
        for first, end in pairwise(sorted({*range(deep + 1), depth})):
            step = ModelInput(hidden, cos_sin, plan, cache, range(first, end), keys_only and end == depth)
            hidden = self._model_runner.run(step)
            if end <= deep:
                for piece in pieces:
                    hidden[piece.where] += piece.encoded[end]
        return hidden


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> VisionRunner:
    return VisionRunner(checkpoint, role, placement, config)
