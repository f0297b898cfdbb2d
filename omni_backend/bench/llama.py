"""Runs llama.cpp as a peer. It is called directly, with all sequences in one batch and no server in the way."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
import torch

from omni_backend.bench.options import Options
from omni_backend.ops.device import cores

ALL_LAYERS = 999  # as n_gpu_layers
SPARE_TOKENS = 8  # in each sequence's share of a batch


@contextmanager
def llama_cpp(
    model: Any, dtype: torch.dtype, clients: int, options: Options, in_q4_0: bool = False
) -> Iterator[Callable[[Any], list[list[int]]] | None]:
    """Yields a function that generates greedily with the weights of a transformers model, converted to `dtype`.

    With `in_q4_0`, they are then quantized as `llama-quantize` does it.

    Yields None if llama-cpp-python is not installed, or cannot run this model on this device.
    """
    config = model.config
    is_plain_llama = config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"
    if not (is_plain_llama and find_spec("llama_cpp") and find_spec("gguf")):
        yield None
        return
    from llama_cpp import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    if options.device == "cuda" and not api.llama_supports_gpu_offload():
        yield None
        return
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/model.gguf"
        _save_gguf(model, dtype, path)
        api.llama_backend_init()
        if in_q4_0:
            path = _quantize(api, path)
        print(api.llama_print_system_info().decode(), file=sys.stderr)
        model_params = api.llama_model_default_params()
        model_params.n_gpu_layers = ALL_LAYERS if options.device == "cuda" else 0
        weights = api.llama_model_load_from_file(path.encode(), model_params)
        stack.callback(api.llama_model_free, weights)
        batch_tokens = clients * (options.tokens + SPARE_TOKENS)
        batch = api.llama_batch_init(batch_tokens, 0, 1)
        stack.callback(api.llama_batch_free, batch)
        generate = partial(_generate, api, batch, config.vocab_size)

        # To be fair to llama.cpp, try its attention and KV settings, and keep the quickest.
        trials = []
        unified_choices = (False, True) if clients > 1 else (False,)
        for flash_attention, unified in product((0, 1), unified_choices):
            settings = api.llama_context_default_params()
            settings.n_ctx = 2 * batch_tokens
            settings.n_batch = batch_tokens
            settings.n_seq_max = clients
            settings.n_threads = cores()
            settings.n_threads_batch = cores()
            settings.flash_attn_type = flash_attention
            settings.kv_unified = unified
            context = api.llama_init_from_model(weights, settings)
            stack.callback(api.llama_free, context)
            generate(context, 1, [[0]])
            started = time.perf_counter()
            generate(context, options.tokens, [[0] * options.tokens] * clients)
            trials.append((time.perf_counter() - started, context))
        _, quickest = min(trials, key=lambda trial: trial[0])
        yield partial(generate, quickest, options.tokens)


def _quantize(api: Any, path: str) -> str:
    """Writes a copy of a GGUF file in Q4_0, and returns its path."""
    target = f"{path}.q4_0"
    settings = api.llama_model_quantize_default_params()
    settings.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
    status = api.llama_model_quantize(path.encode(), target.encode(), settings)
    if status:
        raise RuntimeError(f"llama_model_quantize returned {status}")
    return target


def _generate(
    api: Any, batch: Any, vocab_size: int, context: Any, count: int, prompts: list[list[int]]
) -> list[list[int]]:
    """Generates `count` tokens after each of the prompts, which all have the same length."""
    api.llama_memory_clear(api.llama_get_memory(context), False)
    seqs = [list(prompt) for prompt in prompts]
    computed = 0
    for _ in range(count):
        index = 0
        last_indices = []
        for seq_id, seq in enumerate(seqs):
            for position in range(computed, len(seq)):
                batch.token[index] = seq[position]
                batch.pos[index] = position
                batch.logits[index] = position == len(seq) - 1
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = seq_id
                index += 1
            last_indices.append(index - 1)
        batch.n_tokens = index
        status = api.llama_decode(context, batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")
        computed = len(seqs[0])
        for seq, last in zip(seqs, last_indices, strict=True):
            logits = np.ctypeslib.as_array(api.llama_get_logits_ith(context, last), (vocab_size,))
            seq.append(int(logits.argmax()))
    return [seq[-count:] for seq in seqs]


def _save_gguf(model: Any, dtype: torch.dtype, path: str) -> None:
    """Saves the model with its matrices in `dtype`. The file needs no tokenizer, since llama.cpp is given tokens."""
    import gguf

    config = model.config
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for original_name, parameter in model.named_parameters():
        name = gguf_names.get_name(original_name, (".weight", ".bias"))
        weight = parameter.detach().cpu()
        if ".attn_q." in name or ".attn_k." in name:  # llama.cpp's RoPE pairs neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.to(dtype if weight.ndim == 2 else torch.float32)
        if weight.dtype is torch.bfloat16:  # numpy has no such type
            file.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            file.add_tensor(name, weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
