"""From a request to the tensors that its transformer takes. The text goes through diffusers' own `encode_prompt`."""

import copy
import hashlib
import inspect
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import accelerate
import numpy as np
import torch
from msgspec import structs
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part, load_pruned
from omni_backend.media.images import edit_size, read_image, read_mask, with_hole_as_mask
from omni_backend.messages import Add
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import Adapter
from omni_backend.runners.diffusion import TokenCounts
from omni_backend.runners.dit.plan import USUAL_SIZE, Edit, Guidance, Size, check_count, output_size, resized
from omni_backend.runners.dit.state import DiffusionParams, Inputs
from omni_backend.runners.model_cards import model_card
from omni_backend.runners.vae import Vae
from omni_backend.text.control_tokens import ControlTokens

HONOURED = ("image", "mask", "strength", "negative_prompt", "step_cache_threshold", "lora_scale")
CACHE_BYTES = 256 << 20  # of encoded prompts, in host memory
LONG_TEXT = 16_384  # characters, of which no encoder here reads all


@dataclass(frozen=True)
class Plan:
    diffusion_params: DiffusionParams
    prompts: tuple[str, ...]
    edit: Edit
    mask: Image.Image | None
    seed: int
    params: ImageParams


class Encoder(ABC):
    """`plan` is for any thread, and `encode` for one."""

    parts: tuple[str, ...] = ("tokenizer",)  # of the pipeline, beside its models
    model_names: tuple[str, ...] = ("text_encoder",)
    counter = "tokenizer"  # the part that decides how much of a prompt is read
    max_text = 512
    default_steps = 50
    patch = 2  # latents along a token's side
    mask_mode = "nearest"
    takes_mask = True
    has_chat_template = False  # a prompt goes into one, where a control token of its own would start another turn

    def __init__(self, checkpoint: Checkpoint, placement: Placement, vae: Vae, caches: bool) -> None:
        self.index = checkpoint.read_json("model_index.json")
        self.vae = vae
        self.device = placement.device
        self.dtype = placement.dtype
        self.cell = vae.scale * self.patch
        self.found: dict[str, Any] = {}  # the pipeline's parts
        self.card = model_card(checkpoint)
        self.max_text = self.card.max_sequence_length or self.max_text
        self.default_steps = self.card.num_inference_steps or self.default_steps
        self.configure(checkpoint)
        self.models = {name: self._load(checkpoint, name, placement) for name in self.model_names}
        self.weight_bytes = weight_bytes(*self.models.values())
        self._layers = {layer for model in self.models.values() for layer in model.modules()}
        cls = self.pipeline_class()
        parts = {name: load_part(checkpoint, name, placement) for name in self.parts}
        required = [name for name, each in inspect.signature(cls).parameters.items() if each.default is each.empty]
        self.found |= parts | self.models
        self.pipeline = cls(**{name: self.found.get(name) for name in required})
        logging.getLogger(cls.__module__).setLevel(logging.ERROR)  # it would log what it cuts off a prompt
        self._control_tokens = ControlTokens(parts[self.counter]) if self.has_chat_template else None
        self._tokenizer = copy.deepcopy(parts[self.counter])  # the pipeline changes its own while we count
        self.count("")
        self._cache: dict[bytes, Inputs] | None = {} if caches else None  # the longest unused first

    def configure(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Before anything is loaded."""

    def prune(self, model: Any) -> None:
        """Only its hidden states are used."""
        if hasattr(model, "lm_head"):
            model.lm_head = nn.Identity()

    @abstractmethod
    def pipeline_class(self) -> Any: ...

    def plan(self, add: Add) -> Plan:
        """Works out what a request will draw. For a model that takes a mask, a hole in the first image is one."""
        if self.takes_mask:
            add = structs.replace(add, query=with_hole_as_mask(add.query))
        return self.plan_request(add)

    @abstractmethod
    def plan_request(self, add: Add) -> Plan:
        """Checks the request and decodes its images, and ends in `planned`."""

    @abstractmethod
    def embed(self, prompt: str, shown: Sequence[Image.Image]) -> Inputs:
        """One row's `text`, and whatever else follows from its prompt."""

    def count(self, prompt: str) -> int:
        """Its tokens that count towards `max_text`."""
        return len(self._tokenizer(prompt, verbose=False).input_ids)

    def count_as_chat(self, prompt: str, thinking: bool) -> int:
        chat = [{"role": "user", "content": prompt}]
        options = {"add_generation_prompt": True, "tokenize": False}
        return Encoder.count(self, self._tokenizer.apply_chat_template(chat, enable_thinking=thinking, **options))

    def too_long(self, field: str, count: int) -> None:
        warn(field, f"has {count} tokens, and this model reads only {self.max_text}")

    def text_tokens(self, counted: int, edit: Edit) -> int:
        """How many the transformer gets."""
        return self.max_text

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        """A seed gives other noise in another precision."""
        return self.dtype

    def image_to_image(self, query: Query, strength: float, own_size: bool = False) -> tuple[Size, Edit]:
        """For a model that takes an image only to start from."""
        params = query.params
        assert isinstance(params, ImageParams)
        check_count(query, 0, 1)
        if not query.images:
            return output_size(params, self.cell), Edit()

        def scale(image: Image.Image) -> Image.Image:
            default = edit_size(image, math.prod(USUAL_SIZE)) if own_size else USUAL_SIZE
            return resized(image, output_size(params, self.cell, default))

        source = read_image(0, query.images[0], scale)
        return source.size, Edit(source, strength)

    def planned(
        self, add: Add, size: Size, guidance: Guidance, edit: Edit, frames: int = 0, fps: float | None = None
    ) -> Plan:
        """Output i of a request has the seed plus i."""
        query = add.query
        params = add.query.params
        vae = self.vae
        assert isinstance(params, ImageParams)
        if params.strength is not None and edit.source is None:
            raise invalid("strength", "this model takes it only with a mask" if query.images else "needs an image")
        steps = params.num_inference_steps or self.default_steps
        strength = params.strength or edit.strength
        if (skipped := int(steps - steps * strength)) >= steps:
            raise invalid("strength", f"leaves none of the {steps} steps")
        fields = zip(("text_input", "negative_prompt"), guidance.prompts, strict=False)
        prompts, counts = zip(*(self._read(field, prompt) for field, prompt in fields), strict=True)
        depth = ((frames - 1) // vae.frame_stride + 1,) if frames else ()
        reference_pixels = sum(math.prod(each.size) for each in edit.references)
        image_tokens = math.prod(size) // self.cell**2
        output_tokens = image_tokens * math.prod(depth)
        reference_tokens = reference_pixels // self.cell**2
        step_tokens = output_tokens + reference_tokens + self.text_tokens(max(counts), edit)
        if edit.shows_source:
            step_tokens += output_tokens
        images_at_output_size = len(query.images) - len(edit.references)
        input_image_tokens = reference_tokens + images_at_output_size * image_tokens
        drawing = DiffusionParams(
            latent_shape=(vae.channels, *depth, size[1] // vae.scale, size[0] // vae.scale),
            tokens=step_tokens,
            steps=steps,
            skipped=skipped,
            weights=guidance.weights,
            token_counts=TokenCounts(input_text=counts[0], input_images=input_image_tokens, output=output_tokens),
            guidance=guidance.embedded,
            second_scale=guidance.second_scale,
            fps=fps,
        )
        mask = None if query.mask is None else read_mask(query.mask, size)
        return Plan(drawing, prompts, edit, mask, (query.seed + add.index) % 2**64, params)

    def encode(self, plan: Plan, adapter: Adapter) -> Inputs:
        edit = plan.edit
        shape = plan.diffusion_params.latent_shape
        generator = torch.Generator().manual_seed(plan.seed)
        inputs = {
            f"{name}.{seq}": x
            for seq, prompt in enumerate(plan.prompts)
            for name, x in self._embedded(prompt, plan, adapter).items()
        }
        references = [self.vae.encode(pixels_of(image)) for image in edit.references]
        if edit.source:
            inputs["source"] = self.vae.encode(pixels_of(edit.source), generator if edit.sampled else None)
            references[:0] = [inputs["source"].clone()] * edit.shows_source
        if plan.mask:
            white = torch.from_numpy(np.asarray(plan.mask) >= 128).float()
            inputs["mask"] = F.interpolate(white[None, None], shape[-2:], mode=self.mask_mode)[0]
        inputs["noise"] = torch.randn(shape, generator=generator, dtype=self.noise_dtype(plan)).float()
        return inputs | {f"reference.{number}": x for number, x in enumerate(references)}

    def _load(self, checkpoint: Checkpoint, name: str, placement: Placement) -> Any:
        if not placement.offloads:
            return load_pruned(checkpoint, name, placement, self.prune)
        host = Placement(torch.device("cpu"), placement.dtype, placement.threads)
        return accelerate.cpu_offload(load_pruned(checkpoint, name, host, self.prune), placement.device)

    def _read(self, field: str, prompt: str) -> tuple[str, int]:
        """Returns the prompt as it goes to the tokenizer, and its number of tokens."""
        escaped = self._escape(prompt)
        count = self.count(escaped)
        if count > self.max_text:
            self.too_long(field, count)
        if len(prompt) > LONG_TEXT:  # its end would only cost the step's thread time
            start = self._escape(prompt[:LONG_TEXT])
            if self.count(start) > 2 * self.max_text:
                escaped = start
        return escaped, min(count, self.max_text)

    def _escape(self, prompt: str) -> str:
        return self._control_tokens.escape(prompt) if self._control_tokens else prompt

    def _embedded(self, prompt: str, plan: Plan, adapter: Adapter) -> Inputs:
        params = plan.params
        shown = plan.edit.shown
        adapted = not self._layers.isdisjoint(adapter.library_updates)
        facts = prompt, params.cache_salt, adapted and (adapter.name, params.lora_scale), [x.size for x in shown]
        key = hashlib.sha256(b"".join([ascii(facts).encode(), *(image.tobytes() for image in shown)])).digest()
        if self._cache is None or (found := self._cache.pop(key, None)) is None:
            with adapter.applied(params.lora_scale):
                found = {name: x.to("cpu", copy=True) for name, x in self.embed(prompt, shown).items()}
        if self._cache is not None:
            self._cache[key] = found
            while sum(x.nbytes for each in self._cache.values() for x in each.values()) > CACHE_BYTES:
                del self._cache[next(iter(self._cache))]
        return found


def pixels_of(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 * 2 - 1
