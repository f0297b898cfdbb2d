"""Makes a tiny config and a processor that fit each other, for any of transformers' image-text architectures."""

import inspect
import json
import re
import sys

from tokenizers import processors
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, ProcessorMixin
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING_NAMES,
    get_image_processor_class_from_name,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

from omni_backend.models.transformers_backend.processor import importable
from tests.support.architectures import MROPE, TEXT_OPTIONS, VOCAB_SIZE, fields_of, same, text_options

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}assistant:"
)
VISION_SIZES = {
    **same(32, "hidden_size embed_dim intermediate_size mlp_dim"),
    **same(2, "num_hidden_layers depth num_attention_heads num_heads num_key_value_heads"),
    **same(64, "out_hidden_size projection_dim output_dim"),
    "head_dim": 16,
    "deepstack_visual_indexes": [0],
}
# What a model type needs beyond its defaults: options of its config, of the config's parts, of its image processor and
# of its processor.
QWEN = {"classes": {"image": "Qwen2VLImageProcessorPil", "processor": "Qwen3VLProcessor"}}
QWEN3 = QWEN | {"image_processor": {"patch_size": 16}}
GLM = {"classes": {"image": "Glm4vImageProcessorPil", "processor": "Glm4vProcessor"}}
SMALL = {"size": {"height": 56, "width": 56}}
SMALL_VISION = {"image_size": 56, "patch_size": 14}
LLAVA = {
    "vision_config": SMALL_VISION,
    "image_processor": {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}},
    "processor": {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
}
GRID = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
LLAVA_NEXT = LLAVA | {"config": GRID, "image_processor": LLAVA["image_processor"] | GRID}
IDEFICS3 = {
    "vision_config": SMALL_VISION,
    "image_processor": {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
    "processor": {"image_seq_len": 4},
}
INTERNVL = {
    "vision_config": {"image_size": [56, 56]},
    "image_processor": SMALL | {"max_patches": 3},
    "processor": {"image_seq_length": 4},
}
TINY_VQ = {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 32}
OVIS_MARKS = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
OPTIONS = {
    "aria": {
        "vision_config": {"image_size": 980, "patch_size": 28},
        "config": {"projector_patch_to_query_dict": {1225: 256}},
    },
    "aya_vision": {
        "vision_config": SMALL_VISION,
        "image_processor": SMALL | {"max_patches": 3},
        "processor": {"img_size": 56},
    },
    "cosmos3_omni": QWEN3,
    "chameleon": {"config": {"vocabulary_map": {"<image>": 700, "IMGIMGBZ": 701}}, "vq_config": TINY_VQ},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 3}},
    "granite4_vision": LLAVA_NEXT | {"config": GRID | {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"}},
    "mllama": {
        "vision_config": {"image_size": 224, "intermediate_layers_indices": [0], "vision_output_dim": 64},
        "text_config": {"cross_attention_layers": [1]},
    },
    "deepseek_vl": {"vision_config": {"image_size": 384}},
    "deepseek_vl_hybrid": {
        "vision_config": {"image_size": 384},
        "high_res_vision_config": {"global_attn_indexes": [1], "image_size": 256},
        "image_processor": {"high_res_size": {"height": 256, "width": 256}},
    },
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2]}}},
    "gemma4": {
        "vision_config": {"model_type": "gemma4_vision", **VISION_SIZES},
        "image_processor": {"max_soft_tokens": 70},
    },
    "video_llama_3": {"vision_config": {"patch_size": 14}},
    "llava_onevision1_5": {"image_processor": {"temporal_patch_size": 1}},
    "gemma3": {
        "tokens": {"image_token_index": "<image_token>"},
        "vision_config": SMALL_VISION,
        "config": {"mm_tokens_per_image": 4},
        "image_processor": SMALL,
        "processor": {"image_seq_length": 4},
    },
    "glm4v_moe": GLM,
    "glm_ocr": GLM,
    "glmga": {"classes": {"processor": "Glm46VProcessor"}},
    "idefics2": {
        "perceiver_config": {"hidden_size": 64},
        "image_processor": {"size": {"shortest_edge": 56, "longest_edge": 112}},
    },
    "idefics3": IDEFICS3,
    "internvl": INTERNVL,
    "janus": {"vq_config": TINY_VQ},
    "llava": LLAVA,
    "llava_next": LLAVA_NEXT,
    "llava_next_video": LLAVA_NEXT,
    "llava_onevision": {
        "vision_config": SMALL_VISION,
        "config": GRID,
        "image_processor": SMALL | GRID,
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    },
    "mistral3": {
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
        "text_config": {"model_type": "ministral3"} | TEXT_OPTIONS["ministral3"],
    },
    "ovis2": {
        "config": {"hidden_size": 64, "vocab_size": VOCAB_SIZE},
        "tokens": {"image_token_id": "<IMG_ATOM>", "visual_indicator_token_ids": OVIS_MARKS},
        "vision_config": SMALL_VISION | {"vocab_size": 64, "hidden_stride": 2},
        "image_processor": SMALL,
        "processor": {"image_seq_length": 4},
    },
    "paligemma": {
        "vision_config": SMALL_VISION,
        "image_processor": SMALL | {"image_seq_length": 16},
        "config": {"projection_dim": 64},
    },
    "qianfan_ocr": INTERNVL,
    "qwen2_vl": {"vision_config": {"hidden_size": 64}},
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3,
    "smolvlm": IDEFICS3 | {"classes": {"processor": "Idefics3Processor"}},
    "video_llava": LLAVA,
    "vipllava": LLAVA | {"config": {"vision_feature_layers": [-2, -1]}},
}


def options_of(model_type, part):
    return OPTIONS.get(model_type, {}).get(part, {})


def pillow_class(model_type):
    """Returns the architecture's Pillow image processor, or None if transformers has none."""
    name = options_of(model_type, "classes").get("image") or IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, {}).get(
        "pil"
    )
    return name and get_image_processor_class_from_name(name)


def model_class_of(model_type):
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(AutoConfig.for_model(model_type))]


def processor_class_of(model_type):
    name = options_of(model_type, "classes").get("processor")
    return processor_class_from_name(name) if name else PROCESSOR_MAPPING[type(AutoConfig.for_model(model_type))]


def tokenizer_for(processor_class, folder):
    """Adds every special token that the processor's source names."""
    own_classes = [each for each in processor_class.__mro__ if issubclass(each, ProcessorMixin)][:-1]
    source = "".join(inspect.getsource(sys.modules[each.__module__]) for each in own_classes)
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_(?:token|tag))(?:_id)?\b', source))
    names -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    tokenizer = AutoTokenizer.from_pretrained(
        folder, extra_special_tokens={name: f"<{name}>" for name in sorted(names)}
    )
    tokenizer.add_tokens(sorted(set(re.findall(r"<[\w|/]+>|\[IMG\w*\]|\|[A-Z]+\|", source))), special_tokens=True)
    start = [("<|im_start|>", 1)]  # as Llama's tokenizer, it starts every text with a token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=start)
    return tokenizer


def save_processor(folder, model_type, tokenizer_folder):
    """Saves the processor's files, and returns the processor. It has no part for video, which needs torchvision."""
    processor_class = importable(processor_class_of(model_type))
    parts = dict.fromkeys(processor_class.get_attributes())
    parts["tokenizer"] = tokenizer = tokenizer_for(processor_class, tokenizer_folder)
    parts["image_processor"] = pillow_class(model_type)(**options_of(model_type, "image_processor"))
    options = options_of(model_type, "processor")
    unchecked = type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked(**parts, **options)
    placeholder = getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", "")
    mark = options_of(model_type, "template").get("image", "{}").format(placeholder)
    processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("IMAGE", mark)
    tokenizer.save_pretrained(folder)
    parts["image_processor"].save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options | {"processor_class": processor_class.__name__}))
    return processor


def _tiny_part(model_type, name, part):
    if name == "text_config":
        sizes = text_options(type(part))
        if "get_rope_index" in inspect.getsource(sys.modules[model_class_of(model_type).__module__]):
            sizes = {"rope_parameters": dict(MROPE), "partial_rotary_factor": 1.0} | sizes
    else:
        sizes = {size: value for size, value in VISION_SIZES.items() if size in fields_of(type(part))}
        sizes = {size: getattr(part, size) for size in ("image_size", "patch_size") if size in vars(part)} | sizes
    return {"model_type": part.model_type} | sizes | options_of(model_type, name)


def image_text_config(model_type, processor):
    default = AutoConfig.for_model(model_type)
    parts = {name: part for name, part in vars(default).items() if isinstance(part, PreTrainedConfig)}
    options = {name: _tiny_part(model_type, name, part) for name, part in parts.items()}
    options |= {
        name: part
        for name, part in OPTIONS.get(model_type, {}).items()
        if name.endswith("_config") and name not in parts
    }
    if "text_config" not in parts:
        options |= text_options(type(default))
    config = type(default)(**options | options_of(model_type, "config"))
    token_settings = [name for name in vars(config) if re.search(r"(?<!bos|eos|pad)_token_(id|index)$", name)]
    for number, name in enumerate(token_settings):
        token = getattr(processor, name.replace("_index", "_id"), None)
        setattr(config, name, token if isinstance(token, int) and token > 2 else VOCAB_SIZE - 1 - number)
    if not isinstance(getattr(processor, "image_token_id", None), int):
        config.image_token_id = processor.tokenizer.convert_tokens_to_ids(str(getattr(processor, "image_token", "")))
    for name, tokens in options_of(model_type, "tokens").items():
        setattr(config, name, processor.tokenizer.convert_tokens_to_ids(tokens))
    return config
