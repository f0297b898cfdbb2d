"""One adapter on every linear layer of a small diffusion transformer, saved in each trainer's layout.

The layers are listed here as the models' original code names them. diffusers' converters of whole checkpoints, which
the server does not use, say where each of them lies in diffusers' model.
"""

import json
import re
from dataclasses import dataclass

import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

from tests.families import dit

RANK = 4
WIDTH = 32
FLUX_WIDTH = 3072  # which diffusers' converter takes for granted


@dataclass(frozen=True)
class Layer:
    down: torch.Tensor
    up: torch.Tensor
    alpha: float

    @property
    def delta(self):
        return self.alpha / len(self.down) * self.up @ self.down


def random_layers(sizes, seed=0, spread=0.3):
    """Returns an adapter for layers of these outputs and inputs. Neighbours differ in alpha, which is never RANK."""
    generator = torch.Generator().manual_seed(seed)
    layers = {}
    for number, (name, (outputs, inputs)) in enumerate(sizes.items()):
        down = torch.randn(RANK, inputs, generator=generator) / inputs**0.5
        up = spread * torch.randn(outputs, RANK, generator=generator)
        layers[name] = Layer(down, up, alpha=1.0 + number % 3)
    return layers


def linear_sizes(model):
    return {name: tuple(layer.weight.shape) for name, layer in model.named_modules() if type(layer) is torch.nn.Linear}


def merge(model, deltas):
    for name, delta in deltas.items():
        weight = model.get_submodule(name).weight
        weight.data = weight.data + delta.view_as(weight)


def _blocks(prefixes, sizes):
    return {f"{prefix}.{name}": size for prefix in prefixes for name, size in sizes.items()}


def _embedder(name, inputs):
    return {f"{name}.in_layer": (32, inputs), f"{name}.out_layer": (32, 32)}


def _flux_sizes():
    sizes = {"img_in": (32, 16), "txt_in": (32, 32)}
    sizes |= _embedder("time_in", 256) | _embedder("guidance_in", 256) | _embedder("vector_in", 32)
    side = {"mod.lin": (192, 32), "attn.qkv": (96, 32), "attn.proj": (32, 32), "mlp.0": (128, 32), "mlp.2": (32, 128)}
    double = {f"{stream}_{name}": size for stream in ("img", "txt") for name, size in side.items()}
    single = {"modulation.lin": (96, 32), "linear1": (224, 32), "linear2": (32, 160)}
    sizes |= _blocks(["double_blocks.0", "double_blocks.1"], double)
    sizes |= _blocks(["single_blocks.0", "single_blocks.1"], single)
    return sizes | {"final_layer.linear": (16, 32), "final_layer.adaLN_modulation.1": (64, 32)}


def _klein_sizes():
    sizes = {"img_in": (32, 16), "txt_in": (32, 48)} | _embedder("time_in", 256)
    sizes |= {f"double_stream_modulation_{stream}.lin": (192, 32) for stream in ("img", "txt")}
    sizes["single_stream_modulation.lin"] = (96, 32)
    side = {"attn.qkv": (96, 32), "attn.proj": (32, 32), "mlp.0": (192, 32), "mlp.2": (32, 96)}
    double = {f"{stream}_{name}": size for stream in ("img", "txt") for name, size in side.items()}
    sizes |= _blocks(["double_blocks.0", "double_blocks.1"], double)
    sizes |= _blocks(["single_blocks.0", "single_blocks.1"], {"linear1": (288, 32), "linear2": (32, 128)})
    return sizes | {"final_layer.linear": (16, 32), "final_layer.adaLN_modulation.1": (64, 32)}


def _z_image_sizes():
    """As ComfyUI's checkpoint has them."""
    sizes = {"x_embedder": (32, 16), "cap_embedder.1": (32, 16)}
    sizes |= {"t_embedder.mlp.0": (1024, 256), "t_embedder.mlp.2": (32, 1024)}
    block = {"attention.qkv": (96, 32), "attention.out": (32, 32)}
    block |= {"feed_forward.w1": (85, 32), "feed_forward.w2": (32, 85), "feed_forward.w3": (85, 32)}
    sizes |= _blocks(["context_refiner.0"], block)
    sizes |= _blocks(
        ["noise_refiner.0", *(f"layers.{index}" for index in range(4))], block | {"adaLN_modulation.0": (128, 32)}
    )
    return sizes | {"final_layer.linear": (16, 32), "final_layer.adaLN_modulation.1": (32, 32)}


def _wan_sizes():
    sizes = {"time_embedding.0": (32, 256), "time_embedding.2": (32, 32), "time_projection.1": (192, 32)}
    sizes |= dict.fromkeys(["text_embedding.0", "text_embedding.2", "img_emb.proj.1", "img_emb.proj.3"], (32, 32))
    block = {f"{attention}.{letter}": (32, 32) for attention in ("self_attn", "cross_attn") for letter in "qkvo"}
    block |= {"cross_attn.k_img": (32, 32), "cross_attn.v_img": (32, 32), "ffn.0": (48, 32), "ffn.2": (32, 48)}
    return sizes | _blocks(["blocks.0", "blocks.1"], block) | {"head.head": (16, 32)}


class OnlyMatrices(dict):
    """A checkpoint that makes up the biases and norms which a converter asks for."""

    def pop(self, key, *default):
        return super().pop(key, torch.zeros(7 * FLUX_WIDTH))


def _convert_flux(checkpoint):
    """Stretches the layer that the converter cuts at the published model's sizes, and shrinks the pieces again."""
    stretch = FLUX_WIDTH // WIDTH
    for key in checkpoint:
        if "linear1" in key:
            checkpoint[key] = checkpoint[key].repeat_interleave(stretch, dim=0)
    converted = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(OnlyMatrices(checkpoint))
    for key in converted:
        if re.match(r"single_transformer_blocks\.\d\.(attn\.to_[qkv]|proj_mlp)\.weight", key):
            converted[key] = converted[key][::stretch]
    return converted


_ORIGINALS = {
    "flux": (_flux_sizes, _convert_flux),
    "klein": (_klein_sizes, single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers),
    "z-image": (_z_image_sizes, single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers),
    "wan-image": (_wan_sizes, single_file_utils.convert_wan_transformer_to_diffusers),
}
MODELS = (*_ORIGINALS, "qwen")  # Qwen-Image's original names are diffusers' own


def _converted(name, matrices):
    if name not in _ORIGINALS:
        return matrices
    _, convert = _ORIGINALS[name]
    converted = convert({f"{layer}.weight": matrix for layer, matrix in matrices.items()})
    return {key.removesuffix(".weight"): matrix for key, matrix in converted.items() if matrix.ndim == 2}


class Trained:
    """An adapter, by the original names and by diffusers', and diffusers' pipeline with that adapter merged."""

    def __init__(self, name, folder, seed=0):
        self.name = name
        self.merged = dit.load(folder)
        own_sizes = linear_sizes(self.merged.transformer)
        self.original = random_layers(_ORIGINALS[name][0]() if name in _ORIGINALS else own_sizes, seed)
        self.deltas = _converted(name, {key: layer.delta for key, layer in self.original.items()})
        assert self.deltas.keys() == own_sizes.keys()
        merge(self.merged.transformer, self.deltas)

        # Each row is marked with its layer's number, to see from which original layer one of diffusers' comes.
        layers = list(self.original.values())
        marks = {key: torch.full((len(layers[n].up), 1), n) for n, key in enumerate(self.original)}
        sources = {key: layers[int(mark[0])] for key, mark in _converted(name, marks).items()}
        ups = _converted(name, {key: layer.up for key, layer in self.original.items()})
        self.diffusers = {key: Layer(source.down, ups[key], source.alpha) for key, source in sources.items()}

    def save(self, layout, folder):
        """Returns the path that a user would name."""
        folder.mkdir(parents=True, exist_ok=True)
        if layout == "peft":
            return _save_peft(self.diffusers, folder)
        if layout == "diffusers":
            return _save_diffusers(self.diffusers, folder)
        return write(folder / "style.safetensors", _TENSORS[layout](self))


def write(path, tensors, metadata=None):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata)
    return path


def with_alpha(layers, prefix, down="lora_down", up="lora_up", separator="."):
    tensors = {}
    for name, layer in layers.items():
        key = prefix + name.replace(".", separator)
        tensors[f"{key}.{down}.weight"] = layer.down
        tensors[f"{key}.{up}.weight"] = layer.up
        tensors[f"{key}.alpha"] = torch.tensor(layer.alpha)
    return tensors


def kohya(layers, prefix="lora_unet_"):
    return with_alpha(layers, prefix, separator="_")


def without_alpha(layers, prefix, down="lora_A", up="lora_B", folded=True):
    """If `folded`, the scale is in the second matrix. That is how a trainer whose files have no alpha saves."""
    tensors = {}
    for name, layer in layers.items():
        tensors[f"{prefix}{name}.{down}.weight"] = layer.down
        tensors[f"{prefix}{name}.{up}.weight"] = layer.up * (layer.alpha / RANK) if folded else layer.up
    return tensors


# From Black Forest Labs' names to those of DiffSynth's own FLUX.1, in this order.
_DIFFSYNTH_FLUX = {
    "double_blocks": "blocks",
    "img_attn.qkv": "attn.a_to_qkv",
    "txt_attn.qkv": "attn.b_to_qkv",
    "img_attn.proj": "attn.a_to_out",
    "txt_attn.proj": "attn.b_to_out",
    "img_mod.lin": "norm1_a.linear",
    "txt_mod.lin": "norm1_b.linear",
    "img_mlp": "ff_a",
    "txt_mlp": "ff_b",
    "modulation.lin": "norm.linear",
    "linear1": "to_qkv_mlp",
    "linear2": "proj_out",
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in": "time_embedder.timestep_embedder",
    "guidance_in": "guidance_embedder.timestep_embedder",
    "vector_in": "pooled_text_embedder",
    "in_layer": "0",
    "out_layer": "2",
    "final_layer.linear": "final_proj_out",
    "final_layer.adaLN_modulation.1": "final_norm_out.linear",
}


def renamed(layers, replacements):
    result = {}
    for name, layer in layers.items():
        for old, new in replacements.items():
            name = name.replace(old, new)
        result[name] = layer
    return result


def _diffsynth(trained):
    by_model = {"flux": renamed(trained.original, _DIFFSYNTH_FLUX), "wan-image": trained.original}
    return without_alpha(by_model.get(trained.name, trained.diffusers), "", "lora_A.default", "lora_B.default")


_TENSORS = {
    "kohya": lambda trained: kohya(trained.original),
    "kohya_diffusers_names": lambda trained: kohya(trained.diffusers),  # musubi-tuner's Z-Image
    "comfyui": lambda trained: with_alpha(trained.original, "diffusion_model.", "lora_A", "lora_B"),
    "comfyui_extracted": lambda trained: with_alpha(trained.original, "diffusion_model."),
    "ai_toolkit": lambda trained: without_alpha(trained.original, "diffusion_model."),
    "diffsynth": _diffsynth,
    "onetrainer_original": lambda trained: with_alpha(trained.original, "", "lora_A", "lora_B"),
    "onetrainer_legacy": lambda trained: kohya(trained.diffusers, "lora_transformer_"),
    "onetrainer_dotted": lambda trained: with_alpha(trained.diffusers, "transformer."),
    "lycoris": lambda trained: kohya(trained.diffusers, "lycoris_"),
    "fal": lambda trained: without_alpha(trained.original, "base_model.model."),
}
LAYOUTS = ("diffusers", "peft", *_TENSORS)


def _alpha_pattern(layers, factor=1.0):
    return {f"^{re.escape(name)}": factor * layer.alpha for name, layer in layers.items()}


def _save_diffusers(layers, folder):
    options = {"transformer.r": RANK, "transformer.lora_alpha": 7, "transformer.alpha_pattern": _alpha_pattern(layers)}
    tensors = without_alpha(layers, "transformer.", folded=False)
    write(folder / "pytorch_lora_weights.safetensors", tensors, {"lora_adapter_metadata": json.dumps(options)})
    return folder


def _save_peft(layers, folder):
    """With rsLoRA, which divides alpha by the root of the rank."""
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 7, "use_rslora": True}
    config["alpha_pattern"] = _alpha_pattern(layers, RANK**-0.5)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    write(folder / "adapter_model.safetensors", without_alpha(layers, "base_model.model.", folded=False))
    return folder
