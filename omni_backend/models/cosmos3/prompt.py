"""Turns a Cosmos3 request into rows, as diffusers' pipeline does."""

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
SYSTEM_PROMPT = "You are a helpful assistant who will generate {} from a give prompt."  # as in training
START = "<|vision_start|>"


class Grid(NamedTuple):
    """Of tokens. The last row and column may be partly empty."""

    frames: int
    seqs: int
    columns: int


class LatentSpecs:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        vae = checkpoint.read_json("vae/config.json")
        self.scale: int = vae.get("scale_factor_spatial", 8)
        self.stride: int = vae.get("scale_factor_temporal", 4)
        self._channels = config.latent_channel
        self._patch = config.latent_patch_size

    def of(self, query: Query) -> LatentSpec:
        return self.of_params(honour_only(query, "negative_prompt", "flow_shift", "step_cache_threshold"))

    def of_params(self, params: ImageParams) -> LatentSpec:
        """Its `family` is a Grid."""
        sides = {"height": params.height or HEIGHT, "width": params.width or WIDTH}
        for field, side in sides.items():
            if side % self.scale:
                raise invalid(field, f"must be a multiple of {self.scale}, not {side}")
        guidance = GUIDANCE if params.guidance_scale is None else params.guidance_scale
        if guidance == 1 and params.negative_prompt is not None:
            warn("negative_prompt", "has no effect with a guidance_scale of 1")
        latent = [side // self.scale for side in sides.values()]
        rows, columns = (-(-side // self._patch) for side in latent)
        weights = (1.0,) if guidance == 1 else (guidance, 1 - guidance)
        steps = params.num_inference_steps or STEPS
        frames = 1
        fps = None
        if isinstance(params, VideoParams):
            fps = params.fps or FPS
            pixels = sides["height"] * sides["width"]
            frames = (frame_count(params, FRAMES, fps, self.stride, pixels) - 1) // self.stride + 1
            latent.insert(0, frames)
        grid = Grid(frames, rows, columns)
        return LatentSpec((self._channels, *latent), frames * rows * columns, steps, weights, grid, fps)


class Templates:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        tokenizer = load_tokenizer(checkpoint.folder / "text_tokenizer")
        self._tokenizer = tokenizer
        self._vocabulary = config.vocab_size
        self._specs = LatentSpecs(checkpoint, config)
        self._end = (tokenizer.eos_token_id, tokenizer.get_vocab().get(START))
        if None in self._end or not tokenizer.chat_template:
            raise StartError(f"model: Cosmos3 needs a tokenizer with a chat template, an end token and {START}")
        self._control_tokens = ControlTokens(tokenizer)
        self._instructed = checkpoint.read_json("model_index.json").get("default_use_system_prompt", True)

    def seqs(self, query: Query) -> tuple[SequenceSpec, ...]:
        spec = self._specs.of(query)
        params = query.params
        assert isinstance(params, ImageParams)
        size = "x".join(str(side * self._specs.scale) for side in spec.latent_shape[-2:])
        frames = (spec.family.frames - 1) * self._specs.stride + 1
        fps = spec.fps or FPS
        kind = "video" if frames > 1 else "image"
        seqs = []
        parts = [("text_input", query.prompt, "is"), ("negative_prompt", params.negative_prompt or "", "is not")]
        for field, text, verb in parts[: len(spec.weights)]:
            sentences = [text.rstrip(".")]
            if frames > 1:
                sentences.append(f"The video {verb} {frames / fps:.1f} seconds long and {verb} of {fps:.0f} FPS")
            sentences.append(f"This {kind} {verb} of {size} resolution.")
            seqs.append(
                SequenceSpec(self._tokens(field, kind, ". ".join(filter(None, sentences))), salt=params.cache_salt)
            )
        return tuple(seqs)

    def _tokens(self, field: str, kind: str, text: str) -> tuple[int, ...]:
        opening = [{"role": "system", "content": SYSTEM_PROMPT.format(f"{kind}s")}] if self._instructed else []
        chat = [*opening, {"role": "user", "content": self._control_tokens.escape(text)}]
        tokens = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, add_vision_id=False, return_dict=True, tokenizer_kwargs={"verbose": False}
        ).input_ids
        if max(tokens) >= self._vocabulary:
            raise invalid(field, "has a token that the tokenizer knows and the model does not")
        return (*tokens, *self._end)
