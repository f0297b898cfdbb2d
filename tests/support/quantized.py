"""Small checkpoints with integer weights, and matrices in each grouped format."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from omni_backend.ops.grouped import FP4_VALUES, MXFP4, Codes, GroupedMatrix, GroupFormat

WRITTEN = Path(__file__).parents[1] / "loading" / "quantized"
WRITTEN_NAMES = sorted(path.stem for path in WRITTEN.glob("*.safetensors"))
QUANTIZED_PART = re.compile(r"\.(qweight|qzeros|scales|g_idx|weight_\w+)$")

FORMATS = {
    "int4": GroupFormat(Codes.INT4, 32, torch.bfloat16),
    "awq": GroupFormat(Codes.INT4, 128, torch.float16, has_zeros=True),
    "desc_act": GroupFormat(Codes.INT4, 16, torch.float16, has_zeros=True, has_order=True),
    "int8": GroupFormat(Codes.INT8, 48, torch.float32, has_zeros=True),
    "int8 by channel": GroupFormat(Codes.INT8, 8192, torch.bfloat16),
    "mxfp4": MXFP4,
}


def matrix_and_weight(form, *size, device="cpu"):
    """Returns a random `GroupedMatrix`, and its weights in float64, which are computed one column at a time."""
    *outer, inputs = size
    group_size = min(form.group_size, inputs)
    group = torch.arange(inputs) // group_size
    by_group = (*outer, int(group[-1]) + 1)
    levels = 1 << form.codes.bits
    codes = torch.randint(levels, size)
    zeros = torch.randint(levels, by_group) if form.has_zeros else torch.full(by_group, levels // 2)
    if form.codes is Codes.FP4:
        scales = torch.randint(120, 124, by_group, dtype=torch.uint8)
        weight = torch.tensor(FP4_VALUES)[codes] * 2.0 ** (scales.double() - 127)[..., group]
    else:
        scales = (torch.randn(by_group) * 3 / levels / inputs**0.5).to(form.scale_dtype)
        weight = (codes - zeros[..., group]) * scales.double()[..., group]
    order = None
    if form.has_order:
        order = torch.rand(*outer[:-1], inputs).argsort()
        weight = weight.gather(-1, order.argsort().unsqueeze(-2).expand(size))
        order = order.int()
    if form.codes.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, inputs % 2))
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    tensors = [codes.byte(), scales, zeros.byte() if form.has_zeros else None, order]
    placed = [None if tensor is None else tensor.to(device) for tensor in tensors]
    return GroupedMatrix(form.codes, inputs, group_size, *placed), weight


def copy_written(name, folder):
    """Copies a checkpoint that a library wrote, and adds a tokenizer. Returns that library's dequantized weights."""
    shutil.copytree(WRITTEN / name, folder, dirs_exist_ok=True)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    words = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return load_file(WRITTEN / f"{name}.safetensors")


def save_dequantized(quantized, dequantized, folder):
    """Saves a checkpoint's plain twin, which has `dequantized` in place of the quantized layers' tensors."""
    shutil.copytree(quantized, folder)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    saved = load_file(quantized / "model.safetensors")
    others = {name: tensor.clone() for name, tensor in saved.items() if not QUANTIZED_PART.search(name)}
    save_file(others | dequantized, folder / "model.safetensors", {"format": "pt"})
    return folder


def compress(plain, folder, schemes, saved_as="pack-quantized", ignore=("lm_head",)):
    """Quantizes a checkpoint with compressed-tensors, and returns the weights as that library dequantizes them.

    `schemes` maps a target to its `weights`. The layers are those of the file, so each expert is one of its own.
    """
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    shutil.copytree(plain, folder)
    model = _as_modules(load_file(plain / "model.safetensors"))
    groups = {
        f"group_{number}": {"targets": [target], "weights": weights}
        for number, (target, weights) in enumerate(schemes.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)), show_progress=False)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        by_scale = layer.weight.data.view(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(by_scale.amin(-1), by_scale.amax(-1), layer.quantization_scheme.weights)
        layer.weight_scale.data = scales
        layer.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=saved_as)
    compressor.compress_model(model)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data.contiguous() for name, layer in layers.items()}


def _as_modules(tensors):
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, parameter = name.split(".")
        weight = tensors.get(".".join([*path, "weight"]))
        is_linear = weight is not None and weight.ndim == 2 and "embed" not in name
        module = root
        for depth, part in enumerate(path, start=1):
            if not hasattr(module, part):
                is_last = depth == len(path)
                module.add_module(part, torch.nn.Linear(1, 1, False) if is_last and is_linear else torch.nn.Module())
            module = getattr(module, part)
        setattr(module, parameter, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def make_exact_in_int4(folder):
    """Rewrites a checkpoint's matrices so that `quantization: int4` rounds no weight, wherever its groups start.

    Each weight becomes -a, 0 or a / 2, with the mean 0 and about the spread that the matrix had.
    """
    generator = torch.Generator().manual_seed(0)
    for file in sorted(folder.rglob("*.safetensors")):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, weight in tensors.items():
            is_matrix = weight.ndim == 2 or (weight.ndim == 3 and "experts" in name)
            if is_matrix and weight.is_floating_point() and min(weight.shape) > 1:
                levels = torch.tensor([-1, 0, 0.5, 0.5]) * (1.6 * weight.float().std()).bfloat16().float()
                weight.copy_(levels[torch.randint(4, weight.shape, generator=generator)])
        save_file(tensors, file, {"format": "pt"})


def save_written(name, folder, vocabulary):
    """Saves a checkpoint that a library wrote, with random embeddings and a head that suit another tokenizer."""
    copy_written(name, folder)
    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": len(tokenizer)}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[key] = 0.2 * torch.randn(len(tokenizer), config["hidden_size"], generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
