"""Writes Qwen3-TTS checkpoints without weights, in a published model's size or in a small one.

The sizes were taken from copies of the published configs. The tokenizer is a stand-in in the published format.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from omni_backend.bench.published import decoder_sizes, write_configs
from omni_backend.plan.prompts import WORDS

SAMPLE_RATE = 24000
FRAME_SAMPLES = 1920
SMALL_CODES = 64
SMALL_GROUPS = 4
SPECIAL_CODES = 1024

# The special codes follow the audio codes. These are their ids in the published models, which have 2048 audio codes.
_MARKS = {
    "codec_pad_id": 2148,
    "codec_bos_id": 2149,
    "codec_eos_token_id": 2150,
    "codec_think_id": 2154,
    "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156,
    "codec_think_eos_id": 2157,
}
_LANGUAGES = {
    "chinese": 2055,
    "english": 2050,
    "german": 2053,
    "italian": 2070,
    "portuguese": 2071,
    "spanish": 2054,
    "japanese": 2058,
    "korean": 2064,
    "french": 2061,
    "russian": 2069,
}
_DIALECTS = {"beijing_dialect": 2074, "sichuan_dialect": 2062}
_SPEAKERS = {
    "serena": 3066,
    "vivian": 3065,
    "uncle_fu": 3010,
    "ryan": 3061,
    "aiden": 2861,
    "ono_anna": 2873,
    "sohee": 2864,
    "eric": 2875,
    "dylan": 2878,
}
_SPEAKER_DIALECTS = {"eric": "sichuan_dialect", "dylan": "beijing_dialect"}
_CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>")
_GENERATION = {
    "do_sample": True,
    "repetition_penalty": 1.05,
    "temperature": 0.9,
    "top_p": 1.0,
    "top_k": 50,
    "subtalker_dosample": True,
    "subtalker_temperature": 0.9,
    "subtalker_top_p": 1.0,
    "subtalker_top_k": 50,
    "max_new_tokens": 8192,
}
_FEATURES = {
    "feature_extractor_type": "EncodecFeatureExtractor",
    "feature_size": 1,
    "padding_side": "right",
    "padding_value": 0.0,
    "return_attention_mask": True,
    "sampling_rate": SAMPLE_RATE,
}


def qwen3_tts(folder: Path, small: bool = False, *, kind: str = "custom_voice", size: str = "1b7") -> Path:
    """Writes the configs of Qwen/Qwen3-TTS-12Hz-*.

    `kind` is `custom_voice`, `voice_design` or `base`, and `size` is `0b6` or `1b7`.
    """
    token_ids = _write_tokenizer(folder)
    talker = _talker(small, kind, size)
    talker["text_vocab_size"] = len(token_ids) if small else 151936
    config = {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": size,
        "tts_model_type": kind,
        "assistant_token_id": token_ids["assistant"],
        "im_start_token_id": token_ids["<|im_start|>"],
        "im_end_token_id": token_ids["<|im_end|>"],
        "tts_pad_token_id": token_ids["<tts_pad>"],
        "tts_bos_token_id": token_ids["<tts_text_bos>"],
        "tts_eos_token_id": token_ids["<tts_text_eod>"],
        "talker_config": talker,
        "transformers_version": "4.57.3",
    }
    if kind == "base":
        speaker_encoder = {"enc_dim": talker["hidden_size"], "sample_rate": SAMPLE_RATE}
        if small:
            speaker_encoder |= {"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8, "enc_se_channels": 8}
        config["speaker_encoder_config"] = speaker_encoder
    configs: dict[str, dict[str, Any]] = {
        "config.json": config,
        "generation_config.json": _GENERATION,
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
        "speech_tokenizer/config.json": _speech_tokenizer(small),
        "speech_tokenizer/preprocessor_config.json": _FEATURES,
    }
    return write_configs(folder, configs)


def _write_tokenizer(folder: Path) -> dict[str, int]:
    """Writes a byte-level BPE with a token for each of the benchmarks' words, and returns its vocabulary."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = [" " + " ".join(WORDS), "assistant", "user", "\n\n", "...", "don't", "你好", "世界", "café"]
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    bpe.train_from_iterator(texts, trainer)
    folder.mkdir(parents=True, exist_ok=True)
    bpe.model.save(str(folder))
    bpe.add_special_tokens(list(_CONTROL_TOKENS))
    added = {
        bpe.token_to_id(token): {"content": token, "normalized": False, "special": True} for token in _CONTROL_TOKENS
    }
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": added,
        "additional_special_tokens": _CONTROL_TOKENS[1:],
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return bpe.get_vocab()


def _transformer(*, layers: int, width: int, inner: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    sizes = decoder_sizes(small=False, layers=layers, width=width, inner=inner, heads=heads, kv_heads=kv_heads)
    return sizes | {"head_dim": head_dim}


def _talker(small: bool, kind: str, size: str) -> dict[str, Any]:
    scale = 2 if size == "1b7" else 1
    shared: dict[str, Any]
    if small:
        codes = SMALL_CODES
        shared = {"num_code_groups": SMALL_GROUPS, "rope_theta": 100}
        talker = _transformer(layers=2, width=32 * scale, inner=64, heads=4, kv_heads=2, head_dim=16)
        predictor = _transformer(layers=1, width=32, inner=64, heads=4, kv_heads=2, head_dim=16)
    else:
        codes = 2048
        shared = {"num_code_groups": 16, "rope_theta": 1000000}
        talker = _transformer(layers=28, width=1024 * scale, inner=3072 * scale, heads=16, kv_heads=8, head_dim=128)
        predictor = _transformer(layers=5, width=1024, inner=3072, heads=16, kv_heads=8, head_dim=128)
    shared |= {"rms_norm_eps": 1e-6, "hidden_act": "silu", "attention_bias": False, "sliding_window": None}

    def renumbered(ids: dict[str, int]) -> dict[str, int]:
        return {name: code - 2048 + codes for name, code in ids.items()}

    speakers = _SPEAKERS if kind == "custom_voice" else {}
    dialects = _DIALECTS if kind == "custom_voice" else {}
    sections = [4, 2, 2] if small else [24, 20, 20]
    return {
        "model_type": "qwen3_tts_talker",
        **talker,
        **shared,
        **renumbered(_MARKS),
        "vocab_size": codes + SPECIAL_CODES,
        "text_hidden_size": 48 if small else 2048,
        "max_position_embeddings": 32768,
        "rope_scaling": {"interleaved": True, "mrope_section": sections, "rope_type": "default", "type": "default"},
        "codec_language_id": renumbered(_LANGUAGES | dialects),
        "spk_id": renumbered(speakers),
        "spk_is_dialect": {name: _SPEAKER_DIALECTS.get(name, False) for name in speakers},
        "code_predictor_config": {
            "model_type": "qwen3_tts_talker_code_predictor",
            **predictor,
            **shared,
            "vocab_size": codes,
            "max_position_embeddings": 65536,
            "rope_scaling": None,
        },
    }


def _speech_tokenizer(small: bool) -> dict[str, Any]:
    groups = SMALL_GROUPS if small else 16
    if small:
        encoder = _transformer(layers=1, width=16, inner=32, heads=2, kv_heads=2, head_dim=8)
        encoder |= {"num_filters": 4, "codebook_size": SMALL_CODES, "codebook_dim": 8, "sliding_window": 10}
        decoder = _transformer(layers=2, width=16, inner=32, heads=2, kv_heads=2, head_dim=16)
        decoder |= {"codebook_size": SMALL_CODES, "codebook_dim": 16, "latent_dim": 32, "decoder_dim": 32}
    else:
        encoder = _transformer(layers=8, width=512, inner=2048, heads=8, kv_heads=8, head_dim=64)
        encoder |= {"num_filters": 64, "codebook_size": 2048, "codebook_dim": 256, "sliding_window": 250}
        decoder = _transformer(layers=8, width=512, inner=1024, heads=16, kv_heads=16, head_dim=64)
        decoder |= {"codebook_size": 2048, "codebook_dim": 512, "latent_dim": 1024, "decoder_dim": 1536}
    shared = {"max_position_embeddings": 8000, "num_semantic_quantizers": 1, "rope_theta": 10000}
    return {
        "architectures": ["Qwen3TTSTokenizerV2Model"],
        "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": groups,
        "input_sample_rate": SAMPLE_RATE,
        "output_sample_rate": SAMPLE_RATE,
        "decode_upsample_rate": FRAME_SAMPLES,
        "encode_downsample_rate": FRAME_SAMPLES,
        "encoder_config": {
            **encoder,
            **shared,
            "_frame_rate": 12.5,
            "num_quantizers": 2 * groups,
            "upsampling_ratios": [8, 6, 5, 4],
            "upsample_groups": encoder["hidden_size"],
            "vector_quantization_hidden_dimension": encoder["codebook_dim"],
        },
        "decoder_config": {
            **decoder,
            **shared,
            "num_quantizers": groups,
            "rms_norm_eps": 1e-5,
            "sliding_window": 4 if small else 72,
            "upsample_rates": [8, 5, 4, 3],
            "upsampling_ratios": [2, 2],
        },
        "transformers_version": "4.57.3",
    }
