"""Turns a Cosmos3 request into sequences, as diffusers' pipeline does."""

import math
from typing import Any, NamedTuple

from omni_backend.config.params import ImageParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.errors import StartError, invalid, warn
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.media.video import frame_count
from omni_backend.runners.diffusion import LatentSpec, honour_only
from omni_backend.text.control_tokens import ControlTokens

HEIGHT = 720
WIDTH = 1280
STEPS = 35
GUIDANCE = 6.0
FRAMES = 189
FPS = 24.0
SYSTEM_PROMPT = "You are a helpful assistant who will generate {} from a give prompt."  # misspelt as in training
VISION_START = "<|vision_start|>"


class Grid(NamedTuple):
    """Counts an output's tokens along each axis. The last row and the last column may be partly padding."""

    frames: int
    rows: int
    columns: int


class LatentSpecs:
    """Checks a request's sizes, and turns them into those of its latents. Both stages do so."""

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        vae = checkpoint.read_json("vae/config.json")
        self.scale: int = vae.get("scale_factor_spatial", 8)  # pixels along one latent's side
        self.stride: int = vae.get("scale_factor_temporal", 4)  # frames in each latent frame after the first
        self._channels = config.latent_channel
        self._patch = config.latent_patch_size

    def of(self, query: Query) -> LatentSpec:
        return self.of_params(honour_only(query, "negative_prompt", "flow_shift", "step_cache_threshold"))

    def of_params(self, params: ImageParams) -> LatentSpec:
        """Returns a spec whose `family` is a `Grid`."""
        height = params.height or HEIGHT
        width = params.width or WIDTH
        for field, side in (("height", height), ("width", width)):
            if side % self.scale:
                raise invalid(field, f"must be a multiple of {self.scale}, not {side}")
        guidance = GUIDANCE if params.guidance_scale is None else params.guidance_scale
        if guidance == 1 and params.negative_prompt is not None:
            warn("negative_prompt", "has no effect with a guidance_scale of 1")
        latent_height = height // self.scale
        latent_width = width // self.scale
        latent_shape: tuple[int, ...] = (self._channels, latent_height, latent_width)
        latent_frames = 1
        fps = None
        if isinstance(params, VideoParams):
            fps = params.fps or FPS
            frames = frame_count(params, FRAMES, fps, self.stride, height * width)
            latent_frames = (frames - 1) // self.stride + 1
            latent_shape = (self._channels, latent_frames, latent_height, latent_width)
        grid = Grid(latent_frames, math.ceil(latent_height / self._patch), math.ceil(latent_width / self._patch))
        return LatentSpec(
            latent_shape=latent_shape,
            tokens=math.prod(grid),
            steps=params.num_inference_steps or STEPS,
            weights=(1.0,) if guidance == 1 else (guidance, 1 - guidance),
            family=grid,
            fps=fps,
        )


class Templates:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        tokenizer = load_tokenizer(checkpoint.folder / "text_tokenizer")
        self._last_tokens = (tokenizer.eos_token_id, tokenizer.get_vocab().get(VISION_START))
        if None in self._last_tokens or not tokenizer.chat_template:
            raise StartError(f"model: Cosmos3 needs a tokenizer with a chat template, an end token and {VISION_START}")
        self._tokenizer = tokenizer
        self._control_tokens = ControlTokens(tokenizer)
        self._vocab_size = config.vocab_size
        self._specs = LatentSpecs(checkpoint, config)
        self._has_system_prompt = checkpoint.read_json("model_index.json").get("default_use_system_prompt", True)

    def seqs(self, query: Query) -> tuple[SequenceSpec, ...]:
        """Returns the prompt's sequence, and with guidance also the negative prompt's."""
        spec = self._specs.of(query)
        params = query.params
        assert isinstance(params, ImageParams)
        kind = "video" if spec.family.frames > 1 else "image"
        texts = {"text_input": self._with_metadata(query.prompt, spec, kind, verb="is")}
        if len(spec.weights) > 1:
            texts["negative_prompt"] = self._with_metadata(params.negative_prompt or "", spec, kind, verb="is not")
        tokens = [self._tokens(field, kind, text) for field, text in texts.items()]
        return tuple(SequenceSpec(each, salt=params.cache_salt) for each in tokens)

    def _with_metadata(self, text: str, spec: LatentSpec, kind: str, verb: str) -> str:
        """Appends the sentences that tell the model the output's duration and resolution."""
        text = text.rstrip(".")
        sentences = [text] if text else []
        if kind == "video":
            frames = (spec.family.frames - 1) * self._specs.stride + 1
            fps = spec.fps or FPS
            sentences.append(f"The video {verb} {frames / fps:.1f} seconds long and {verb} of {fps:.0f} FPS")
        height, width = (side * self._specs.scale for side in spec.latent_shape[-2:])
        sentences.append(f"This {kind} {verb} of {height}x{width} resolution.")
        return ". ".join(sentences)

    def _tokens(self, field: str, kind: str, text: str) -> tuple[int, ...]:
        chat = []
        if self._has_system_prompt:
            chat.append({"role": "system", "content": SYSTEM_PROMPT.format(f"{kind}s")})
        chat.append({"role": "user", "content": self._control_tokens.escape(text)})
        tokens = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, add_vision_id=False, return_dict=True, tokenizer_kwargs={"verbose": False}
        ).input_ids
        if max(tokens) >= self._vocab_size:
            raise invalid(field, "has a token that the tokenizer knows and the model does not")
        return (*tokens, *self._last_tokens)
