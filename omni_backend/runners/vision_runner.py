"""Generates text from a chat with images or videos. A family supplies the language model and an `ImageEncoder`."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs
from PIL import Image
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode, prompt_segment
from omni_backend.config.chat import Message, Visual
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, too_long
from omni_backend.kv.sequences import Span
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights, open_weights, placed
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Placement, upload
from omni_backend.runners.autoregressive import GenerationState
from omni_backend.runners.media_encoder import advance_encoder, encoder_inputs
from omni_backend.runners.media_prompt import Media, Piece, Prompt, key_of, pieces_in, step_positions
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.runners.text_runner import TextRunner
from omni_backend.scheduler.request import RequestSpec

ENCODER_WORKSPACE_BYTES = 2 << 30  # to encode the largest image
_PLACEHOLDER_IN_TEXT = "have the model's own mark for an image or a video in their text"


class ImageEncoder(ABC):
    """Turns an image into its tokens in the prompt, and into their embeddings."""

    bidirectional = False  # whether an image's tokens attend to each other both ways
    modules: list[nn.Module]  # `load` sets them
    # An encoder that takes video sets these, and implements `preprocess_video`.
    video_token: int | None = None
    video_placeholders: tuple[str, ...] = ()  # the texts that a chat template may write for a video

    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, placement: Placement) -> None:
        """`config` is transformers' config of the whole model."""
        self._config = config
        self._placement = placement
        self.token: int = config.image_token_id  # stands in the prompt for each of an image's embeddings
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.token)  # the chat template's text for an image

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Loads `modules`, and passes their blocks to `make_resumable`. A stage that only decodes does not call it."""

    @abstractmethod
    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        """Returns the text that replaces the image's placeholder, and a `Media` for each run of image tokens in it."""

    def preprocess_video(self, number: int, file: bytes, tokens_before: int, limit: float) -> tuple[str, list[Media]]:
        """Does for a request's video what `preprocess` does for an image, and also sets each `Media`'s key.

        It refuses the video if its tokens and the `tokens_before` it are more than `limit`.
        """
        raise NotImplementedError

    def mark_videos(self, message: Message) -> Message:
        """Writes the placeholders of a message's videos into its text, if the model's chat template does not."""
        return message

    @abstractmethod
    def encode(self, media: Media) -> list[Tensor]:
        """Returns the tokens' embeddings, and then whatever is added to them after each of the first blocks."""

    @abstractmethod
    def largest(self, limit: int) -> Media:
        """Returns the largest blank input of at most `limit` tokens, for the profile run."""

    def _load_module(self, weights: Weights, build: Callable[[], nn.Module], prefix: str) -> nn.Module:
        return placed(weights.module(build, prefix), self._placement.device, self._placement.dtype)

    def _pixels(self, media: Media) -> Tensor:
        return upload(media.features, self._placement.device).to(self._placement.dtype)


@dataclass(frozen=True)
class PromptImages:
    """Holds what the steps of one request need to know of its images."""

    media: Sequence[Media]
    positions: Ints  # of the prompt's tokens, as [3, tokens]
    spans: tuple[Span, ...]  # empty unless the images are bidirectional


class VisionRunner(TextRunner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_runner: ModelRunner[CausalLM],
        role: Role,
        config: StageConfig,
        *,
        encoder_class: Callable[[Checkpoint, Any, Any, Placement], ImageEncoder],
        whole_config: Any,
    ) -> None:
        super().__init__(checkpoint, model_runner, role, config, takes_parts=True)
        placement = model_runner.placement
        self._encoder = encoder_class(checkpoint, whole_config, self.tokenizer, placement)
        if not role.consumes:
            self._encoder.load(open_weights(checkpoint, placement, accepts_quantized=True))
            all_weights = self.spec.weight_bytes + weight_bytes(*self._encoder.modules)
            self.spec = replace(self.spec, weight_bytes=all_weights, workspace_bytes=ENCODER_WORKSPACE_BYTES)

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        if _has_visuals(add.query):
            job, task = self._prepare_with_images(add)
        else:
            job, task = self._prepare_from_tokens(add)
        seq = structs.replace(job.rows[0], spans=task.family.spans)
        return replace(job, rows=(seq,)), task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        if query.images:
            raise invalid("image", "needs messages, so that the chat template can place it")
        if _has_visuals(query):
            return self._prompt_with_images(query).tokens
        return super().prompt_tokens(query)

    def advance_encoder(self, task: GenerationState, position: int, blocks_done: int) -> None:
        advance_encoder(task.family.media, position, blocks_done, self._encoder.encode)

    def profile_media(self, task: GenerationState, tokens: int, meter: MemoryMeter, room: int) -> None:
        if not self._role.consumes:
            self._encoder.encode(self._encoder.largest(self.max_model_len))

    def _prepare_with_images(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        prompt = self._prompt_with_images(add.query)
        job, task = self._job(add, (*prompt.seq, *add.delivered), prompt.tokens)
        positions = prompt.positions(np.arange(len(prompt.tokens)))
        spans: tuple[Span, ...] = ()
        if self._encoder.bidirectional:  # the spans need no digest, since their tokens are the images' keys
            spans = tuple(Span(media.start, media.end, digest=b"") for media in prompt.media)
        task.family = PromptImages(prompt.media, positions, spans)
        # A decode stage gets no images. It learns from `shift` how far they have moved the later positions.
        shift = int(positions[0, -1]) + 1 - len(prompt.tokens)
        inputs = encoder_inputs(prompt.media, self._model.model_config)
        return replace(job, facts={"shift": shift}, encoder_inputs=inputs), task

    def _prepare_from_tokens(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        """Prepares a request that has only text, or whose images a prefill stage has already put into pages."""
        seq = add.seqs[0].tokens if add.seqs else (*self.prompt_tokens(add.query), *add.delivered)
        prompt_length = len(seq) - len(add.delivered)
        prompt = [self._encoder.token if token < 0 else token for token in seq[:prompt_length]]
        job, task = self._job(add, seq, prompt)
        positions = np.tile(np.arange(prompt_length) + add.facts.get("shift", 0), (3, 1))
        task.family = PromptImages((), positions, add.seqs[0].spans if add.seqs else ())
        return job, task

    def _prompt_with_images(self, query: Query) -> Prompt:
        params = query.params
        assert isinstance(params, TextParams)
        for name in ("prompt_logprobs", "truncate_prompt_tokens"):
            if getattr(params, name) is not None:
                raise invalid(name, "cannot go with images or videos")
        if any(message.audio for message in query.messages):
            raise invalid("audio", "this pipeline has no stage that transcribes")
        if self._encoder.video_token is None and any(message.videos for message in query.messages):
            raise invalid("video", "is not supported for this model, which takes images")
        messages = self.fitting(query, lambda kept: len(self._prompt(kept, params, math.inf).tokens))
        return self._prompt(messages, params, self.max_model_len)

    def _prompt(self, messages: Sequence[Message], params: TextParams, limit: float) -> Prompt:
        """Renders and tokenizes a chat. It stops reading files as soon as they have more than `limit` tokens."""
        visuals = [visual for message in messages for visual in message.visuals()]
        text, *texts_after = self._split_at_placeholders(
            self.template.render(messages, params, self._encoder.mark_videos), visuals
        )
        all_media: list[Media] = []
        media_tokens = 0
        seen: Counter[str] = Counter()  # by kind
        for (kind, file, _), text_after in zip(visuals, texts_after, strict=True):
            if kind == "video":
                own_text, own_media = self._encoder.preprocess_video(seen[kind], file, media_tokens, limit)
            else:
                own_text, own_media = read_image(seen[kind], file, self._encoder.preprocess)
                key = key_of(file)
                own_media = [replace(media, key=key) for media in own_media]
            seen[kind] += 1
            text += own_text + text_after
            all_media += own_media
            media_tokens += sum(media.num_tokens for media in own_media)
            if media_tokens > limit:
                cause = f"takes the prompt to over {media_tokens} tokens, and max_model_len is {limit}"
                raise too_long(kind, cause, int(limit))
        tokens = self.encode(text, add_special_tokens=bool(params.add_special_tokens))
        marks = (self._encoder.token, self._encoder.video_token)
        media_indices = [index for index, token in enumerate(tokens) if token in marks]
        if len(media_indices) != media_tokens:
            raise invalid("messages", _PLACEHOLDER_IN_TEXT)
        placed_tokens = 0
        for media in all_media:
            media.start = media_indices[placed_tokens]
            placed_tokens += media.num_tokens
        return Prompt(tokens, all_media)

    def _split_at_placeholders(self, text: str, visuals: Sequence[Visual]) -> list[str]:
        """Returns the texts around the placeholders of a rendered chat, which must be those of its `visuals`."""
        kind_of = {self._encoder.placeholder: "image"} | dict.fromkeys(self._encoder.video_placeholders, "video")
        pieces = re.split(f"({'|'.join(map(re.escape, kind_of))})", text)
        found = [kind_of[placeholder] for placeholder in pieces[1::2]]
        if len(found) > len(visuals):
            raise invalid("messages", _PLACEHOLDER_IN_TEXT)
        if found != [visual.kind for visual in visuals]:
            raise invalid("messages", "have an image or a video where the model's chat template takes none")
        return pieces[::2]

    def _hidden(self, step: SamplingStep, tasks: Sequence[GenerationState], cache: KVCache, keys_only: bool) -> Tensor:
        seqs = step.seqs
        images: list[PromptImages] = [task.family for task in tasks]
        metadata = step.metadata
        positions = step_positions(seqs, metadata, [each.positions for each in images])
        tokens = step.input_tokens().clamp(min=0)  # an image's tokens are negative keys
        hidden, cos_sin = self._model.step_inputs(tokens, positions)
        pieces = list(pieces_in(seqs, [each.media for each in images], self._encoder.encode))
        for piece in pieces:
            hidden[piece.where] = piece.encoded[0]
        if pieces and self._encoder.bidirectional:
            segments = [prompt_segment(seq, each.spans) for seq, each in zip(seqs, images, strict=True)]
            metadata = AttentionMetadata.of(KVMode.STORED, segments)
        return self._run_blocks(ModelInput(hidden, cos_sin, metadata, cache, keys_only=keys_only), pieces)

    def _run_blocks(self, step: ModelInput, pieces: Sequence[Piece]) -> Tensor:
        """Runs the blocks, and adds the images' further features after each of the first ones."""
        num_layers = len(self.spec.kv_layers)
        num_features = max((len(piece.encoded) - 1 for piece in pieces), default=0)
        num_features = min(num_features, num_layers)
        hidden = step.hidden
        for first, end in pairwise(sorted({*range(num_features + 1), num_layers})):
            keys_only = step.keys_only and end == num_layers
            hidden = self._model_runner.run(replace(step, hidden=hidden, layers=range(first, end), keys_only=keys_only))
            if end <= num_features:
                for piece in pieces:
                    hidden[piece.where] += piece.encoded[end]
        return hidden


def _has_visuals(query: Query) -> bool:
    return any(message.images or message.videos for message in query.messages)
