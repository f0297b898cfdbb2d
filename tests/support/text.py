"""transformers as the reference for text."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

from omni_backend.bench.published import CHAT
from omni_backend.config.settings import DEFAULT_MODEL

PROMPTS = [
    "The capital of France is",
    "Once upon a time",
    "def fibonacci(n):",
    "Water boils at",
    "A",
    "Dear Sir or Madam, I am writing to you because the parcel that I ordered three weeks ago has still not",
    "1, 1, 2, 3, 5, 8,",
    "The three primary colours are",
    "In the beginning",
    "Q: Why is the sky blue?\nA:",
    "To make bread, first",
    "Der schnelle braune Fuchs",
    "The quick brown fox jumps over the lazy dog. " * 7,
    "SELECT name FROM",
    "My favourite animal is the",
    "Photosynthesis is the process by which",
]


class Reference:
    def __init__(self, model=DEFAULT_MODEL):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    @functools.cache  # noqa: B019
    def greedy(self, prompt, count, **options):
        inputs = self.tokenizer(prompt, return_tensors="pt").input_ids
        mask = torch.ones_like(inputs)
        output = self.model.generate(inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
        return output[0, inputs.shape[1] :].tolist()

    def text(self, prompt, count):
        return self.tokenizer.decode(self.greedy(prompt, count), skip_special_tokens=True)


def tokens_in(logprobs):
    """The chosen token stands first in each entry."""
    return [int(next(iter(entry))) for entry in logprobs]


def words(count):
    """A prompt of exactly `count` tokens."""
    return "".join([" red", " cat", " on", " the", " old", " tree", " by"][i * i % 7] for i in range(count))


def save_random_model(folder, model_type, vocabulary=DEFAULT_MODEL, **options):
    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}
    rest = {"num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | tokens | rest | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide their absence
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_small_tokenizer(folder):
    """Writes a tokenizer of 640 tokens with SmolLM2's special tokens and chat format. It needs no download."""
    from omni_backend.models.omnigen.prompt import NEGATIVE_PROMPT  # which imports diffusers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    untrained = GPT2Tokenizer(
        {token: index for index, token in enumerate(special)},
        [],
        bos_token=special[1],
        eos_token=special[2],
        pad_token=special[2],
        chat_template=CHAT,
    )
    untrained.train_new_from_iterator([*PROMPTS, words(70), NEGATIVE_PROMPT], 640, show_progress=False).save_pretrained(
        folder
    )
    return str(folder)
