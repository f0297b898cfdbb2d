"""Serves a tiny checkpoint of each of transformers' architectures, and compares it with the library's plain pass.

    python -m tests.support.sweep RESULTS.json [MODEL_TYPE ...]

Without model types, it goes on with those that RESULTS.json lacks. At the end it prints the lists of the manual.
"""

import base64
import io
import json
import re
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import GenerationConfig

from omni_backend.errors import RequestError, StartError
from omni_backend.models.registry import find_family, open_pipeline
from omni_backend.worker.load_runner import load_on_meta
from tests.support.architectures import CAUSAL, IMAGE_TEXT, causal_config, load_reference, save_random
from tests.support.local import cached_tokens, chat, local, tokens
from tests.support.text import save_small_tokenizer
from tests.support.tiny_processors import image_text_config, pillow_class, save_processor

EQUAL = "equal"
REFUSED = "refused"
NEW_TOKENS = 5
PLAIN_TOKENS = 500  # the tokens after these include the placeholders of images, video and audio
TOLERANCE = 2e-3  # of a log probability
SETTINGS = ("model_impl=transformers", "kv_cache_memory_bytes=200000000")
TEXT_SETTINGS = (
    *SETTINGS,
    "kv_cache_memory_bytes=16000000",
    "max_num_batched_tokens=13",
    "block_size=4",
    "max_model_len=128",
)
IMAGE_SETTINGS = (*SETTINGS, "max_num_batched_tokens=301")
OPTIONS = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 4, "repetition_penalty": 1}
REFUSAL = "model: the transformers backend cannot serve"
EQUAL_CAUSAL = "Equal: language models"
EQUAL_IMAGE_TEXT = "Equal: image-text models"
# The manual's groups of refused architectures. Each goes into the first whose pattern its reason has.
REFUSALS = {
    "Refused: recurrent or convolutional layers": "recurrent",
    "Refused: an encoder and a decoder": "an encoder",
    "Refused: attention that is sparse, chunked, biased or bidirectional, or has no interface": (
        "a mask or a bias|chunks|both ways|interface"
    ),
    "Refused: the start-up check finds other logits for text": "logits differ.*(whole prompt|packed|decoding)",
    "Refused with images, but its text passes the start-up check": "language_model_only",
    "Refused: it does not run on text alone, or transformers fails on the tiny test config or lacks a package": "",
}


def assert_follows(reference, response, input_ids, **inputs):
    """Checks the likeliest tokens at each step of an answer against one plain pass over the prompt and the answer."""
    entries = json.loads(response["logprobs"][0])
    answer = [int(next(iter(entry))) for entry in entries]
    assert len(answer) == NEW_TOKENS
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, NEW_TOKENS - 1))
    input_ids = torch.cat([input_ids, torch.tensor([answer[:-1]])], dim=1)
    with torch.no_grad():
        logits = reference(input_ids=input_ids, use_cache=False, **inputs).logits
    for token, entry, wanted in zip(answer, entries, logits[0, -NEW_TOKENS:].log_softmax(1), strict=True):
        assert wanted[token] >= wanted.max() - TOLERANCE
        found = torch.tensor([score["logprob"] for score in entry.values()])
        torch.testing.assert_close(found, wanted[list(map(int, entry))], atol=TOLERANCE, rtol=0)


def compare_text(pipeline, reference, **options):
    """Sends prompts that share steps and are cut into chunks, and then the same again, for the prefix cache."""
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, PLAIN_TOKENS, (1, length), generator=generator) for length in (37, 9, 21)]
    options |= OPTIONS | {"tensors": {"text_input": []}}
    for _ in ("cold", "cached"):
        asked = [pipeline.submit("", prompt_token_ids=prompt[0].tolist(), **options) for prompt in prompts]
        answers = [responses.last() for responses in asked]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_follows(reference, answer, prompt)
    assert cached_tokens(answers[0], next(iter(pipeline.stages))) >= 32


def compare_with_generate(pipeline, reference):
    """`generate` goes through the library's KV cache, with which some models compute otherwise than in a plain pass."""
    prompt = torch.arange(10, 27)[None]
    responses = pipeline.submit("", tensors={"text_input": []}, prompt_token_ids=prompt[0].tolist(), **OPTIONS)
    greedy = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False)
    reference.generation_config = greedy  # the checkpoint's own may have an end token, or tokens to suppress
    output = reference.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), generation_config=greedy)
    assert tokens(responses) == output[0, -NEW_TOKENS:].tolist()


def noise_image(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def in_base64(image):
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue())


def _takes_two_images(pipeline, image):
    content = [{"type": "image"}, {"type": "image"}]
    try:
        chat(pipeline, [{"role": "user", "content": content}], [in_base64(image)] * 2, max_tokens=1).last()
    except RequestError as error:
        assert "takes only one in a chat" in str(error)
        return False
    return True


def compare_images(pipeline, reference, processor):
    """Sends chats of two images, of text alone, and of the first chat's text with another second image."""
    first, second, third = noise_image(1, 150, 70), noise_image(2, 64, 130), noise_image(3, 64, 130)
    before = [first] if _takes_two_images(pipeline, first) else []
    for batch in ([[*before, second], []], [[*before, third]]):
        asked = []
        for images in batch:
            content = [{"type": "text", "text": "Once upon a time"}]
            for _ in images:
                content += [{"type": "image"}, {"type": "text", "text": "The quick brown fox"}]
            responses = chat(pipeline, [{"role": "user", "content": content}], list(map(in_base64, images)), **OPTIONS)
            for part, image in zip(content[1::2], images, strict=True):
                part["image"] = image
            asked.append((responses, [{"role": "user", "content": content}]))
        for responses, messages in asked:
            inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
            assert_follows(reference, responses.last(), **inputs)


def save_causal(folder, model_type, tokenizer, **options):
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return save_random(folder, causal_config(model_type, **options))


def save_image_text(folder, model_type, tokenizer):
    """Returns the processor."""
    processor = save_processor(folder, model_type, tokenizer)
    save_random(folder, image_text_config(model_type, processor))
    return processor


def verdict(model_type, folder, tokenizer):
    """Returns EQUAL or REFUSED, and the reason for a refusal. It raises for a model that starts and then differs."""
    try:
        return _serve_and_compare(model_type, folder, tokenizer)
    except StartError as error:
        if not str(error).startswith(REFUSAL):
            raise
        return REFUSED, str(error).split(": ", 2)[2]


def _serve_and_compare(model_type, folder, tokenizer):
    takes_images = model_type in IMAGE_TEXT
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    try:
        saved = (save_image_text if takes_images else save_causal)(folder, model_type, tokenizer)
    except Exception as error:
        return _refusal_of_default_config(model_type, folder, error)
    with local("text", folder, *(IMAGE_SETTINGS if takes_images else TEXT_SETTINGS)) as pipeline:
        reference = load_reference(folder)
        compare_text(pipeline, reference)
        compare_with_generate(pipeline, reference)
        if takes_images:
            compare_images(pipeline, reference, saved)
    return EQUAL, ""


def _refusal_of_default_config(model_type, folder, problem):
    """Without a tiny checkpoint nothing can be compared, so the architecture must be refused at its default sizes."""
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    pipeline = open_pipeline("text", str(folder), ["dtype=float32", "devices=cpu", *SETTINGS])
    _, module, checkpoint = find_family(pipeline, "ar")
    try:
        load_on_meta(module, checkpoint, pipeline, "ar")
    except StartError as error:
        lacks_only_files = "files are missing" in str(error) and pillow_class(model_type)
        if not lacks_only_files:
            raise
    raise AssertionError(f"it is not refused, and has no tiny checkpoint to compare: {problem!r}") from problem


def manual_lists(results):
    """Returns the rows of the table of architectures in docs/transformers.md."""
    rows = defaultdict(list)
    for model_type, (outcome, reason, *_) in sorted(results.items()):
        if outcome == EQUAL:
            group = EQUAL_IMAGE_TEXT if model_type in IMAGE_TEXT else EQUAL_CAUSAL
        else:
            group = next(group for group, pattern in REFUSALS.items() if re.search(pattern, reason))
        rows[group if outcome != "FAILED" else outcome].append(f"`{model_type}`")
    groups = [EQUAL_CAUSAL, EQUAL_IMAGE_TEXT, *REFUSALS, "FAILED"]
    return [f"| {group} | {len(rows[group])} | {', '.join(rows[group])} |" for group in groups if rows[group]]


def main(path, model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as tokenizer:
        save_small_tokenizer(tokenizer)
        for model_type in model_types or [name for name in CAUSAL + IMAGE_TEXT if name not in results]:
            start = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    results[model_type] = verdict(model_type, Path(folder), tokenizer)
                except Exception as error:
                    results[model_type] = ("FAILED", " ".join(repr(error).split())[:300], traceback.format_exc())
            print(f"{model_type} ({time.monotonic() - start:.1f} s):", *results[model_type][:2], flush=True)
            path.write_text(json.dumps(results, indent=1))
    if not model_types:
        print(*manual_lists(results), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
