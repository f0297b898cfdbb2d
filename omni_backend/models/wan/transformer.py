"""Wan's transformer, whose video attends to the text in cross attention. Wan 2.2 has a second for the last steps."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow, Segment
from omni_backend.layers.dit.block import Branch, CrossAttention, DitLayer
from omni_backend.layers.linear import Linear
from omni_backend.models.wan.encoder import WanEncoder, default_frames, default_size
from omni_backend.ops.device import upload
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import Transformer, grid
from omni_backend.runners.vae import Vae


class _Constants(NamedTuple):
    cos_sin: Tensor
    contexts: dict[bool, list[tuple[Tensor, ...]]]  # for the first transformer or the second, each row's


class WanTransformer(Transformer):
    model_class = diffusers.WanTransformer3DModel
    block_lists = ("blocks",)
    in_float32 = ("scale_shift_table", "condition_embedder.time_embedder")

    def shape(self, layers: int) -> Shape:
        config = self.config
        heads = self.config.num_attention_heads
        if (self.index.get("scheduler") or [""])[-1] not in (
            "UniPCMultistepScheduler",
            "FlowMatchEulerDiscreteScheduler",
        ):
            raise StartError("model: Wan needs a UniPCMultistepScheduler or a FlowMatchEulerDiscreteScheduler")
        if tuple(config.patch_size) != (1, 2, 2) or not config.cross_attn_norm:
            raise StartError("model: Wan needs cross_attn_norm, and a patch_size of 1, 2, 2")
        if (self.index.get("boundary_ratio") is None) != (len(self.models) == 1):
            raise StartError("model: Wan needs a boundary_ratio and a transformer_2, or neither")
        head_dim = config.attention_head_dim
        return Shape(layers, heads * head_dim, config.ffn_dim, heads, heads, head_dim, config.eps)

    def default_request_tokens(self, vae: Vae) -> int:
        width, height = default_size(self.card)
        cell = vae.scale * self.patch
        latent_frames = (default_frames(self.card) - 1) // vae.frame_stride + 1
        return 2 * latent_frames * (width // cell) * (height // cell)  # it is guided

    def layer(self, block: Any) -> DitLayer:
        own = block.attn1
        cross = block.attn2
        mlp = block.ffn.net
        q, k, v, out, up, down = map(Linear.of, (own.to_q, own.to_k, own.to_v, own.to_out[0], mlp[0].proj, mlp[2]))
        contexts = [(Linear.of(cross.to_k), Linear.of(cross.to_v), cross.norm_k.weight)]
        if cross.add_k_proj is not None:
            contexts.append((Linear.of(cross.add_k_proj), Linear.of(cross.add_v_proj), cross.norm_added_k.weight))
        cross_q = Linear.of(cross.to_q)
        cross_out = Linear.of(cross.to_out[0])
        norm = torch.stack([block.norm2.bias, block.norm2.weight])
        return DitLayer(
            Branch(q, k, v, out, own.norm_q.weight, own.norm_k.weight, up, down),
            columns=(0, block.scale_shift_table.numel()),
            offset=block.scale_shift_table.flatten(),
            cross=CrossAttention(norm, cross_q, cross_out, cross.norm_q.weight, tuple(contexts)),
        )

    def set_steps(self, task: DitState) -> None:
        if (shift := task.params.flow_shift) is not None:
            config = task.schedule.config
            task.schedule = task.schedule.from_config(
                config, **{"flow_shift" if "flow_shift" in config else "shift": shift}
            )
        task.schedule.set_timesteps(task.drawing.steps)

    def layers(self, task: DitState) -> range:
        depth = self.config.num_layers
        layers = super().layers(task)
        return layers[depth:] if self._is_late(task) else layers[:depth]

    def begin(self, task: DitState) -> _Constants:
        (_, depth, height, width) = task.spec.latent_shape
        head_dim = self.config.attention_head_dim
        side = head_dim // 6 * 2
        places = grid(range(depth), range(height // 2), range(width // 2))
        contexts = {}
        for late, model in enumerate(self.models.values()):
            embedder = model.condition_embedder
            seen = task.inputs.get("seen")
            images = [] if seen is None else [embedder.image_embedder(seen.to(self.dtype))[0]]
            contexts[bool(late)] = [(embedder.text_embedder(text.to(self.dtype)), *images) for text in task.texts]
        return _Constants(self.rope(places, (head_dim - 2 * side, side, side), 10_000), contexts)

    def seqs(self, task: DitState) -> list[DitRow]:
        model = self._model(task)
        (segments, times) = self._times(task)
        more = task.inputs.get("condition")
        latents = task.latents if more is None else torch.cat([task.latents, more])
        video = model.patch_embedding(latents.to(self.dtype)).flatten(1).T
        conditioning = model.condition_embedder.time_proj(F.silu(times))
        cos_sin, contexts = task.constants
        return [DitRow(video, cos_sin, conditioning, segments, own) for own in contexts[self._is_late(task)]]

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        """A first frame that is given has another time, and its prediction is not used."""
        model = self._model(task)
        (channels, depth, height, width) = task.spec.latent_shape
        shift, scale = model.scale_shift_table[0] + self._times(task)[1][-1]
        weight = (1 + scale).to(self.dtype)
        bias = shift.to(self.dtype)
        patches = torch.stack(
            [model.proj_out(F.layer_norm(x, bias.shape, weight, bias, self.config.eps)) for x in hidden]
        )
        patches = patches.view(-1, depth, height // 2, width // 2, 2, 2, channels)
        return patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(-1, channels, depth, height, width)

    def guide(self, task: DitState, seqs: Tensor) -> Tensor:
        second = task.drawing.second_scale
        if len(seqs) > 1 and second is not None and self._is_late(task):
            return torch.lerp(seqs[1], seqs[0], second)
        return super().guide(task, seqs)

    def _is_late(self, task: DitState) -> bool:
        ratio = self.index.get("boundary_ratio")
        schedule = task.schedule
        return ratio is not None and bool(schedule.timesteps[task.step] < ratio * schedule.config.num_train_timesteps)

    def _model(self, task: DitState) -> Any:
        return self.models["transformer_2" if self._is_late(task) else "transformer"]

    def _times(self, task: DitState) -> tuple[tuple[Segment, ...], Tensor]:
        """A first frame that is given has no noise."""
        (_, depth, height, width) = task.spec.latent_shape
        time = float(task.schedule.timesteps[task.step])
        frame = height * width // 4
        pinned = "first_frame" in task.inputs
        parts = [(frames, t) for frames, t in ((int(pinned), 0.0), (depth - pinned, time)) if frames]
        embedder = self._model(task).condition_embedder
        times = upload([t for _, t in parts], self.device)
        embedded = embedder.time_embedder(embedder.timesteps_proj(times)).to(self.dtype)
        return tuple(Segment(frames * frame) for frames, _ in parts), embedded


load = partial(load_stage, WanEncoder, WanTransformer, video=True)
