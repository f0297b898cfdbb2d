"""The blocks' sizes in the published models."""

from omni_backend.layers.block import Shape

from omni_backend.layers import kernel_check

# Their layers' number does not matter. An expert's size stands for the MLP's.
PUBLISHED = {
    "OmniGen, Phi-3": Shape(1, 3072, 8192, 32, 32, 96, 1e-5),
    "BAGEL": Shape(1, 3584, 18944, 28, 4, 128, 1e-6, qk_norm=True, branched=True),
    "Cosmos3-Nano, Qwen3-8B": Shape(1, 4096, 12288, 32, 8, 128, 1e-6, qk_norm=True),
    "SenseNova-U1": Shape(1, 4096, 12288, 32, 8, 128, 1e-6, qk_norm=True, qk_norm_groups=2),
    "HunyuanImage-3": Shape(1, 4096, 3072, 32, 8, 128, 1e-5, qk_norm=True, norm_after_rope=True),
    "Qwen3-30B-A3B, Qwen3-Omni's thinker": Shape(1, 2048, 768, 32, 4, 128, 1e-6, qk_norm=True, experts=128, top_k=8),
    "Qwen3-Omni's talker": Shape(1, 1024, 384, 16, 2, 128, 1e-6, qk_norm=True),
    "Phi-4-mini": Shape(1, 3072, 8192, 24, 8, 128, 1e-5, rotary_dim=96),
    "SmolLM2-135M": Shape(1, 576, 1536, 9, 3, 64, 1e-5),
}
# With whether their norms are a sandwich.
DIFFUSION = {
    "FLUX, Qwen-Image": (Shape(1, 3072, 9216, 24, 24, 128, 1e-6, qk_norm=True, branched=True), False),
    "Z-Image": (Shape(1, 3840, 10240, 30, 30, 128, 1e-5, qk_norm=True), True),
    "Wan 14B": (Shape(1, 5120, 13824, 40, 40, 128, 1e-6), False),
}


def uses_of(shape):
    """With experts also in fp8, as Qwen publishes them."""
    uses = kernel_check.Uses({shape.intermediate_size}, vocabularies={151_936})
    if shape.experts:
        uses.experts = {(shape.intermediate_size, 0, 0, True), (shape.intermediate_size, 128, 128, True)}
        uses.scaled = {(shape.hidden_size, shape.heads * shape.head_dim, 128, False)}
    return uses


def check_diffusion(model, placement):
    shape, sandwich = DIFFUSION[model]
    uses = kernel_check.Uses({shape.intermediate_size}, modulations={sandwich})
    return kernel_check.check_kernels(shape, placement, 16, uses)
