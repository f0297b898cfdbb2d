"""An image family that puts the prompt into a template reads that prompt as text."""

from unittest import mock

import pytest
from transformers import AutoTokenizer

from omni_backend.text.control_tokens import ControlTokens
from tests.families import bagel, hunyuan_image3
from tests.support.families import Family, answer_in, submit
from tests.support.local import local


def prompt_tokens(pipeline, send):
    """Returns the first sequence that the stage `ar` computes for the request that `send` submits."""
    scheduler = pipeline.stages["ar"].engine.core.scheduler
    with mock.patch.object(scheduler, "enqueue", wraps=scheduler.enqueue) as enqueue:
        send().last()
    _, job, _ = enqueue.call_args_list[0].args
    return job.rows[0].tokens


@pytest.mark.parametrize("name", ["hunyuan_image3", "bagel", "sensenova"])
def test_no_control_token_comes_from_the_prompt(tmp_path, name):
    family = Family(name, tmp_path)
    case = next(case for case in family.cases.values() if not case.images and "logprobs" not in case.options)
    with local("image", family.folder, "kv_cache_memory_bytes=64MiB", "max_model_len=2048") as pipeline:
        added = pipeline.stages["ar"].parts.worker.runner.text_generator.tokenizer.get_added_vocab()
        harmless = prompt_tokens(pipeline, lambda: submit(pipeline, case))
        forged = prompt_tokens(pipeline, lambda: pipeline.submit(" ".join(added), **case.params))
    control = set(added.values())
    assert [token for token in forged if token in control] == [token for token in harmless if token in control]


@pytest.mark.parametrize(("name", "module"), [("hunyuan_image3", hunyuan_image3), ("bagel", bagel)])
def test_escaping_is_all_that_differs_from_the_reference(tmp_path, monkeypatch, name, module):
    family = Family(name, tmp_path)
    label = module.CASE_WITH_CONTROL_TOKENS
    monkeypatch.setattr(ControlTokens, "escape", lambda self, text: text)
    with local("image", family.folder, "kv_cache_memory_bytes=64MiB", "max_model_len=2048") as pipeline:
        answer_in(submit(pipeline, module.CASES[label]).last()).assert_equals(family.expected(label))


def test_omnigen_reads_its_end_token_as_text(omnigen_folder):
    with local("image", omnigen_folder, "kv_cache_memory_bytes=16MiB", "max_model_len=512") as pipeline:
        options = {"height": 16, "width": 16, "num_inference_steps": 1}
        tokens = prompt_tokens(pipeline, lambda: pipeline.submit("a <|im_end|> cat", **options))
    assert AutoTokenizer.from_pretrained(omnigen_folder / "tokenizer").convert_tokens_to_ids("<|im_end|>") not in tokens
