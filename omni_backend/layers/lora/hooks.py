"""Applies an adapter through forward hooks to modules of transformers or diffusers, such as a text encoder's layers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.lora.update import LayerUpdate


@contextmanager
def hooked(updates: Mapping[nn.Module, LayerUpdate], scale: float) -> Iterator[None]:
    """Adds each update to its layer's output within the context. Only one thread may run those layers meanwhile."""
    with ExitStack() as hooks:
        for layer, update in updates.items():
            hooks.enter_context(layer.register_forward_hook(partial(_add_update, update, scale), with_kwargs=True))
        yield


def _add_update(
    update: LayerUpdate, scale: float, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
) -> Tensor:
    x = args[0] if args else kwargs["input"]
    channel_axis = _channel_axis(layer)
    added = []
    if update.lora:
        inner = _with_weight(layer, x, update.lora.down)
        added.append(F.linear(inner.movedim(channel_axis, -1), update.lora.up))
    if update.weight is not None:
        added.append(_with_weight(layer, x, update.weight).movedim(channel_axis, -1))
    if update.bias is not None:
        added.append(update.bias)
    result = output.movedim(channel_axis, -1)
    for each in added:
        result = result + scale * each
    return result.movedim(-1, channel_axis).to(output.dtype)


def _channel_axis(layer: Any) -> int:
    if isinstance(layer, nn.Conv2d | nn.Conv3d):
        return -1 - len(layer.kernel_size)
    return 1 if isinstance(layer, nn.GroupNorm) else -1


def _with_weight(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Runs the layer with `weight` in place of its own, and without a bias.

    Each of these layers is linear in its weight, so the result is what adding `weight` to its own would add.
    """
    x = x.to(weight.dtype)
    if isinstance(layer, nn.Linear):
        return F.linear(x, weight)
    if isinstance(layer, nn.Conv2d | nn.Conv3d):
        return layer._conv_forward(x, weight, None)  # with the layer's own stride and padding
    if isinstance(layer, nn.GroupNorm):
        return F.group_norm(x, layer.num_groups, weight, eps=layer.eps)
    if isinstance(layer, nn.LayerNorm):
        return F.layer_norm(x, weight.shape, weight, eps=layer.eps)
    return F.rms_norm(x, weight.shape, weight, eps=layer.eps)
