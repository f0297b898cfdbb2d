"""Trains the sketch model on pictures that it draws itself: python -m training.train_sketch OUTPUT."""

import argparse
import math
import random
from dataclasses import dataclass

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
Subject = tuple[str | None, str | None, str | None]


def draw(rng: random.Random, subject: Subject) -> Tensor:
    """What the prompt leaves open is random, but for the place, which is then the center."""
    colour, shape, place = subject
    if subject == (None, None, None):
        place = rng.choice(PLACES)
    colour, shape, scale = colour or rng.choice(COLOURS), shape or rng.choice(SHAPES), 4
    x, y = ((v + rng.uniform(-2, 2)) * scale for v in CENTRES[place or "center"])
    r = rng.uniform(10, 12.5) * scale
    picture = Image.new("RGB", (network.SIZE * scale,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    if shape == "triangle":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)((x - r, y - r, x + r, y + r), colour)
    return torch.from_numpy(np.array(picture.reduce(scale))).permute(2, 0, 1) / 127.5 - 1


@dataclass
class Prompts:
    subjects: list[Subject]
    kv: Tensor  # [prompt, layer, key or value, head, token, channel]
    mask: Tensor  # [prompt, token]

    def read(self, model: network.SketchNetwork, picked: list[int]) -> Tensor:
        kv, mask = self.kv[picked].float(), self.mask[picked][:, None, None]

        def attend(layer: int, query: Tensor) -> Tensor:
            query = query.unflatten(0, (len(picked), -1)).transpose(1, 2)
            found = F.scaled_dot_product_attention(query, kv[:, layer, 0], kv[:, layer, 1], mask)
            return found.transpose(1, 2).flatten(0, 1)

        return model.read(len(picked), attend)

    def labels(self, picked: list[int]) -> Tensor:
        return torch.tensor(
            [
                [(*names, None).index(word) for names, word in zip(CHOICES, self.subjects[i], strict=True)]
                for i in picked
            ]
        )


@torch.no_grad()
def encode_prompts(rng: random.Random, count: int) -> Prompts:
    """Prompt 0 is the empty one, which guidance needs."""
    tokenizer = AutoTokenizer.from_pretrained(network.ENCODER)
    encoder = AutoModel.from_pretrained(network.ENCODER, dtype=torch.float32)
    encoder.layers = encoder.layers[: max(network.LAYERS) + 1]
    meaningful = {*COLOURS, *SHAPES, *PLACES, *sum(OTHER_NAMES.values(), ()), "upper", "lower", "above", "below"}
    common = (tokenizer.decode([token]) for token in range(256, 12000))
    noise = [w.strip() for w in common if w[0] == " " and w[1:].isalpha() and w[1:].lower() not in meaningful]
    subjects: list[Subject] = [(None, None, None)]
    tokens = [[tokenizer.bos_token_id]]
    while len(tokens) < count:
        colour, shape, place = (rng.choice(names) if rng.random() > 0.04 else None for names in CHOICES)
        text = wording(rng, colour, shape, place, noise)
        row = network.prompt_tokens(tokenizer.encode, tokenizer.bos_token_id, text)
        if len(row) <= MAX_TOKENS:
            subjects.append((colour, shape, place))
            tokens.append(row)
    shape_of_kv = (count, len(network.LAYERS), 2, network.KV_HEADS, MAX_TOKENS, network.HEAD_DIM)
    kv = torch.zeros(shape_of_kv, dtype=torch.float16)
    lengths = torch.tensor([len(row) for row in tokens])
    for length in lengths.unique().tolist():
        for batch in (lengths == length).nonzero()[:, 0].split(128):
            cache = encoder(torch.tensor([tokens[i] for i in batch]), use_cache=True).past_key_values
            layers = [torch.stack((cache.layers[i].keys, cache.layers[i].values), 1) for i in network.LAYERS]
            kv[batch, ..., :length, :] = torch.stack(layers, 1).half()
    return Prompts(subjects, kv, torch.arange(MAX_TOKENS) < lengths[:, None])


def calibrate(model: network.SketchNetwork, prompts: Prompts) -> None:
    sample = prompts.kv[:2000, ..., 1:, :].movedim(4, 1)[prompts.mask[:2000, 1:]].float()
    for layer, reader in enumerate(model.readers):
        assert isinstance(reader, network.Reader)
        reader.key_scale.copy_(sample[:, layer, 0].std(0))
        reader.value_mean.copy_(sample[:, layer, 1].mean(0))
        reader.value_scale.copy_(sample[:, layer, 1].std(0))


def train(prompts: Prompts, rng: random.Random, steps: int, batch: int = 32) -> network.SketchNetwork:
    model = network.SketchNetwork()
    calibrate(model, prompts)
    # The pixel loss hardly tells a circle from a square at first. A classifier on the condition,
    # which is thrown away afterwards, makes the readers look for all three words from the start.
    classifier = nn.Linear(network.WIDTH, 3 * 7)
    parameters = [*model.parameters(), *classifier.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-3, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 0.5 + 0.5 * math.cos(math.pi * step / steps))
    )
    for step in range(steps):
        picked = [rng.randrange(len(prompts.subjects)) if rng.random() > 0.08 else 0 for _ in range(2 * batch)]
        condition = prompts.read(model, picked)
        clean = torch.stack([draw(rng, prompts.subjects[i]) for i in picked[:batch]])
        sigma = torch.rand(batch) ** 0.4  # mostly heavy noise: under light noise the shape shows through
        noisy = torch.lerp(clean, torch.randn_like(clean), sigma[:, None, None, None])
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            predicted = model(noisy, sigma, condition[:batch])
        # The root gives lightly noised pictures, whose errors are small, their say.
        pixels = (predicted.float() - clean).square().mean((1, 2, 3)).add(1e-4).sqrt().mean()
        words = F.cross_entropy(
            classifier(condition).view(-1, 7), prompts.labels(picked).view(-1), label_smoothing=0.02
        )
        optimizer.zero_grad()
        (pixels + 0.2 * words).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: pixels {pixels.item():.4f}, words {words.item():.4f}", flush=True)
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
