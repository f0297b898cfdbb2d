"""The layers between latents and tokens. The modules' names are the checkpoint's."""

from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.models.hunyuan_image3.settings import Settings

NORM_GROUPS = 32
SINUSOID_CHANNELS = 256
DEFAULT_INNER_CHANNELS = 1024


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel_size=3, padding=1)


def _normed_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(NORM_GROUPS, inputs), nn.SiLU(), _conv(inputs, outputs))


class _TimeEmbedding(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(SINUSOID_CHANNELS, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size)
        )

    def forward(self, time: Tensor) -> Tensor:
        sinusoids = get_timestep_embedding(time, SINUSOID_CHANNELS, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self.mlp(sinusoids.to(next(self.parameters()).dtype))


class _ResidualBlock(nn.Module):
    """A U-Net's block, whose second norm is scaled and shifted by the time's embedding."""

    def __init__(self, inputs: int, outputs: int, time_channels: int) -> None:
        super().__init__()
        self.in_layers = _normed_conv(inputs, outputs)
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time_channels, 2 * outputs))
        self.out_layers = nn.ModuleDict({"0": nn.GroupNorm(NORM_GROUPS, outputs), "3": _conv(outputs, outputs)})
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, kernel_size=1)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        norm, conv = self.out_layers.values()
        scale, shift = self.emb_layers(time_embedding)[..., None, None].chunk(2, dim=1)
        modulated = shift.addcmul(norm(self.in_layers(x)), 1 + scale)
        return self.skip_connection(x) + conv(F.silu(modulated))


class _LatentsToTokens(nn.Module):
    def __init__(self, latent_channels: int, inner_channels: int, hidden_size: int) -> None:
        super().__init__()
        block = _ResidualBlock(inner_channels, hidden_size, time_channels=hidden_size)
        self.model = nn.ModuleList([_conv(latent_channels, inner_channels), block])

    def forward(self, latents: Tensor, time_embedding: Tensor) -> Tensor:
        conv, block = self.model
        return block(conv(latents), time_embedding)


class _TokensToLatents(nn.Module):
    def __init__(self, latent_channels: int, inner_channels: int, hidden_size: int) -> None:
        super().__init__()
        block = _ResidualBlock(hidden_size, inner_channels, time_channels=hidden_size)
        self.model = nn.ModuleList([block, _normed_conv(inner_channels, latent_channels)])

    def forward(self, hidden: Tensor, time_embedding: Tensor) -> Tensor:
        block, conv = self.model
        return conv(block(hidden, time_embedding))


class Patches(nn.Module):
    """Turns latents into tokens and back. A `time` has one number, from 1000 for noise to 0 for a clean image."""

    def __init__(self, settings: Settings, denoises: bool) -> None:
        super().__init__()
        hidden_size = settings.hidden_size
        latent_channels = settings.vae["latent_channels"]
        inner_channels = settings.model.get("patch_embed_hidden_dim", DEFAULT_INNER_CHANNELS)
        self.timestep_emb = _TimeEmbedding(hidden_size)
        self.time_embed = _TimeEmbedding(hidden_size)
        self.patch_embed = _LatentsToTokens(latent_channels, inner_channels, hidden_size)
        if denoises:
            self.time_embed_2 = _TimeEmbedding(hidden_size)
            self.final_layer = _TokensToLatents(latent_channels, inner_channels, hidden_size)

    def time_token(self, time: Tensor) -> Tensor:
        """Returns the embedding of the token before an image, as [1, hidden_size]."""
        return self.timestep_emb(time)

    def to_tokens(self, latents: Tensor, time: Tensor) -> Tensor:
        """Turns [channels, height, width] into [tokens, hidden_size]."""
        return self.patch_embed(latents[None], self.time_embed(time))[0].flatten(1).T

    def to_latents(self, hidden: Tensor, time: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Turns [sequences, tokens, hidden_size] into [sequences, channels, *grid]."""
        return self.final_layer(hidden.mT.unflatten(2, grid), self.time_embed_2(time))
