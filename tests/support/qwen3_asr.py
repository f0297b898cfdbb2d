"""A small random Qwen3-ASR in both published layouts, and transformers as its reference."""

import base64
import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    Qwen2Tokenizer,
    Qwen3ASRConfig,
    Qwen3ASRFeatureExtractor,
    Qwen3ASRForConditionalGeneration,
    Qwen3ASRProcessor,
    WhisperFeatureExtractor,
)

from omni_backend.media.voice_activity import FRAME, RATE
from tests.support.sound import audio_file

MARKS = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
# It gives the same text as the published template.
TEMPLATE = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}{{ m.content[0].text }}{% endfor %}<|im_end|>\n"
    "<|im_start|>user\n<|audio_start|><|audio_pad|><|audio_end|><|im_end|>\n"
    "<|im_start|>assistant\n{{ messages[-1].content[0].text }}"
)
WORDS = "language English German None system user assistant the old house has a green door and a red roof"
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": True,
}
# The encoder attends within windows of 2 s, where the published one has 8 s.
AUDIO = {
    "num_mel_bins": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "d_model": 32,
    "output_dim": 64,
    "downsample_hidden_size": 8,
    "n_window": 50,
    "n_window_infer": 200,
}
ROPE_THETA = 100.0


def save_random_qwen3_asr(folder):
    """Writes transformers' layout."""
    tokenizer = Qwen2Tokenizer().train_new_from_iterator([WORDS], 320, show_progress=False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>", *MARKS.values()]})
    tokenizer.add_tokens(["<asr_text>"])
    tokenizer.save_pretrained(folder)
    tokenizer = Qwen2Tokenizer.from_pretrained(folder, **MARKS)
    features = Qwen3ASRFeatureExtractor(feature_size=AUDIO["num_mel_bins"])
    Qwen3ASRProcessor(features, tokenizer, TEMPLATE).save_pretrained(folder)

    ends = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    rope = {"rope_type": "default", "rope_theta": ROPE_THETA}
    config = Qwen3ASRConfig(
        text_config=TEXT | {"model_type": "qwen3", "vocab_size": len(tokenizer), "rope_parameters": rope},
        audio_config=AUDIO,
        audio_token_id=tokenizer.audio_token_id,
        eos_token_id=ends,
        pad_token_id=ends[0],
    )
    torch.manual_seed(0)
    model = Qwen3ASRForConditionalGeneration(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:  # large enough that attention is not uniform
                weight.normal_(0, 2 * weight[0].numel() ** -0.5)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.2)
        # The head shares these rows. Small ones keep the model from generating marks, or bytes that are no character.
        for token, row in enumerate(model.get_input_embeddings().weight):
            text = tokenizer.decode([token])
            if token not in ends and not (text.isascii() and text.isprintable() and not text.startswith("<")):
                row *= 0.1
    model.save_pretrained(folder)
    return folder


def save_in_authors_layout(source, folder):
    """Writes the same model with the files and names of Qwen/Qwen3-ASR-0.6B."""
    renamed = {
        "model.language_model": "thinker.model",
        "model.audio_tower": "thinker.audio_tower",
        "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
    }
    weights = {}
    for name, weight in load_file(source / "model.safetensors").items():
        old = next(prefix for prefix in renamed if name.startswith(prefix))
        weights[name.replace(old, renamed[old])] = weight
    weights["thinker.lm_head.weight"] = weights["thinker.model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")

    mrope = {"interleaved": True, "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
    text = TEXT | {"model_type": "qwen3", "vocab_size": len(weights["thinker.lm_head.weight"])}
    text |= {"rope_theta": ROPE_THETA, "rope_scaling": mrope | {"rope_type": "default", "type": "default"}}
    audio = AUDIO | {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500, "conv_chunksize": 500}
    config = {"architectures": ["Qwen3ASRForConditionalGeneration"], "model_type": "qwen3_asr"}
    config["thinker_config"] = {"model_type": "qwen3_asr", "text_config": text, "audio_config": audio}
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Qwen2Tokenizer.from_pretrained(source)
    tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    added = {token: each.__getstate__() for token, each in tokenizer.added_tokens_decoder.items()}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added, "extra_special_tokens": MARKS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    WhisperFeatureExtractor(feature_size=AUDIO["num_mel_bins"]).save_pretrained(folder)
    return folder


class StockAsr:
    def __init__(self, folder):
        self.processor = Qwen3ASRProcessor.from_pretrained(folder)
        self._model = Qwen3ASRForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def transcribe(self, samples, language=None, prompt=None):
        """Returns the greedy tokens without the end token, within our bound, and their text."""
        inputs = self.processor.apply_transcription_request(samples, language=language, prompt=prompt)
        limit = 32 + int(np.ceil(24 * len(samples) / RATE))
        generated = self._model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        tokens = generated[0, inputs.input_ids.shape[1] :].tolist()
        tokens = [token for token in tokens if token not in self._model.config.eos_token_id]
        return tokens, self.processor.decode(tokens, return_format="transcription_only")

    @torch.no_grad()
    def first_logits(self, samples):
        inputs = self.processor.apply_transcription_request(samples)
        inputs.pop("num_audio_tokens", None)
        return self._model(**inputs).logits[0, -1]


def noise(seconds, seed=0):
    """Returns noise whose loudness changes, so that the frames of its spectrogram differ."""
    rng = np.random.default_rng(seed)
    count = int(seconds * RATE)
    loudness = np.repeat(rng.uniform(0.05, 0.5, count // 800 + 1), 800)[:count]
    return (loudness * rng.uniform(-1, 1, count)).astype(np.float32)


def any_sound_is_speech(samples):
    """Stands in for the voice activity detector, which would skip noise."""
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    return frames.any(axis=1).astype(np.float32)


def submit(pipeline, samples, **options):
    tensors = {"audio": [base64.b64encode(audio_file(samples, subtype="FLOAT"))], "text_input": []}
    return pipeline.submit("", tensors=tensors, **{"transcribe": True, "timestamps": "segment", **options})


def tokens_of(result):
    return [token for segment in result.stats["segments"] for token in segment["tokens"]]
