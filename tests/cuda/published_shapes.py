"""The sizes at which the published models call the kernels."""

from dataclasses import replace

import torch
from torch.nn import functional as F

from omni_backend.layers.kernel_check import check_kernels
from omni_backend.layers.kernel_uses import (
    AttentionUse,
    DeltaNetUse,
    ExpertsUse,
    GroupedLinearUse,
    KernelUses,
    ModulationUse,
    RopeUse,
    ScaledLinearUse,
    SigmoidGateUse,
    StreamingConvUse,
)
from omni_backend.ops.grouped import MXFP4, Codes, GroupFormat
from omni_backend.ops.plain import ClampedSwiGLU, gelu_tanh

BLOCK_SIZE = 16
FP8_BLOCK = 128
AWQ = GroupFormat(Codes.INT4, 128, torch.float16, has_zeros=True)
GPTQ_INT8 = GroupFormat(Codes.INT8, 128, torch.float16)
INT4 = GroupFormat(Codes.INT4, 32, torch.bfloat16)  # what the setting `quantization` rounds to
GPT_OSS_SWIGLU = ClampedSwiGLU(alpha=1.702, limit=7.0)


def language_model(hidden_size, inner_size, heads, kv_heads, head_dim, activation=F.silu, **rope):
    """`inner_size` is that of the MLP, or of one expert."""
    return KernelUses(
        rms_norms={hidden_size},
        ropes={RopeUse(heads, kv_heads, head_dim, **{"pairs": head_dim // 2} | rope)},
        attentions={AttentionUse(heads, kv_heads, head_dim)},
        activations={(inner_size, activation)},
        vocabularies={151_936},
    )


def diffusion_transformer(hidden_size, inner_size, heads, sandwich=False, **rope):
    return KernelUses(
        modulations={ModulationUse(hidden_size, sandwich)},
        ropes={RopeUse(heads, heads, head_dim=128, pairs=64, **rope)},
        joint_attentions={AttentionUse(heads, heads, head_dim=128)},
        activations={(inner_size, F.silu)},
    )


QWEN3_EXPERTS = ExpertsUse(2048, 768, experts=128, top_k=8, normalised=True, activation=F.silu)
GPT_OSS_EXPERTS = ExpertsUse(2880, 2880, 128, top_k=4, normalised=True, activation=GPT_OSS_SWIGLU, has_biases=True)
PUBLISHED = {
    "OmniGen, Phi-3": language_model(3072, 8192, 32, 32, 96),
    "BAGEL": language_model(3584, 18944, 28, 4, 128, norm_groups=1),
    "Cosmos3-Nano, Qwen3-8B": language_model(4096, 12288, 32, 8, 128, norm_groups=1),
    "SenseNova-U1": language_model(4096, 12288, 32, 8, 128, norm_groups=2),
    "HunyuanImage-3": language_model(4096, 3072, 32, 8, 128, norm_groups=1, norm_after_rope=True),
    "Qwen3-30B-A3B, Qwen3-Omni's thinker": replace(  # also in fp8, as Qwen publishes it
        language_model(2048, 768, 32, 4, 128, norm_groups=1),
        experts={QWEN3_EXPERTS, QWEN3_EXPERTS._replace(gate_up_scale_width=FP8_BLOCK, down_scale_width=FP8_BLOCK)},
        scaled_linears={ScaledLinearUse(2048, 32 * 128, FP8_BLOCK, has_bias=False)},
    ),
    "Qwen3-30B-A3B in 4 and 8 bits": replace(
        language_model(2048, 768, 32, 4, 128, norm_groups=1),
        experts={QWEN3_EXPERTS._replace(gate_up_format=AWQ._replace(has_order=True), down_format=AWQ)},
        grouped_linears={GroupedLinearUse(2048, 32 * 128, form, has_bias=False) for form in (AWQ, GPTQ_INT8, INT4)},
    ),
    "Qwen3-Omni's talker": language_model(1024, 384, 16, 2, 128, norm_groups=1),
    "Phi-4-mini": language_model(3072, 8192, 24, 8, 128, pairs=48),
    "SmolLM2-135M": language_model(576, 1536, 9, 3, 64),
    "Gemma 3 27B": replace(
        language_model(5376, 21504, 32, 16, 128, gelu_tanh, norm_groups=1),
        norm_dtypes={torch.float32},
        attentions={AttentionUse(32, 16, 128, scale=168**-0.5)},
        vocabularies={262_208},
    ),
    "Gemma 2 9B, for its soft cap and Gemma 3 4B's head size": replace(
        language_model(3584, 14336, 16, 8, 256, gelu_tanh), attentions={AttentionUse(16, 8, 256, soft_cap=50.0)}
    ),
    "Qwen3.5-9B, and the shared expert's gate of Qwen3.5-35B-A3B": replace(
        language_model(4096, 12288, 16, 4, 256, pairs=32, norm_groups=1),
        norm_dtypes={torch.float32},
        delta_nets={DeltaNetUse(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)},
        gated_norms={128},
        sigmoid_gates={
            SigmoidGateUse(4096, gate_width=4096, adds=False),
            SigmoidGateUse(2048, gate_width=1, adds=True),
        },
        vocabularies={248_320},
    ),
    "gpt-oss-120b": replace(
        language_model(2880, 2880, 64, 8, 64, GPT_OSS_SWIGLU),
        attentions={AttentionUse(64, 8, 64, has_sinks=True)},
        experts={GPT_OSS_EXPERTS, GPT_OSS_EXPERTS._replace(gate_up_format=MXFP4, down_format=MXFP4)},
        vocabularies={201_088},
    ),
}
CODECS = {
    "Qwen3-TTS's codec, with one convolution of each block size": KernelUses(
        rms_norms={512},
        ropes={RopeUse(heads=16, kv_heads=16, head_dim=64, pairs=32)},
        streaming_convs={
            StreamingConvUse(channels=1024, outputs=1536, taps=7, dilation=1, has_snake=False),
            StreamingConvUse(channels=192, outputs=192, taps=1, dilation=1, has_snake=True),
            StreamingConvUse(channels=96, outputs=96, taps=7, dilation=9, has_snake=True),
            StreamingConvUse(channels=96, outputs=1, taps=7, dilation=1, has_snake=True),
        },
    ),
}
DIFFUSION = {
    "FLUX, Qwen-Image": diffusion_transformer(3072, 9216, 24, norm_groups=1),
    "Z-Image": diffusion_transformer(3840, 10240, 30, sandwich=True, norm_groups=1),
    "Wan 14B": diffusion_transformer(5120, 13824, 40),
}


def check(uses, placement):
    """Returns what is wrong with each kernel at these sizes, or None."""
    (rope,) = uses.ropes
    uses = replace(uses, norm_dtypes=uses.norm_dtypes or {placement.dtype})
    return check_kernels(uses, placement, BLOCK_SIZE, rope.head_dim)
