"""Qwen3-ASR is a Qwen3 language model whose prompt has the output of Qwen3-Omni's audio encoder.

It is published in two layouts. The authors' has everything under `thinker`. In transformers', the encoder's last two
linear layers are a module of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Qwen3ASRConfig, Qwen3Config
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeAudioEncoderConfig
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeAudioEncoder

from omni_backend.errors import StartError
from omni_backend.layers.causal_lm import Embedding, LMHead, load_embedding_and_head
from omni_backend.layers.loader import LayerLoader
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights, placed
from omni_backend.models.causal_lm.qwen import Qwen3ForCausalLM
from omni_backend.ops.device import Placement, upload


class SavedNames(NamedTuple):
    """Holds the names of the model's parts in a checkpoint."""

    decoder: str
    head: str
    encoder: str
    projections: tuple[str, ...] = ()  # the encoder's `proj1` and `proj2`, if they are not under its name


AUTHORS_NAMES = SavedNames(decoder="thinker.model", head="thinker.lm_head", encoder="thinker.audio_tower")
TRANSFORMERS_NAMES = SavedNames(
    decoder="model.language_model",
    head="lm_head",
    encoder="model.audio_tower",
    projections=("model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),
)
_ENCODER_SETTINGS = (
    *("num_mel_bins", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "d_model", "output_dim"),
    *("activation_function", "n_window", "n_window_infer", "downsample_hidden_size"),
)


class AsrConfig(NamedTuple):
    text: Any  # transformers' config of Qwen3
    audio: Any  # transformers' config of Qwen3-Omni's audio encoder
    names: SavedNames


def read_config(checkpoint: Checkpoint) -> AsrConfig:
    """Reads the config of a checkpoint in either layout."""
    saved = checkpoint.read_json("config.json")
    thinker = saved.get("thinker_config")
    is_classifier = any("Classification" in name for name in saved.get("architectures") or ())
    if is_classifier or (thinker or {}).get("classify_num"):
        raise StartError("model: this is Qwen3's forced aligner, which gives the times of words and no transcript")
    if thinker:
        # Its M-RoPE equals plain RoPE, since without images a token has the same position on all three axes.
        text = Qwen3Config(**_without(thinker["text_config"], "model_type", "rope_scaling"))
        audio = Qwen3OmniMoeAudioEncoderConfig(**_without(thinker["audio_config"], "model_type"))
        return AsrConfig(text, audio, AUTHORS_NAMES)
    config: Any = Qwen3ASRConfig.from_pretrained(checkpoint.folder)
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    audio = Qwen3OmniMoeAudioEncoderConfig(**{name: getattr(config.audio_config, name) for name in _ENCODER_SETTINGS})
    return AsrConfig(config.text_config, audio, TRANSFORMERS_NAMES)


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


class Qwen3ASR(Qwen3ForCausalLM):
    """Generates a transcript. Its audio encoder is transformers' own module, and only the first rank has it."""

    def __init__(self, config: AsrConfig, weights: Weights, placement: Placement) -> None:
        self._names = config.names
        super().__init__(config.text, weights, placement, config.names.decoder, has_head=True)
        aliases: dict[str, str] = {}
        for number, name in enumerate(config.names.projections, start=1):
            aliases |= {f"proj{number}.{part}": f"{name}.{part}" for part in ("weight", "bias")}
        encoder = weights.module(
            lambda: Qwen3OmniMoeAudioEncoder._from_config(config.audio), f"{config.names.encoder}.", aliases
        )
        first_rank = self.loader(weights).for_first_rank().placement
        self.audio_tower: Any = placed(encoder, first_rank.device, first_rank.dtype)

    def make_embedding_and_head(
        self, root: LayerLoader, prefix: str, has_head: bool
    ) -> tuple[Embedding, LMHead | None]:
        return load_embedding_and_head(root, prefix, self.config, has_head, head_name=self._names.head)

    def encode_audio(self, log_mel: Tensor) -> Tensor:
        """Returns the embeddings of a recording's tokens, from its spectrogram as [mel bins, frames] on the host.

        The convolutions take chunks of one second. As in transformers' Qwen3-ASR, a recording that is shorter than
        one chunk is padded too, which the encoder would not do by itself.
        """
        device = self.placement.device
        frames = log_mel.shape[1]
        chunk_frames = 2 * self.audio_tower.n_window
        padded = F.pad(log_mel, (0, -frames % chunk_frames))
        chunks = padded.unflatten(1, (-1, chunk_frames)).transpose(0, 1).contiguous()
        chunk_lengths = (frames - torch.arange(0, frames, chunk_frames)).clamp(max=chunk_frames)
        output = self.audio_tower(
            feature_lens=upload(torch.tensor([frames]), device),
            padded_feature=upload(chunks, device),
            chunk_lengths=upload(chunk_lengths, device),
        )
        return output.last_hidden_state
