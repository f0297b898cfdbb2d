"""What HunyuanImage-3 has beyond test_families.py."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_backend.errors import Code, RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.hunyuan_image3.runners import HunyuanDenoiser, HunyuanPrompt
from omni_backend.models.hunyuan_image3.settings import Settings
from tests.families.hunyuan_image3 import CASES, IDS, VARIANTS, expected, save
from tests.support.families import answer_in, submit
from tests.support.local import assert_nothing_leaks, local, picture
from tests.support.pictures import largest_error

PAGE = 4
SETTINGS = (f"block_size={PAGE}", "kv_cache_memory_bytes=4MiB", "max_model_len=256")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save(path := tmp_path_factory.mktemp("hunyuan"))
    return path


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("image", folder, *SETTINGS) as running:
        yield running
        assert_nothing_leaks(running)


def watch(monkeypatch, runner):
    """The scheduled rows of each step, and the rows of the last."""
    steps, seqs, forward = [], [], runner.forward

    def watched(self, batch, cache):
        ((scheduled, task),) = batch
        steps.append(scheduled.seqs)
        seqs[:] = task.seqs if runner is HunyuanDenoiser else task.prompt.seqs
        return forward(self, batch, cache)

    monkeypatch.setattr(runner, "forward", watched)
    return steps, seqs


def test_the_kv_of_a_thought_is_handed_over_and_not_computed_again(pipeline, monkeypatch):
    (steps, _), (_, handed) = watch(monkeypatch, HunyuanPrompt), watch(monkeypatch, HunyuanDenoiser)
    case = CASES["think"]
    thought = answer_in(submit(pipeline, case, cache_salt="thought", height=32, width=32).last()).tokens
    (question,), *decodes, (tail, _) = steps
    start, end = len(question.tokens), len(question.tokens) + len(thought)
    assert len(thought) > 2 * PAGE
    assert list(handed[0].tokens[start:end]) == thought
    assert [scheduled_seq.tokens for (scheduled_seq,) in decodes] == [(token,) for token in thought[:-1]]
    # The last token was never computed, and a page that is not full is not kept.
    kept = (end - 1) // PAGE
    assert tail.pages[:kept] == decodes[-1][0].pages[:kept]
    assert (tail.start, tail.tokens) == (kept * PAGE, handed[0].tokens[kept * PAGE :])


def test_the_rows_share_the_pages_of_their_common_prefix(pipeline, monkeypatch):
    (reads, seqs), (draws, _) = watch(monkeypatch, HunyuanPrompt), watch(monkeypatch, HunyuanDenoiser)
    submit(pipeline, CASES["plain"], system_prompt="Draw well. " * 4, cache_salt="rows").last()
    shared, length = seqs[1].tokens.index(IDS["<cfg>"]) // PAGE, len(seqs[0].tokens)
    assert shared > 10
    assert [[len(scheduled_seq.tokens) for scheduled_seq in step] for step in reads] == [
        [length, length - shared * PAGE]
    ]
    for guided, unguided in reads + draws:
        assert guided.pages[:shared] == unguided.pages[:shared]
        assert len({*guided.pages, *unguided.pages}) == 2 * len(guided.pages) - shared


def test_a_thought_that_closes_twice_is_cut_as_the_reference_cuts_it(folder, pipeline):
    answer = answer_in(submit(pipeline, replace(CASES["think"], prompt="the old house")).last())
    assert answer.tokens.count(IDS["</think>"]) == 2
    answer.assert_equals(expected(folder, "closes_twice"))


def test_without_guidance_there_is_one_row(pipeline, monkeypatch):
    _, seqs = watch(monkeypatch, HunyuanDenoiser)
    nearly, without = (picture(submit(pipeline, CASES["plain"], guidance_scale=scale)) for scale in (1.0001, 1))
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
    merged, adapter = shutil.copytree(folder, tmp_path / "merged"), tmp_path / "adapter"
    shard, halves, generator = merged / "model-0002-of-0002.safetensors", {}, torch.Generator().manual_seed(0)
    weights = {name: x.clone() for name, x in load_file(shard).items()}
    for name in ("model.layers.0.self_attn.qkv_proj", "model.layers.1.mlp.shared_mlp.gate_and_up_proj"):
        outputs, inputs = weights[f"{name}.weight"].shape
        down, up = (torch.randn(shape, generator=generator) / 4 for shape in ((2, inputs), (outputs, 2)))
        weights[f"{name}.weight"] += up @ down
        halves |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(weights, shard)
    adapter.mkdir()
    save_file(halves, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    with local("image", merged, *SETTINGS) as running:
        theirs = picture(submit(running, CASES["plain"]))
    with local("image", folder, *SETTINGS, f"lora_modules={json.dumps({'style': str(adapter)})}") as running:
        ours, plain = (picture(submit(running, CASES["plain"], **more)) for more in ({"lora": "style"}, {}))
    assert largest_error(ours, theirs) <= 2 < largest_error(plain, theirs)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("a", {"height": 48, "width": 80}, "the nearest in shape is 24 high and 40 wide"),
        ("a", {"guidance_scale": 0.5}, "guidance_scale: must be at least 1"),
        ("a", {"negative_prompt": "b"}, "negative_prompt: this model takes none"),
        ("a", {"modalities": ["text"]}, "modalities: this model only draws"),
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
def test_variants_that_are_not_computed_are_refused(folder, tmp_path, file, key, value):
    copy = Checkpoint(shutil.copytree(folder, tmp_path / "copy"))
    (copy.folder / file).write_text(json.dumps(copy.read_json(file) | {key: value}))
    with pytest.raises(StartError, match=f"as its {key}"):
        Settings(copy)
