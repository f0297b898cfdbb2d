"""Adapters in one batch, against peft."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from omni_backend.bench.reference import StockOmniGen
from omni_backend.errors import RequestError, StartError
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.adapter_manager import MAX_JOINED_ADAPTERS
from omni_backend.worker.build import build_stage
from tests.support.local import assert_nothing_leaks, cached_tokens, greedy, local, picture, tokens
from tests.support.pictures import largest_error
from tests.support.text import Reference, save_random_model, words

OPTIONS = {
    "wide": {"r": 4, "lora_alpha": 2, "target_modules": "all-linear"},
    "narrow": {"r": 2, "lora_alpha": 3, "target_modules": ["v_proj", "qkv_proj", "down_proj"], "use_rslora": True}
    | {"rank_pattern": {"1.mlp.down_proj": 5}, "alpha_pattern": {"down_proj": 1}},
}


def adapted(model, folder, **options):
    torch.manual_seed(len(folder.name))
    wrapped = get_peft_model(copy.deepcopy(model), LoraConfig(**options))
    for name, weight in wrapped.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.5)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


@pytest.mark.parametrize(
    ("architecture", "kind", "settings"),
    [
        ("qwen2", "text", []),
        ("phi3", "text-split", []),  # its projections are fused
        ("qwen2", "text", [f"lora_modules.spare{number}={{}}/narrow" for number in range(MAX_JOINED_ADAPTERS)]),
        pytest.param("phi3", "text", ["tensor_parallel_size=2"], marks=pytest.mark.long),
        pytest.param("qwen2", "text", ["sequence_parallel_size=2"], marks=pytest.mark.long),
    ],
)
def test_each_request_of_a_batch_gets_its_own_adapter_and_no_others_pages(
    tmp_path, small_vocabulary, architecture, kind, settings
):
    folder = save_random_model(tmp_path / "base", architecture, small_vocabulary)
    prompt = words(40)
    references = {name: Reference(folder) for name in (None, *OPTIONS)}
    for name, options in OPTIONS.items():
        references[name].model = adapted(references[name].model, tmp_path / name, **options)
    expected = {name: reference.greedy(prompt, 16) for name, reference in references.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    modules = [f"lora_modules.{name}={tmp_path / name}" for name in OPTIONS]
    settings = [each.format(tmp_path) for each in settings]
    with local(kind, folder, *modules, *settings, "max_num_seqs=3", "admission_wait_ms=1000") as pipeline:
        first, *_, last = [*pipeline.stages.items()] * 2
        launch = last[1].parts.worker.runner.launch
        sizes = []
        last[1].parts.worker.runner.launch = lambda batch, *rest: sizes.append(len(batch)) or launch(batch, *rest)
        asked = {name: greedy(pipeline, prompt, 16, lora=name) for name in references}
        assert {name: tokens(responses) for name, responses in asked.items()} == expected
        assert sizes.count(3) >= 15
        answers = [greedy(pipeline, prompt, 1, lora=name, cache_salt="x").last() for name in (*references, "wide")]
        assert [cached_tokens(answer, first[0]) for answer in answers] == [0, 0, 0, 32]
        with pytest.raises(
            RequestError, match=r"lora: there is no adapter 'tall'; there are narrow, (spare\d+, )*wide"
        ):
            greedy(pipeline, prompt, 1, lora="tall").last()
        assert_nothing_leaks(pipeline)


def test_pictures_with_two_adapters_and_none_equal_diffusers_with_peft(tmp_path, omnigen_folder, stock_omnigen):
    size = {"height": 32, "width": 48, "num_inference_steps": 3}
    stocks = {None: stock_omnigen}
    for name, targets in (("one", ["to_q", "to_k", "to_out.0"]), ("other", ["to_v", "gate_up_proj"])):
        stocks[name] = StockOmniGen(omnigen_folder)
        wrapped = adapted(stocks[name].pipeline.transformer, tmp_path / name, r=2, lora_alpha=2, target_modules=targets)
        stocks[name].pipeline.transformer = wrapped.base_model.model
    expected = {name: stock(words(20), 1, **size)[0] for name, stock in stocks.items()}
    assert min(largest_error(expected[None], expected[name]) for name in ("one", "other")) > 10
    with local("image", omnigen_folder, *(f"lora_modules.{n}={tmp_path / n}" for n in ("one", "other"))) as pipeline:
        asked = {name: pipeline.submit(words(20), seed=1, lora=name, **size) for name in stocks}
        assert max(largest_error(picture(asked[name]), expected[name]) for name in stocks) <= 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"use_dora": True}, {}, "its option 'use_dora' is not supported"),
        ({"modules_to_save": ["norm"]}, {}, "its option 'modules_to_save' is not supported"),
        ({}, {"init_lora_weights": "pissa"}, "its option 'init_lora_weights' is not supported"),
        ({}, {"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({}, {"r": 3}, "its config has the rank 3"),
        ({}, {"lora_alpha": "many"}, "its lora_alpha is 'many', and not a number"),
        ({"target_modules": ["lm_head"]}, {}, "it (has|changes) '.*lm_head"),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_would_be_computed_wrongly_is_refused(base, tmp_path, options, edit, message):
    adapted(Reference(base).model, tmp_path, **{"r": 2, "target_modules": ["q_proj"]} | options)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(StartError, match=f"^lora_modules.mine: {message}"):
        build_stage(open_pipeline("text", str(base), [f"lora_modules.mine={tmp_path}"]), "ar")


def test_an_adapter_of_another_model_or_for_a_stage_that_takes_none_is_refused(base, tmp_path):
    adapted(Reference(base).model, tmp_path, r=2, target_modules=["q_proj"])
    pipeline = open_pipeline("image", None, [f"lora_modules.mine={tmp_path}"])
    for stage, message in (("ar", "is for a model of other sizes"), ("diffusion", "takes no adapters")):
        with pytest.raises(StartError, match=message):
            build_stage(pipeline, stage)
    with pytest.raises(StartError, match="lora_modules: pages move between the stages"):
        open_pipeline("image", None, [f"stages.ar.lora_modules.mine={tmp_path}"])
    with pytest.raises(StartError, match="lora_modules.mine: there is no folder"):
        build_stage(open_pipeline("text", str(base), ["lora_modules.mine=/no/such"]), "ar")


@pytest.mark.parametrize(
    ("architecture", "kind", "kernels"), [("phi3", "text-split", "auto"), ("qwen2", "text", "torch")]
)
def test_adapters_come_and_go_while_it_serves(tmp_path, small_vocabulary, architecture, kind, kernels):
    folder = save_random_model(tmp_path / "base", architecture, small_vocabulary)
    prompt = words(20)
    expected = {}
    for name, options in OPTIONS.items():
        reference = Reference(folder)
        reference.model = adapted(reference.model, tmp_path / "loras" / name, **options)
        expected[name] = reference.greedy(prompt, 6)
    settings = [f"lora_folder={tmp_path / 'loras'}", "max_loras=1", f"lora_modules.fixed={tmp_path / 'loras/wide'}"]
    with local(kind, folder, *settings, f"kernels={kernels}", "max_model_len=64") as pipeline:
        for name in ("narrow", "wide", "narrow"):  # under one name, in one slot, and with the other's pages cached
            pipeline.submit("A", max_tokens=1, lora="a/b", load_lora=name).last()
            asked = [greedy(pipeline, prompt, 6, lora=each) for each in ("a/b", "fixed", None)]
            assert [*map(tokens, asked)] == [expected[name], expected["wide"], Reference(folder).greedy(prompt, 6)]
        with pytest.raises(RequestError, match="^load_lora: max_loras is 1"):
            pipeline.submit("A", lora="other", load_lora="wide").last()
        assert json.loads(pipeline.submit("", lora="a/b", unload_lora=True).last()["stats"][0])["adapters"] == ["fixed"]
        with pytest.raises(RequestError, match="^lora: there is no adapter 'a/b'"):
            greedy(pipeline, prompt, 1, lora="a/b").last()
        assert_nothing_leaks(pipeline)


def test_only_a_good_adapter_inside_the_folder_is_loaded(tmp_path):
    folder = save_random_model(tmp_path / "base", "qwen2")
    loras = tmp_path / "loras"
    for place in (loras / "large", tmp_path / "outside"):
        adapted(Reference(folder).model, place, **OPTIONS["wide"])
    (loras / "link").symlink_to(tmp_path / "outside")
    with local("text", folder, f"lora_folder={loras}", "max_lora_rank=3") as pipeline:
        for path in ("../outside", str(tmp_path / "outside"), "link", "absent", "a\0"):
            with pytest.raises(RequestError, match="^load_lora: must be a folder inside lora_folder"):
                pipeline.submit("A", lora="a", load_lora=path).last()
        with pytest.raises(RequestError, match="^lora: it has the rank 4, and max_lora_rank is 3"):
            pipeline.submit("A", lora="a", load_lora="large").last()
        assert json.loads(pipeline.submit("", describe=True).last()["stats"][0])["adapters"] == []


def test_an_image_model_takes_an_adapter_while_it_serves(tmp_path, omnigen_folder):
    stock = StockOmniGen(omnigen_folder)
    size = {"height": 32, "width": 32, "num_inference_steps": 2}
    stock.pipeline.transformer = adapted(
        stock.pipeline.transformer, tmp_path / "a", r=2, target_modules=["to_q", "gate_up_proj"]
    ).merge_and_unload()
    with local("image", omnigen_folder, f"lora_folder={tmp_path}") as pipeline:
        drawn = picture(pipeline.submit("a cat", seed=1, lora="a", load_lora="a", **size))
        assert (
            largest_error(drawn, stock("a cat", 1, **size)[0])
            <= 2
            < largest_error(drawn, picture(pipeline.submit("a cat", seed=1, **size)))
        )
