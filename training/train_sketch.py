"""Trains the sketch model on pictures that it draws itself: python -m training.train_sketch OUTPUT."""

import argparse
import math
import random
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from omni_backend.models.sketch import network
from training.wordings import COLOURS, OTHER_NAMES, PLACES, SHAPES, wording

CENTRES = {"left": (15, 32), "right": (49, 32), "top": (32, 15), "bottom": (32, 49), "center": (32, 32)}
MAX_TOKENS = 48
CHOICES = (COLOURS, SHAPES, PLACES)
CLASSES = max(map(len, CHOICES)) + 1  # of each word's classifier; one of them stands for no word
SUPERSAMPLING = 4
OMITTED_WORD_SHARE = 0.04
EMPTY_PROMPT_SHARE = 0.08
CALIBRATION_PROMPTS = 2000
WARM_UP_STEPS = 100

Subject = tuple[str | None, str | None, str | None]  # a colour, a shape and a place
NO_SUBJECT: Subject = (None, None, None)


def draw(rng: random.Random, subject: Subject) -> Tensor:
    """Draws a subject. A missing colour or shape is random. A missing place is the center, unless all are missing."""
    colour, shape, place = subject
    if subject == NO_SUBJECT:
        place = rng.choice(PLACES)
    colour = colour or rng.choice(COLOURS)
    shape = shape or rng.choice(SHAPES)
    centre_x, centre_y = CENTRES[place or "center"]
    x = (centre_x + rng.uniform(-2, 2)) * SUPERSAMPLING
    y = (centre_y + rng.uniform(-2, 2)) * SUPERSAMPLING
    radius = rng.uniform(10, 12.5) * SUPERSAMPLING
    side = network.SIZE * SUPERSAMPLING
    picture = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(picture)
    box = (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], colour)
    elif shape == "square":
        pen.rectangle(box, colour)
    else:
        pen.ellipse(box, colour)
    pixels = torch.from_numpy(np.array(picture.reduce(SUPERSAMPLING))).permute(2, 0, 1)
    return pixels / 127.5 - 1


@dataclass
class Prompts:
    """Holds the training prompts as the encoder's keys and values."""

    subjects: list[Subject]
    kv: Tensor  # [prompt, layer, key or value, head, token, channel]
    mask: Tensor  # [prompt, token]

    def read(self, model: network.SketchNetwork, picked: list[int]) -> Tensor:
        kv = self.kv[picked].float()
        mask = self.mask[picked][:, None, None]

        def attend(layer: int, query: Tensor) -> Tensor:
            query = query.unflatten(0, (len(picked), -1)).transpose(1, 2)
            attended = F.scaled_dot_product_attention(query, kv[:, layer, 0], kv[:, layer, 1], mask)
            return attended.transpose(1, 2).flatten(0, 1)

        return model.read(len(picked), attend)

    def labels(self, picked: list[int]) -> Tensor:
        """Returns the class of each prompt's colour, shape and place, in one row."""
        labels = []
        for index in picked:
            for names, word in zip(CHOICES, self.subjects[index], strict=True):
                labels.append(len(names) if word is None else names.index(word))
        return torch.tensor(labels)


def filler_words(tokenizer: Any) -> list[str]:
    """Returns common words that say nothing of a subject."""
    other_names = chain.from_iterable(OTHER_NAMES.values())
    meaningful = {*COLOURS, *SHAPES, *PLACES, *other_names, "upper", "lower", "above", "below"}
    texts = [tokenizer.decode([token]) for token in range(256, 12000)]
    words = [text[1:] for text in texts if text.startswith(" ")]
    return [word for word in words if word.isalpha() and word.lower() not in meaningful]


@torch.no_grad()
def encode_prompts(rng: random.Random, count: int) -> Prompts:
    """Makes up prompts, and runs the encoder on them. Prompt 0 is the empty one, which guidance needs."""
    tokenizer = AutoTokenizer.from_pretrained(network.ENCODER)
    encoder = AutoModel.from_pretrained(network.ENCODER, dtype=torch.float32)
    encoder.layers = encoder.layers[: max(network.LAYERS) + 1]
    fillers = filler_words(tokenizer)
    subjects = [NO_SUBJECT]
    seqs = [[tokenizer.bos_token_id]]
    while len(seqs) < count:
        colour, shape, place = (rng.choice(names) if rng.random() > OMITTED_WORD_SHARE else None for names in CHOICES)
        text = wording(rng, colour, shape, place, fillers)
        tokens = network.prompt_tokens(tokenizer.encode, tokenizer.bos_token_id, text)
        if len(tokens) <= MAX_TOKENS:
            subjects.append((colour, shape, place))
            seqs.append(tokens)
    kv_shape = (count, len(network.LAYERS), 2, network.KV_HEADS, MAX_TOKENS, network.HEAD_DIM)
    kv = torch.zeros(kv_shape, dtype=torch.float16)
    lengths = torch.tensor([len(tokens) for tokens in seqs])
    for length in lengths.unique().tolist():  # equally long prompts need no padding
        for batch in (lengths == length).nonzero()[:, 0].split(128):
            cache = encoder(torch.tensor([seqs[index] for index in batch]), use_cache=True).past_key_values
            layers = [cache.layers[index] for index in network.LAYERS]
            pairs = [torch.stack((layer.keys, layer.values), dim=1) for layer in layers]
            kv[batch, ..., :length, :] = torch.stack(pairs, dim=1).half()
    return Prompts(subjects, kv, mask=torch.arange(MAX_TOKENS) < lengths[:, None])


def calibrate(model: network.SketchNetwork, prompts: Prompts) -> None:
    """Measures the scale of each channel of the keys and values, without each prompt's first token."""
    by_token = prompts.kv[:CALIBRATION_PROMPTS, ..., 1:, :].movedim(4, 1)
    sample = by_token[prompts.mask[:CALIBRATION_PROMPTS, 1:]].float()
    for layer, reader in enumerate(model.readers):
        assert isinstance(reader, network.Reader)
        keys, values = sample[:, layer].unbind(1)
        reader.key_scale.copy_(keys.std(0))
        reader.value_mean.copy_(values.mean(0))
        reader.value_scale.copy_(values.std(0))


def train(prompts: Prompts, rng: random.Random, steps: int, batch: int = 32) -> network.SketchNetwork:
    def learning_rate_factor(step: int) -> float:
        cosine = 0.5 + 0.5 * math.cos(math.pi * step / steps)
        return min((step + 1) / WARM_UP_STEPS, cosine)

    def pick_prompt() -> int:
        return rng.randrange(len(prompts.subjects)) if rng.random() > EMPTY_PROMPT_SHARE else 0

    model = network.SketchNetwork()
    calibrate(model, prompts)
    # The pixel loss hardly tells a circle from a square at first. A classifier on the condition,
    # which is thrown away afterwards, makes the readers look for all three words from the start.
    classifier = nn.Linear(network.WIDTH, len(CHOICES) * CLASSES)
    parameters = [*model.parameters(), *classifier.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_factor)
    for step in range(steps):
        picked = [pick_prompt() for _ in range(2 * batch)]  # the second half trains only the readers
        condition = prompts.read(model, picked)
        clean = torch.stack([draw(rng, prompts.subjects[index]) for index in picked[:batch]])
        sigma = torch.rand(batch) ** 0.4  # mostly heavy noise, since the shape is visible under light noise
        noisy = torch.lerp(clean, torch.randn_like(clean), sigma[:, None, None, None])
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            predicted = model(noisy, sigma, condition[:batch])
        # The square root gives more weight to lightly noised pictures, whose errors are small.
        squared_errors = (predicted.float() - clean).square().mean((1, 2, 3))
        pixel_loss = (squared_errors + 1e-4).sqrt().mean()
        logits = classifier(condition).view(-1, CLASSES)
        word_loss = F.cross_entropy(logits, prompts.labels(picked), label_smoothing=0.02)
        optimizer.zero_grad()
        (pixel_loss + 0.2 * word_loss).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: pixels {pixel_loss.item():.4f}, words {word_loss.item():.4f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--prompts", type=int, default=24_000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    rng = random.Random(0)
    model = train(encode_prompts(rng, args.prompts), rng, args.steps)
    save_file({name: weight.half() for name, weight in model.state_dict().items()}, args.output)


if __name__ == "__main__":
    main()
