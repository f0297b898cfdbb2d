"""Small random checkpoints that have Qwen3-VL's image encoder and processor, and another language model."""

import torch
import transformers

from tests.models.test_vision_lm import QWEN_TEMPLATE

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.2}


def save_with_qwen_vision(folder, model_type, vocabulary, text, vision=None, prepare=None):
    """`text` and `vision` add to the two configs, and `prepare` may change the model before it is saved."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(vocabulary)
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 2, "max_position_embeddings": 512}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=SIZES | tokens | {"num_attention_heads": 4, "num_key_value_heads": 2} | text,
        vision_config=SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64} | (vision or {}),
        tie_word_embeddings=False,
        **{name: tokenizer.convert_tokens_to_ids(mark) for name, mark in MARKS.items()},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if prepare:
        prepare(model)
    model.save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 256**2})
    video = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, video, chat_template=QWEN_TEMPLATE).save_pretrained(folder)
    return folder
