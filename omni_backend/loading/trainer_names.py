"""Translates the names that trainers give to a denoiser's layers into diffusers' names.

Most trainers use the module names of a model's original code. Each table maps such a name to diffusers' layer. A fused
layer maps to several, joined by " + ", in the order of its outputs.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Names = dict[str, str]

_IMAGE_QKV = "attn.to_q + attn.to_k + attn.to_v"
_TEXT_QKV = "attn.add_q_proj + attn.add_k_proj + attn.add_v_proj"


def trainer_names(model: nn.Module) -> dict[str, list[str]]:
    """Returns diffusers' layers for each name that a trainer may use. A model may lack some of those layers."""
    table = _TABLES.get(type(model).__name__)
    if table is None:
        return {}
    return {saved: own.split(" + ") for saved, own in table(model).items()}


def _under(saved_prefix: str, own_prefix: str, names: Mapping[str, str]) -> Names:
    prefixed = {}
    for saved, own in names.items():
        prefixed[f"{saved_prefix}.{saved}"] = " + ".join(f"{own_prefix}.{layer}" for layer in own.split(" + "))
    return prefixed


def _in_blocks(model: nn.Module, saved_list: str, own_list: str, names: Mapping[str, str]) -> Names:
    """Repeats the names of one block's layers for each block in a list."""
    repeated: Names = {}
    for number in range(len(getattr(model, own_list))):
        repeated |= _under(f"{saved_list}.{number}", f"{own_list}.{number}", names)
    return repeated


# Black Forest Labs' names, which kohya, ComfyUI and ai-toolkit use for FLUX.1 and FLUX.2.
_BFL_EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
_BFL_OUTER = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_BFL_ATTENTION = {
    "img_attn.qkv": _IMAGE_QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": _TEXT_QKV,
    "txt_attn.proj": "attn.to_add_out",
}


def _flux(model: nn.Module) -> Names:
    double = _BFL_ATTENTION | {
        "img_mod.lin": "norm1.linear",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mod.lin": "norm1_context.linear",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
    }
    single = {
        "linear1": f"{_IMAGE_QKV} + proj_mlp",
        "linear2": "proj_out",
        "modulation.lin": "norm.linear",
    }
    names = dict(_BFL_OUTER)
    names |= _under("time_in", "time_text_embed.timestep_embedder", _BFL_EMBEDDER)
    names |= _under("guidance_in", "time_text_embed.guidance_embedder", _BFL_EMBEDDER)
    names |= _under("vector_in", "time_text_embed.text_embedder", _BFL_EMBEDDER)
    names |= _in_blocks(model, "double_blocks", "transformer_blocks", double)
    names |= _in_blocks(model, "single_blocks", "single_transformer_blocks", single)
    return names | _flux_of_diffsynth(model) | _flux_of_xlabs(model)


def _flux_of_diffsynth(model: nn.Module) -> Names:
    embedder = {"0": "linear_1", "2": "linear_2"}
    double = {
        "attn.a_to_qkv": _IMAGE_QKV,
        "attn.a_to_out": "attn.to_out.0",
        "attn.b_to_qkv": _TEXT_QKV,
        "attn.b_to_out": "attn.to_add_out",
        "norm1_a.linear": "norm1.linear",
        "norm1_b.linear": "norm1_context.linear",
        "ff_a.0": "ff.net.0.proj",
        "ff_a.2": "ff.net.2",
        "ff_b.0": "ff_context.net.0.proj",
        "ff_b.2": "ff_context.net.2",
    }
    single = {
        "to_qkv_mlp": f"{_IMAGE_QKV} + proj_mlp",
        "proj_out": "proj_out",
        "norm.linear": "norm.linear",
    }
    names = {"final_norm_out.linear": "norm_out.linear", "final_proj_out": "proj_out"}
    names |= _under("time_embedder.timestep_embedder", "time_text_embed.timestep_embedder", embedder)
    names |= _under("guidance_embedder.timestep_embedder", "time_text_embed.guidance_embedder", embedder)
    names |= _under("pooled_text_embedder", "time_text_embed.text_embedder", embedder)
    names |= _in_blocks(model, "blocks", "transformer_blocks", double)
    names |= _in_blocks(model, "single_blocks", "single_transformer_blocks", single)
    return names


def _flux_of_xlabs(model: nn.Module) -> Names:
    double = {
        "processor.qkv_lora1": _IMAGE_QKV,
        "processor.proj_lora1": "attn.to_out.0",
        "processor.qkv_lora2": _TEXT_QKV,
        "processor.proj_lora2": "attn.to_add_out",
    }
    single = {"processor.qkv_lora": _IMAGE_QKV, "processor.proj_lora": "proj_out"}
    names = _in_blocks(model, "double_blocks", "transformer_blocks", double)
    names |= _in_blocks(model, "single_blocks", "single_transformer_blocks", single)
    return names


def _flux2(model: nn.Module) -> Names:
    double = _BFL_ATTENTION | {
        "img_mlp.0": "ff.linear_in",
        "img_mlp.2": "ff.linear_out",
        "txt_mlp.0": "ff_context.linear_in",
        "txt_mlp.2": "ff_context.linear_out",
    }
    single = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
    names = _BFL_OUTER | {
        "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
        "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
        "single_stream_modulation.lin": "single_stream_modulation.linear",
    }
    names |= _under("time_in", "time_guidance_embed.timestep_embedder", _BFL_EMBEDDER)
    names |= _under("guidance_in", "time_guidance_embed.guidance_embedder", _BFL_EMBEDDER)
    names |= _in_blocks(model, "double_blocks", "transformer_blocks", double)
    names |= _in_blocks(model, "single_blocks", "single_transformer_blocks", single)
    return names


def _z_image(model: nn.Module) -> Names:
    """Returns ComfyUI's names. The original ones are diffusers' own."""
    block = {
        "attention.qkv": "attention.to_q + attention.to_k + attention.to_v",
        "attention.out": "attention.to_out.0",
    }
    names = {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    }
    for blocks in ("context_refiner", "noise_refiner", "layers"):
        names |= _in_blocks(model, blocks, blocks, block)
    return names


def _wan(model: nn.Module) -> Names:
    attention = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "k_img": "add_k_proj", "v_img": "add_v_proj"}
    attention |= {"norm_q": "norm_q", "norm_k": "norm_k", "norm_k_img": "norm_added_k"}
    block = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2"}
    block |= _under("self_attn", "attn1", attention)
    block |= _under("cross_attn", "attn2", attention)
    outer = {
        "time_embedding.0": "condition_embedder.time_embedder.linear_1",
        "time_embedding.2": "condition_embedder.time_embedder.linear_2",
        "time_projection.1": "condition_embedder.time_proj",
        "text_embedding.0": "condition_embedder.text_embedder.linear_1",
        "text_embedding.2": "condition_embedder.text_embedder.linear_2",
        "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
        "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
        "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
        "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
        "head.head": "proj_out",
    }
    return outer | _in_blocks(model, "blocks", "blocks", block)


def _sd3(model: nn.Module) -> Names:
    block = {
        "x_block.attn.qkv": _IMAGE_QKV,
        "x_block.attn.proj": "attn.to_out.0",
        "x_block.attn2.qkv": "attn2.to_q + attn2.to_k + attn2.to_v",
        "x_block.attn2.proj": "attn2.to_out.0",
        "x_block.adaLN_modulation.1": "norm1.linear",
        "x_block.mlp.fc1": "ff.net.0.proj",
        "x_block.mlp.fc2": "ff.net.2",
        "context_block.attn.qkv": _TEXT_QKV,
        "context_block.attn.proj": "attn.to_add_out",
        "context_block.adaLN_modulation.1": "norm1_context.linear",
        "context_block.mlp.fc1": "ff_context.net.0.proj",
        "context_block.mlp.fc2": "ff_context.net.2",
    }
    outer = {
        "x_embedder.proj": "pos_embed.proj",
        "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
        "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
        "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
        "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
        "final_layer.linear": "proj_out",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
    }
    return outer | _in_blocks(model, "joint_blocks", "transformer_blocks", block)


def _unet(model: Any) -> Names:
    """Returns the names of Stability's UNet, which numbers its blocks through all resolutions."""
    names = {
        "input_blocks.0.0": "conv_in",
        "time_embed.0": "time_embedding.linear_1",
        "time_embed.2": "time_embedding.linear_2",
        "label_emb.0.0": "add_embedding.linear_1",
        "label_emb.0.2": "add_embedding.linear_2",
        "out.2": "conv_out",
    }
    number = 1
    for level, block in enumerate(model.down_blocks):
        for index in range(len(block.resnets)):
            names |= _unet_block(model, f"input_blocks.{number}", f"down_blocks.{level}", index)
            number += 1
        names[f"input_blocks.{number}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
        number += 1
    names |= _unet_block(model, "middle_block", "mid_block", 0)
    names |= _under("middle_block.2", "mid_block.resnets.1", _UNET_RESNET)
    number = 0
    for level, block in enumerate(model.up_blocks):
        for index in range(len(block.resnets)):
            names |= _unet_block(model, f"output_blocks.{number}", f"up_blocks.{level}", index)
            number += 1
        position = 2 if hasattr(block, "attentions") else 1
        names[f"output_blocks.{number - 1}.{position}.conv"] = f"up_blocks.{level}.upsamplers.0.conv"
    return names


_UNET_RESNET = {
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}


def _unet_block(model: nn.Module, saved: str, own: str, index: int) -> Names:
    """Names a residual block and the attention after it. Inside the attention, the names are diffusers' own."""
    names = _under(f"{saved}.0", f"{own}.resnets.{index}", _UNET_RESNET)
    attention = f"{own}.attentions.{index}"
    for layer, _ in model.named_modules():
        if layer.startswith(f"{attention}."):
            names[f"{saved}.1{layer.removeprefix(attention)}"] = layer
    return names


_TABLES: dict[str, Callable[[Any], Names]] = {
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux2,
    "SD3Transformer2DModel": _sd3,
    "UNet2DConditionModel": _unet,
    "WanTransformer3DModel": _wan,
    "ZImageTransformer2DModel": _z_image,
}
