"""A small random Qwen3-Omni in the published layout, and transformers as its reference."""

import json

import torch
from transformers import AutoTokenizer, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

from omni_backend.config.settings import DEFAULT_MODEL

MARKS = {
    "image_token": "<|image_pad|>",
    "audio_token": "<|audio_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif p.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif p.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CODES = 48
GROUPS = 4
VOICES = {"chelsie": CODES + 20, "ethan": CODES + 21, "aiden": CODES + 22}


def save_random_qwen(folder, vocabulary=DEFAULT_MODEL):
    small = AutoTokenizer.from_pretrained(vocabulary).train_new_from_iterator(["a red cat on the old tree"], 300)
    small.add_tokens(["user", "assistant"])
    small.add_special_tokens({"extra_special_tokens": [*MARKS.values(), "<tts_pad>", "<tts_bos>", "<tts_eos>"]})
    small.chat_template = None
    small.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_special_tokens": MARKS}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    preprocessor = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 32,
        "sampling_rate": 16000,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 8,
        "merge_size": 2,
        "min_pixels": 256,
        "max_pixels": 16384,
        "processor_class": "Qwen3OmniMoeProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))

    token = small.convert_tokens_to_ids
    media = {f"{kind}_token_id": token(MARKS[f"{kind}_token"]) for kind in ("image", "audio", "video")}
    media |= {"vision_start_token_id": token("<|vision_start|>"), "audio_start_token_id": token("<|audio_start|>")}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    blocks = heads | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "rope_parameters": rope}
    audio = {"num_mel_bins": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}
    specials = ["eos_token", "nothink", "think_bos", "think_eos", "pad", "bos"]
    config = Qwen3OmniMoeConfig(
        thinker_config={
            "text_config": blocks | {"vocab_size": len(small), "hidden_size": 96, "num_hidden_layers": 4},
            "audio_config": audio | {"d_model": 32, "output_dim": 96, "downsample_hidden_size": 8},
            "vision_config": vision | {"patch_size": 8, "out_hidden_size": 96, "deepstack_visual_indexes": [0, 1]},
            **media,
        },
        talker_config={
            "text_config": blocks
            | {"vocab_size": CODES + 1024, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
            | {"shared_expert_intermediate_size": 32},
            "code_predictor_config": heads
            | {"vocab_size": CODES, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
            | {"num_code_groups": GROUPS},
            "num_code_groups": GROUPS,
            "thinker_hidden_size": 96,
            "accept_hidden_layer": 3,
            "speaker_id": VOICES,
            **{f"codec_{name}_id": CODES + index for index, name in enumerate(specials)},
            "spatial_merge_size": 2,
            **media,
        },
        code2wav_config={
            "codebook_size": CODES,
            "num_quantizers": GROUPS,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "sliding_window": 4,
            "decoder_dim": 32,
        },
        **{f"{name}_token_id": token(f"<|{name}|>") for name in ("im_start", "im_end")},
        **{f"tts_{name}_token_id": token(f"<tts_{name}>") for name in ("pad", "bos", "eos")},
        **{f"{name}_token_id": token(name) for name in ("user", "assistant")},
    )
    torch.manual_seed(0)
    model = Qwen3OmniMoeForConditionalGeneration(config)
    with torch.no_grad():  # fresh weights are too small for a wrong position, mask or context to show
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
            else:
                inputs = weight.shape[-1] if "experts" in name else weight[0].numel()
                gain = 0.6 if name.startswith("code2wav.decoder") else 1.5
                weight.normal_(0, 1 if "embed" in name and weight.ndim == 2 else gain / inputs**0.5)
        model.code2wav.decoder[-1].conv.weight *= 0.3
        model.code2wav.decoder[-1].conv.bias.zero_()
        model.talker.codec_head.weight[CODES] *= 0.7  # so that it ends by itself, but seldom at once
        model.thinker.lm_head.weight[[token(mark) for mark in MARKS.values()]] = 0
    model.save_pretrained(folder)
    return folder


class StockQwen:
    def __init__(self, folder):
        from transformers import Qwen2VLImageProcessorPil, Qwen3OmniMoeProcessor  # that needs torchvision

        self.model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.processor = Qwen3OmniMoeProcessor.from_pretrained(folder)
        self.processor.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self.model.code2wav.chunked_decode = self._decode_whole

    def _decode_whole(self, codes, **options):
        self._codes = codes
        return self.model.code2wav(codes)

    def answer(self, chat, images=(), audio=(), voice="ethan", max_tokens=12, frames=30, **video_inputs):
        """Returns the tokens, the codes as [frames, groups], and the samples."""
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        media = {"images": list(images) or None, "audio": list(audio) or None, **video_inputs}
        inputs = self.processor(text=text, **media, return_tensors="pt")
        inputs.pop("num_audio_tokens", None)
        tokens, wave = self.model.generate(
            **inputs,
            speaker=voice,
            thinker_do_sample=False,
            thinker_max_new_tokens=max_tokens,
            thinker_eos_token_id=self.model.config.im_end_token_id,
            talker_do_sample=False,
            talker_max_new_tokens=frames + 1,  # its last token makes no frame
        )
        return tokens[0, inputs["input_ids"].shape[1] :].tolist(), self._codes[0].T.tolist(), wave[0, 0].numpy()
