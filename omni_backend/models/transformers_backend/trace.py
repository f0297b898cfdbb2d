"""Runs a few tokens through transformers' module, and records what each of its submodules does.

The module has no weights yet. Its large products are skipped, so a model of any size is traced in a moment.
"""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from omni_backend.models.transformers_backend.library import (
    Unsupported,
    failing_as,
    is_within,
    text_config,
    use_attention,
)

TOKENS = 3
ATTEND = "attend"  # stands among a module's ops for its call of the attention function
_IMPLEMENTATION = "omni_trace"
_RECURRENT_LAYER_TYPE = re.compile("linear|mamba|conv|hybrid|recurrent")
_RECURRENT = "it has recurrent or convolutional layers, whose state the backend does not keep"
# These functions read no tensor's values.
_QUERIES = {"get", "size", "dim", "len", "numel", "stride", "is_floating_point", "is_contiguous", "hash"}
# These change only a tensor's shape or dtype, or have no effect at inference.
_SHAPE_OPS = {"view", "reshape", "transpose", "contiguous", "unsqueeze", "getitem", "expand", "to", "float", "type_as"}
_PRODUCTS = {"matmul", "mm", "bmm"}
_NO_OPS = {"dropout", "set_grad_enabled"}
# These bring a tensor's values to the host, or the host's to the device. A CUDA graph cannot hold them.
_HOST_OPS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "cpu", "numpy", "equal"}
_HOST_OPS |= {"nonzero", "argwhere", "unique", "masked_select", "bincount", "one_hot", "tensor", "as_tensor"}
# These arguments of an attention function may be tensors, and need no handling here.
_HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "input_ids", "token_type_ids", "mm_token_type_ids"}


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """Describes one call of the attention function. Each call gets a layer of the KV cache."""

    module: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: str | None  # the parameter's name


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


class Parts(NamedTuple):
    """Names the main submodules of a model."""

    embedding: str
    decoder: str  # the innermost module that has the embedding and all attention
    lm_head: str
    head: str  # the innermost module that has the decoder and `lm_head`
    body: str  # the module that `head` calls for its hidden states: the decoder, or one that wraps it


@dataclass
class Trace:
    """Holds what a pass did. Modules and parameters are given by their names in the whole model."""

    attention_calls: list[AttentionCall] = field(default_factory=list)
    calls: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))
    # For each module, the torch functions that its own `forward` computed with, and "@name" for a call of a submodule.
    ops: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    readers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # the modules that read a parameter
    host_ops: dict[str, str] = field(default_factory=dict)  # for each module that has one of `_HOST_OPS`
    parts: Parts = field(init=False)
    vocab_size: int = 0


def is_experts(module: nn.Module) -> bool:
    """Tells whether a module has transformers' common interface for experts."""
    return hasattr(module, "is_concatenated")


def trace_module(module: Any) -> Trace:
    """Traces a module from `empty_module`. Its parameters are left as zeros that take no memory."""
    config = text_config(module.config)
    if any(_RECURRENT_LAYER_TYPE.search(kind) for kind in vars(config).get("layer_types") or ()):
        raise Unsupported(_RECURRENT)
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            setattr(layer, name, nn.Parameter(zeros, requires_grad=False))
    use_attention(module, config, _IMPLEMENTATION)
    tracer = _Tracer(module)
    with failing_as("it does not run on text alone, with another attention function"):
        logits = tracer.run()
    trace = tracer.trace
    if not trace.attention_calls:
        raise Unsupported("its layers do not call transformers' attention interface")
    if logits.shape[:-1] != (1, TOKENS):
        raise Unsupported("it does not give one row of logits for each token")
    trace.vocab_size = logits.shape[-1]
    trace.parts = _find_parts(module, trace)
    return trace


def _find_parts(module: Any, trace: Trace) -> Parts:
    names = {layer: name for name, layer in module.named_modules()}
    embedding = names.get(module.get_input_embeddings(), "")
    lm_head = names.get(module.get_output_embeddings(), "")
    decoder = _common_ancestor([embedding, *(call.module for call in trace.attention_calls)])
    head = _common_ancestor([decoder, lm_head])
    if not lm_head or head == decoder or not all(trace.calls[name] for name in (embedding, decoder, lm_head, head)):
        raise Unsupported("it is not made of a decoder with token embeddings, and a head")
    around_decoder = [name for name, calls in trace.calls.items() if calls and is_within(decoder, name)]
    body = min((name for name in around_decoder if len(name) > len(head)), key=len)
    return Parts(embedding=embedding, decoder=decoder, lm_head=lm_head, head=head, body=body)


def _common_ancestor(names: list[str]) -> str:
    return posixpath.commonpath([name.replace(".", "/") for name in names]).replace("/", ".")


class _Mask(NamedTuple):
    tensor: Tensor
    window: int | None
    is_causal: bool
    is_chunked: bool


_tracer: ContextVar["_Tracer"] = ContextVar("tracer")


class _Tracer(TorchFunctionMode):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.trace = Trace()
        self._module = module
        self._parameters = {id(parameter): name for name, parameter in module.named_parameters()}
        self._running: list[str] = []  # the modules whose `forward` has not returned, the innermost last
        self._masks: list[_Mask] = []

    def run(self) -> Tensor:
        with ExitStack() as stack:
            stack.callback(_tracer.reset, _tracer.set(self))
            for name, layer in self._module.named_modules():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(layer.register_forward_hook(partial(self._leave, name), with_kwargs=True))
                if is_experts(layer):
                    layer.forward = lambda hidden_states, *args, **kwargs: hidden_states
                    stack.callback(delattr, layer, "forward")
            positions = torch.arange(TOKENS)[None]
            with torch.no_grad(), self:
                return self._module(input_ids=positions + 1, position_ids=positions, use_cache=False).logits

    def _enter(self, name: str, *hook_arguments: object) -> None:
        if self._running:
            caller = self._running[-1]
            self.trace.ops[caller].append("@" + name.removeprefix(f"{caller}."))
        self._running.append(name)

    def _leave(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._running.pop()
        self.trace.calls[name].append(Call(args, kwargs, output))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = func.__name__.strip("_")
        builds_mask = sys._getframe(1).f_globals is vars(masking_utils)  # which no real step does
        if op in _QUERIES or builds_mask or not self._running:
            return func(*args, **kwargs)
        if "conv1d" in op:
            raise Unsupported(_RECURRENT)
        module = self._running[-1]
        tensors = list(_tensors_in([args, list(kwargs.values())]))
        for tensor in tensors:
            if id(tensor) in self._parameters:
                self.trace.readers[self._parameters[id(tensor)]].add(module)
        if op not in _SHAPE_OPS | _NO_OPS:
            self.trace.ops[module].append(op)
        selects_by_value = op in ("getitem", "setitem") and any(tensor.dtype is torch.bool for tensor in tensors[1:])
        if func.__name__ in _HOST_OPS or selects_by_value or (op == "where" and len(args) == 1):
            self.trace.host_ops[module] = op

        if func is F.linear:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if func is F.embedding:
            return args[1].new_zeros(*args[0].shape, args[1].shape[1])
        if func is torch.addmm:
            return args[1].new_zeros(len(args[1]), args[2].shape[1])
        if op in _PRODUCTS and any(map(_is_weight, tensors)):
            return torch.zeros_like(func(*(tensor.to("meta") for tensor in tensors)), device="cpu")
        if op == "float" and _is_weight(args[0]):
            return torch.zeros(()).expand(args[0].shape)
        return func(*args, **kwargs)

    def mask(self, mask_function: Any, dtype: torch.dtype, local_size: int | None = None, **others: Any) -> Tensor:
        """Returns a mask that `attend` knows again. Some models give their window only to the mask."""
        with torch._C.DisableTorchFunction():
            first, query, key = torch.tensor([0, local_size or 0, 1])
            mask = _Mask(
                tensor=torch.zeros(1, 1, TOKENS, TOKENS, dtype=dtype),
                window=local_size,
                is_causal=not mask_function(first, first, first, key),
                is_chunked=(local_size or 0) > 1 and not mask_function(first, first, query, key),
            )
        self._masks.append(mask)
        return mask.tensor

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        mask = next((mask for mask in self._masks if _is_view(attention_mask, mask.tensor)), None)
        if mask is None:
            raise Unsupported("its attention has a mask or a bias of its own, as sparse attention and ALiBi do")
        # transformers' `sdpa` attention drops a plain causal mask, and then follows the module's `is_causal`.
        if not mask.is_causal or getattr(module, "is_causal", True) is False:
            raise Unsupported("its tokens attend both ways")
        if mask.is_chunked:
            raise Unsupported("its attention is limited to chunks, and the backend has only sliding windows")
        for name, argument in others.items():
            if isinstance(argument, Tensor) and name not in _HARMLESS_ARGUMENTS:
                raise Unsupported(f"its attention takes {name}, which the backend's attention does not")
        if s_aux is not None and id(s_aux) not in self._parameters:
            raise Unsupported("it computes its attention sinks")
        if query.ndim != 4 or (len(query), query.shape[2], key.shape[2]) != (1, TOKENS, TOKENS):
            raise Unsupported("its attention does not have one query and one key for each token")
        call = AttentionCall(
            module=self._running[-1],
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            scale=key.shape[3] ** -0.5 if scaling is None else float(scaling),
            window=mask.window,
            soft_cap=softcap,
            sinks=None if s_aux is None else self._parameters[id(s_aux)],
        )
        self.trace.attention_calls.append(call)
        self.trace.ops[call.module].append(ATTEND)
        with torch._C.DisableTorchFunction():
            return query.new_zeros(1, TOKENS, call.heads, call.value_dim), None


def _is_weight(tensor: Tensor) -> bool:
    """Tells whether a tensor is a view of one of the zeros that stand for the parameters."""
    return tensor.ndim > 1 and not any(tensor.stride())


def _is_view(tensor: Any, whole: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(tensor, Tensor) and (tensor.data_ptr(), tensor.shape) == (whole.data_ptr(), whole.shape)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


AttentionInterface.register(_IMPLEMENTATION, lambda *args, **kwargs: _tracer.get().attend(*args, **kwargs))
AttentionMaskInterface.register(_IMPLEMENTATION, lambda **kwargs: _tracer.get().mask(**kwargs))
