"""Small random checkpoints that sentence-transformers has written."""

import json

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, TokenizersBackend

from tests.support.local import result
from tests.support.text import PROMPTS, words

WIDTH = 64
MAX_LENGTH = 48
PAD = "<|im_start|>"  # Its id is 1, as RoBERTa's and MPNet's is.
TEXTS = [*PROMPTS[:8], words(200), f"One {PAD} inside", "  Spaces Around  ", "Grüße, 世界"]
DECODERS = ("llama", "mistral", "qwen2", "qwen3")


def save_transformer(folder, model_type, vocabulary, model_class=AutoModel, **options):
    backend = AutoTokenizer.from_pretrained(vocabulary).backend_tokenizer
    backend.post_processor = TemplateProcessing(
        single="$A end" if model_type in DECODERS else "start $A end",
        pair="start $A end $B:1 end:1",
        special_tokens=[
            {"id": "start", "ids": [0], "tokens": ["<|endoftext|>"]},
            {"id": "end", "ids": [2], "tokens": ["<|im_end|>"]},
        ],
    )
    inputs = ["input_ids", "attention_mask"] + (["token_type_ids"] if model_type in ("bert", "electra") else [])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        pad_token=PAD,
        eos_token="<|im_end|>",
        model_max_length=MAX_LENGTH,
        model_input_names=inputs,
    )
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "hidden_dim" if model_type == "distilbert" else "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "pad_token_id": 1,
        "initializer_range": 0.2,
    }
    if model_type in DECODERS:
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    model = model_class.from_config(AutoConfig.for_model(model_type, **sizes | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide their absence
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, vocabulary, after=None, config=None, **settings):
    """`after` are the modules after the transformer. Returns the saved model, as sentence-transformers loads it."""
    save_transformer(folder / "base", model_type, vocabulary, **config or {})
    after = after or [Pooling(WIDTH, "lasttoken" if model_type in DECODERS else "mean")]
    model = SentenceTransformer(modules=[Transformer(str(folder / "base")), *after], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def save_cross_encoder(folder, model_type, vocabulary, **options):
    options = {"num_labels": 1} | options
    save_transformer(folder, model_type, vocabulary, AutoModelForSequenceClassification, **options)
    return CrossEncoder(str(folder), device="cpu")


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def submit(pipeline, texts, query=None, **parameters):
    tensors = {"text_input": [text.encode() for text in texts], "query": [] if query is None else [query.encode()]}
    return pipeline.submit("", tensors=tensors, **parameters)


def embed(pipeline, texts, query=None, **parameters):
    return result(submit(pipeline, texts, query, **parameters))
