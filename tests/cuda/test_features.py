"""Every family with every feature that applies to it, singly and in pairs.

Each case loads one stage's model with those features, and runs a few steps through its model runner. The hidden states
must be those of the same model in plain torch on one CPU rank, which the tests in tests/models hold to the references.
In a case with adapters, the first sequence has one, and must give what a checkpoint with the adapter merged in gives.

Graphs and offloading run on the GPU's path, and all else on the CPU. CI runs a sample in which each family and each
pair of features occurs. `make long` runs the whole matrix.
"""

import copy
import functools
import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, cycle
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.distributed.rank_workers import RankWorkers
from omni_backend.layers.branches import has_branches
from omni_backend.layers.linear import Linear
from omni_backend.layers.model import Blocks
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.dit.encoder import Encoder
from omni_backend.runners.model_input import ModelInput
from omni_backend.worker.load import load_rank
from tests.cuda.scenarios import SCENARIOS
from tests.families import dit
from tests.support import forked_ranks
from tests.support.local import local
from tests.support.quantized import make_exact_in_int4

pytestmark = pytest.mark.timeout(300)

RANK_KINDS = ("tensor", "sequence", "pipeline", "expert", "cfg")
FEATURES = ("adapters", "quantization", *RANK_KINDS, "graphs", "offloading", "int4")
PAGES = 128
PAGES_PER_SEQ = 2  # in each group of layers
PROMPT_TOKENS = (13, 27)
IMAGE_TOKENS = 12
TEXT_TOKENS = 40  # in place of 512, with which a step of two requests would be too large for a graph
ADAPTER_RANK = 2
# Of a token's error, relative to what the blocks add to the token.
EXACT_TOLERANCE = 2e-4
QUANTIZED_TOLERANCE = {"int8": 0.05, "fp8": 0.2, "int4": 0.05}


@dataclass(frozen=True)
class Subject:
    scenario: str
    stage: str
    mode: KVMode | None  # of the steps after the prompt, or None for a model without a KV cache
    has_experts: bool = False
    takes_adapters: bool = True

    def has(self, feature):
        applies = {"expert": self.has_experts, "cfg": self.mode is not KVMode.STORED, "adapters": self.takes_adapters}
        return applies.get(feature, True)


SUBJECTS = {
    "llama": Subject("llama", "ar", KVMode.STORED),
    "phi3": Subject("phi3, partial rope", "ar", KVMode.STORED),
    "qwen3_moe": Subject("qwen3_moe, a dense layer", "ar", KVMode.STORED, has_experts=True),
    "qwen3-vl": Subject("qwen3-vl", "ar", KVMode.STORED),
    "gemma3": Subject("gemma3", "ar", KVMode.STORED),
    "gpt-oss": Subject("gpt-oss", "ar", KVMode.STORED, has_experts=True),
    "qwen3.5": Subject("qwen3.5", "ar", KVMode.STORED),
    "qwen3.5-moe": Subject("qwen3.5 experts", "ar", KVMode.STORED, has_experts=True),
    "thinker": Subject("qwen3-omni", "thinker", KVMode.STORED, has_experts=True),
    "talker": Subject("qwen3-omni", "talker", KVMode.STORED, has_experts=True, takes_adapters=False),
    "omnigen": Subject("omnigen", "diffusion", KVMode.UNCACHED),
    "bagel": Subject("bagel", "diffusion", KVMode.UNCACHED),
    "cosmos3": Subject("cosmos3", "diffusion", KVMode.UNCACHED),
    "sensenova": Subject("sensenova", "diffusion", KVMode.UNCACHED),
    "hunyuan_image3": Subject("hunyuan_image3", "diffusion", KVMode.UNCACHED, has_experts=True),
    "flux": Subject("flux", "diffusion", None),
    "flux2": Subject("klein", "diffusion", None),
    "qwen_image": Subject("qwen", "diffusion", None),
    "z_image": Subject("z-image", "diffusion", None),
    "wan": Subject("wan", "diffusion", None),
}


def runs_without_graphs(name, features):
    """These are the exceptions that docs/families.md gives reasons for. Their results must still be right."""
    return "offloading" in features or (name == "bagel" and "sequence" in features)


def all_cases():
    """Marks as long all but one case for each pair of features. The families take turns in those."""
    names = cycle(SUBJECTS)
    for features in [*combinations(FEATURES, 1), *combinations(FEATURES, 2)]:
        if features == ("quantization", "int4"):  # both are values of one setting
            continue
        applicable = [name for name, subject in SUBJECTS.items() if all(map(subject.has, features))]
        in_ci = next(name for name in names if name in applicable) if len(features) == 2 else None
        for name in applicable:
            marks = () if name == in_ci else pytest.mark.long
            yield pytest.param(name, features, marks=marks, id=f"{name}-{'+'.join(features)}")


@contextmanager
def loaded_stage(subject, folder, settings, on_gpu=False):
    """Yields the first rank's model runner and its pool, as a worker would set them up."""
    kind = SCENARIOS[subject.scenario].kind
    pipeline = open_pipeline(kind, str(folder), ["dtype=float32", "devices=cpu", *settings])
    config = pipeline.stages[subject.stage]
    budgets = [(gpu, 1 << 30) for gpu in config.gpus]
    others = RankWorkers(pipeline, subject.stage, 0, budgets) if config.parallel.ranks > 1 else None
    try:
        rank = load_rank(pipeline, subject.stage, gpu=0 if on_gpu else None)
        rank.placement.adopt_thread()
        if others:
            assert not others.join(rank.placement.rank, rank.placement.device, rank.fallbacks)
            others.allocate(PAGES if subject.mode else 0, connects=False)
        cache = KVCache(rank.layout, PAGES, rank.placement) if subject.mode else None
        yield rank.runner.spec.model_runner, cache
    finally:
        if others:
            others.close()


def paged_steps(model, layout, mode):
    """Returns two random prompts, and then a decode step or a denoising step of both."""
    generator = torch.Generator().manual_seed(0)
    pages = np.arange(2 * PAGES_PER_SEQ * len(layout.windows)).reshape(2, -1).tolist()
    # Each sequence has two recurrent states, at the pool's end. Its prompt writes the one that its next step reads.
    state_pages = 3 * layout.state_pages  # enough for the smaller pages of bfloat16
    states = np.arange(PAGES - 4 * state_pages, PAGES, dtype=np.int32).reshape(2, 2, state_pages)

    def step(mode, seqs):
        metadata = AttentionMetadata.of(mode, seqs)
        tokens = len(metadata.kv_lens)
        hidden = torch.randn(tokens, model.model_config.hidden_size, generator=generator)
        angles = 6 * torch.rand(tokens, model.cos_sin_pairs, generator=generator)
        return ModelInput(hidden, torch.stack([angles.cos(), angles.sin()]), metadata)

    prompts = []
    following = []
    for index, length in enumerate(PROMPT_TOKENS):
        prompts.append(SeqMetadata(pages[index], 0, np.arange(1, length + 1), index))
        count = 1 if mode is KVMode.STORED else IMAGE_TOKENS
        between_marks = np.pad(np.ones(IMAGE_TOKENS - 2, bool), 1) if has_branches(model) else None
        following.append(SeqMetadata(pages[index], length, np.full(count, length + count), index, "", between_marks))
        prompts[index] = replace(prompts[index], states=states[index].tobytes())
        following[index] = replace(following[index], states=states[index, ::-1].tobytes())
    return [step(KVMode.STORED, prompts), step(mode, following)]


def recorded_steps(subject, folder):
    """Returns a real step of two requests, three times, since a layout gets its graph only when it is repeated."""
    steps = []
    with (
        mock.patch.object(Encoder, "max_text", TEXT_TOKENS),
        local(dit.kind_of(subject.scenario), folder, "max_num_seqs=2", "admission_wait_ms=5000") as pipeline,
    ):
        runner = pipeline.stages[subject.stage].parts.worker.runner.spec.model_runner
        run = runner.run
        runner.run = lambda step: steps.append(step) or run(step)
        case = dit.CASES[subject.scenario]["plain"]
        for responses in [case.submit(pipeline), case.but(seed=5).submit(pipeline)]:
            responses.last()
    step = max(steps, key=lambda each: len(each.hidden))
    assert len(step.metadata.counts) >= 2
    return [replace(step, hidden=step.hidden * factor) for factor in (1.0, 0.9, 1.1)]


def save_adapter_and_merged(model, folder, target):
    """Saves an adapter on all linear layers of the blocks, and a copy of the checkpoint with the adapter merged in."""
    blocks = [child for child in model.modules() if isinstance(child, Blocks)]
    linears = [layer for each in blocks for layer in each.modules() if isinstance(layer, Linear)]
    keys = {source.layer for linear in linears for source in linear.sources}
    merged = shutil.copytree(folder, target / "merged")
    generator = torch.Generator().manual_seed(0)
    adapter = {}
    for file in sorted(merged.rglob("*.safetensors")):
        part = file.parent.relative_to(merged)
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, weight in tensors.items():
            layer = name.removesuffix(".weight")
            if name == layer or (part / layer).as_posix() not in keys:
                continue
            down = torch.randn(ADAPTER_RANK, weight.shape[1], generator=generator)
            up = 0.4 * weight.std() * torch.randn(len(weight), ADAPTER_RANK, generator=generator)
            adapter[f"base_model.model.{layer}.lora_A.weight"] = down
            adapter[f"base_model.model.{layer}.lora_B.weight"] = up.float()
            tensors[name] = weight.float() + up.float() @ down
        save_file(tensors, file, {"format": "pt"})
    assert len(adapter) == 2 * len(keys)
    (target / "adapter").mkdir()
    save_file(adapter, target / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK}
    (target / "adapter/adapter_config.json").write_text(json.dumps(config))
    return target / "adapter", merged


@torch.inference_mode()
def run_steps(runner, cache, steps):
    """Returns what the blocks add to each step's tokens."""
    placement = runner.placement
    added = []
    for step in steps:
        hidden, cos_sin, *others = (tensor.to(placement.device) for tensor in step.tensors)
        tensors = [hidden.to(placement.dtype), cos_sin, *(tensor.to(placement.dtype) for tensor in others)]
        output = runner.run(replace(step.with_tensors(tensors), cache=cache))
        added.append(output.float().cpu() - step.hidden)
    return added


def with_adapter_in_first_sequence(step):
    metadata = replace(copy.deepcopy(step.metadata), adapters=("", "own"))
    metadata.adapter_ids[0] = 1
    return replace(step, metadata=metadata)


def token_errors(found, expected):
    return (torch.cat(found) - torch.cat(expected)).norm(dim=1) / torch.cat(expected).norm(dim=1)


class Reference:
    """Holds a subject's checkpoint, its steps, and their results in plain torch."""

    def __init__(self, subject, scratch, vocabulary, exact_in_int4):
        self.folder = scratch / "checkpoint"
        self.folder.mkdir()
        if subject.mode:
            SCENARIOS[subject.scenario].save(self.folder, vocabulary)
        else:
            dit.save(self.folder, subject.scenario, heads=4)  # enough for two kinds of ranks at once
        if exact_in_int4:  # rounding random weights to 4 bits would change the results enough to hide a fault
            make_exact_in_int4(self.folder)
        plain = [f"stages.{subject.stage}.kernels=torch"]
        with loaded_stage(subject, self.folder, plain) as (runner, cache):
            if subject.mode:
                self.steps = paged_steps(runner.model, cache.layout, subject.mode)
            else:
                self.steps = recorded_steps(subject, self.folder)
            self.added = run_steps(runner, cache, self.steps)
            self.block_bytes = sum(runner.model.block_sizes)
        if not subject.takes_adapters:
            return
        self.adapter, merged = save_adapter_and_merged(runner.model, self.folder, scratch)
        with loaded_stage(subject, merged, plain) as (runner, cache):
            added_by_merged = run_steps(runner, cache, self.steps)
        self.added_with_adapter = []
        self.has_adapter = []
        for step, base, changed in zip(self.steps, self.added, added_by_merged, strict=True):
            in_first = torch.arange(len(base)) < step.metadata.counts[0]
            self.added_with_adapter.append(torch.where(in_first[:, None], changed, base))
            self.has_adapter.append(in_first)


@pytest.fixture(scope="module")
def reference_of(tmp_path_factory, vocabulary):
    @functools.cache
    def reference(name, exact_in_int4):
        return Reference(SUBJECTS[name], tmp_path_factory.mktemp("features"), vocabulary, exact_in_int4)

    return reference


def settings_for(subject, reference, features, quantization, on_gpu):
    """Returns the settings. Those that the stages of a handoff must agree on are given to all stages."""
    own = [f"{kind}_parallel_size=2" for kind in RANK_KINDS if kind in features]
    shared = []
    if on_gpu:
        own.append("devices=0,1" if own else "devices=0")
        own.append("kernels=triton" if "graphs" in features else "kernels=torch")
    if "offloading" in features:
        own.append("cpu_offload=true")
    if "adapters" in features:
        shared.append(f"lora_modules.own={reference.adapter}")
    if quantization:
        shared.append(f"quantization={quantization}")
    if quantization == "fp8":
        shared.append("dtype=bfloat16")
    if subject.mode is not KVMode.UNCACHED:
        return [f"stages.{subject.stage}.{setting}" for setting in own + shared]
    return shared + [f"stages.{subject.stage}.{setting}" for setting in own]


@pytest.mark.parametrize(("name", "features"), list(all_cases()))
def test_the_features_leave_the_hidden_states_as_they_are(reference_of, monkeypatch, name, features):
    on_gpu = "graphs" in features or "offloading" in features
    if on_gpu and torch.cuda.device_count() < 2 and not set(features).isdisjoint(RANK_KINDS):
        pytest.skip("needs 2 GPUs")
    quantization = "int4" if "int4" in features else None
    if "quantization" in features:
        quantization = "fp8" if on_gpu else "int8"
    if quantization == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    forked_ranks.install(monkeypatch)
    subject = SUBJECTS[name]
    reference = reference_of(name, quantization == "int4")
    steps = reference.steps
    expected = reference.added
    groups_of_tokens = [slice(None)]
    if "adapters" in features:
        steps = [with_adapter_in_first_sequence(step) for step in steps]
        expected = reference.added_with_adapter
        has_adapter = torch.cat(reference.has_adapter)
        groups_of_tokens = [has_adapter, ~has_adapter]
        assert token_errors(reference.added, expected)[has_adapter].median() > 1.5 * QUANTIZED_TOLERANCE["fp8"]

    settings = settings_for(subject, reference, features, quantization, on_gpu)
    with loaded_stage(subject, reference.folder, settings, on_gpu) as (runner, cache):
        if cache:
            runner.capture(cache, subject.mode, len(steps[-1].hidden))
        errors = token_errors(run_steps(runner, cache, steps), expected)

    if quantization == "int4":
        # Only a CPU's kernels round anything here, which is the activations.
        for tokens in groups_of_tokens:
            assert errors[tokens].median() < (EXACT_TOLERANCE if on_gpu else QUANTIZED_TOLERANCE["int4"])
        assert sum(runner.model.block_sizes) < 0.3 * reference.block_bytes
    elif quantization:
        # Rounding may send a token to another expert, so single tokens can be far off.
        for tokens in groups_of_tokens:
            assert EXACT_TOLERANCE < errors[tokens].median() < QUANTIZED_TOLERANCE[quantization]
        assert sum(runner.model.block_sizes) < 0.45 * reference.block_bytes
    else:
        assert errors.max() < EXACT_TOLERANCE
    if "graphs" in features:
        assert (runner.replays == 0) == runs_without_graphs(name, features)
    if "offloading" in features:
        assert runner.model.offloader._buffers.nbytes < 2.2 * max(runner.model.block_sizes)
    if not set(features).isdisjoint(("tensor", "expert", "pipeline")):
        assert sum(runner.model.block_sizes) < 0.8 * reference.block_bytes
