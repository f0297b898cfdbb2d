"""Tests what only HunyuanImage-3 has. test_families.py compares it with its reference."""

import json
import shutil
from dataclasses import replace

import pytest

from omni_backend.errors import Code, RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.hunyuan_image3.runners import HunyuanDenoiser, HunyuanPrompt
from omni_backend.models.hunyuan_image3.settings import Settings
from tests.families.hunyuan_image3 import CASES, IDS, VARIANTS, expected, save
from tests.support.families import answer_in, submit
from tests.support.local import assert_nothing_leaks, local, picture
from tests.support.merged_lora import save_and_merge_lora
from tests.support.pictures import largest_error

PAGE = 4
SETTINGS = (f"block_size={PAGE}", "kv_cache_memory_bytes=4MiB", "max_model_len=256")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("hunyuan")
    save(path)
    return path


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("image", folder, *SETTINGS) as running:
        yield running
        assert_nothing_leaks(running)


def watch(monkeypatch, runner):
    """Returns two lists, which get each step's scheduled sequences, and the whole sequences of the last step."""
    steps = []
    seqs = []
    forward = runner.forward

    def watched(self, batch, cache):
        ((scheduled, task),) = batch
        steps.append(scheduled.seqs)
        seqs[:] = task.seqs if runner is HunyuanDenoiser else task.prompt.seqs
        return forward(self, batch, cache)

    monkeypatch.setattr(runner, "forward", watched)
    return steps, seqs


def test_the_kv_of_the_reasoning_is_handed_over_and_not_computed_again(pipeline, monkeypatch):
    steps, _ = watch(monkeypatch, HunyuanPrompt)
    _, handed_over = watch(monkeypatch, HunyuanDenoiser)
    reasoning = answer_in(submit(pipeline, CASES["think"], cache_salt="thought", height=32, width=32).last()).tokens
    (question,), *decodes, (tail, _) = steps
    start = len(question.tokens)
    end = start + len(reasoning)
    assert len(reasoning) > 2 * PAGE
    assert list(handed_over[0].tokens[start:end]) == reasoning
    assert [seq.tokens for (seq,) in decodes] == [(token,) for token in reasoning[:-1]]
    # The last token was never computed, and a page that is not full is not kept.
    kept = (end - 1) // PAGE
    assert tail.pages[:kept] == decodes[-1][0].pages[:kept]
    assert tail.start == kept * PAGE
    assert tail.tokens == handed_over[0].tokens[kept * PAGE :]


def test_the_sequences_share_the_pages_of_their_common_prefix(pipeline, monkeypatch):
    prefill_steps, seqs = watch(monkeypatch, HunyuanPrompt)
    denoising_steps, _ = watch(monkeypatch, HunyuanDenoiser)
    submit(pipeline, CASES["plain"], system_prompt="Draw well. " * 4, cache_salt="shared").last()
    shared = seqs[1].tokens.index(IDS["<cfg>"]) // PAGE
    length = len(seqs[0].tokens)
    assert shared > 10
    assert [[len(seq.tokens) for seq in step] for step in prefill_steps] == [[length, length - shared * PAGE]]
    for conditional, unconditional in prefill_steps + denoising_steps:
        assert conditional.pages[:shared] == unconditional.pages[:shared]
        assert len({*conditional.pages, *unconditional.pages}) == 2 * len(conditional.pages) - shared


def test_reasoning_that_closes_twice_is_cut_as_the_reference_cuts_it(folder, pipeline):
    answer = answer_in(submit(pipeline, replace(CASES["think"], prompt="the old house")).last())
    assert answer.tokens.count(IDS["</think>"]) == 2
    answer.assert_equals(expected(folder, "closes_twice"))


def test_without_guidance_there_is_one_sequence(pipeline, monkeypatch):
    _, seqs = watch(monkeypatch, HunyuanDenoiser)
    nearly = picture(submit(pipeline, CASES["plain"], guidance_scale=1.0001))
    without = picture(submit(pipeline, CASES["plain"], guidance_scale=1))
    assert len(seqs) == 1
    assert largest_error(nearly, without) <= 1


@pytest.mark.parametrize(
    ("variant", "names"), [("pretrain", ["plain", "think_image"]), ("dynamic", ["plain", "recaption"])]
)
def test_other_generation_configs(tmp_path, variant, names):
    save(tmp_path, **VARIANTS[variant])
    with local("image", tmp_path, *SETTINGS) as running:
        for name in names:
            answer_in(submit(running, CASES[name]).last()).assert_equals(expected(tmp_path, f"{variant}_{name}"))


def test_a_system_prompt_that_the_checkpoint_lacks_must_be_given(tmp_path):
    save(tmp_path, **VARIANTS["dynamic"])
    (tmp_path / "system_prompt.py").unlink()
    with local("image", tmp_path, *SETTINGS) as running:
        with pytest.raises(RequestError, match="system_prompt: is required"):
            submit(running, CASES["plain"]).last()
        answer_in(submit(running, CASES["plain"], system_prompt="").last()).assert_equals(expected(tmp_path, "plain"))


def test_an_adapter_equals_its_merged_weights(folder, tmp_path):
    merged = shutil.copytree(folder, tmp_path / "merged")
    adapter = tmp_path / "adapter"
    layers = ["model.layers.0.self_attn.qkv_proj", "model.layers.1.mlp.shared_mlp.gate_and_up_proj"]
    save_and_merge_lora(adapter, merged / "model-0002-of-0002.safetensors", layers)
    with local("image", merged, *SETTINGS) as running:
        theirs = picture(submit(running, CASES["plain"]))
    with local("image", folder, *SETTINGS, f"lora_modules={json.dumps({'style': str(adapter)})}") as running:
        ours = picture(submit(running, CASES["plain"], lora="style"))
        plain = picture(submit(running, CASES["plain"]))
    assert largest_error(ours, theirs) <= 2 < largest_error(plain, theirs)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("a", {"height": 48, "width": 80}, "the nearest in shape is 24 high and 40 wide"),
        ("a", {"guidance_scale": 0.5}, "guidance_scale: must be at least 1"),
        ("a", {"negative_prompt": "b"}, "negative_prompt: this model takes none"),
        ("a", {"modalities": ["text"]}, "modalities: this model generates no text"),
        ("a", {"think": True, "max_tokens": 235}, "max_tokens: can be at most 231"),
        ("a" * 250, {"think": True}, "text_input: has 274 tokens"),
    ],
    ids=["size", "guidance", "negative", "text", "thought", "prompt"],
)
def test_refusals(pipeline, prompt, params, message):
    with pytest.raises(RequestError, match=message) as refusal:
        submit(pipeline, replace(CASES["plain"], prompt=prompt, params=params)).last()
    assert refusal.value.code is Code.INVALID_ARG


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "cfg_distilled", True),
        ("config.json", "moe_drop_tokens", True),
        ("generation_config.json", "use_system_prompt", "en_unified"),
    ],
)
def test_variants_that_are_not_implemented_are_refused(folder, tmp_path, file, key, value):
    copy = Checkpoint(shutil.copytree(folder, tmp_path / "copy"))
    (copy.folder / file).write_text(json.dumps(copy.read_json(file) | {key: value}))
    with pytest.raises(StartError, match=f"as its {key}"):
        Settings(copy)
