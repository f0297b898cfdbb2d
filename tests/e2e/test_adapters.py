"""Adapters and hub checkpoints through Triton and the gateway. The server runs offline, from a cache."""

import base64
import shutil

import diffusers
import openai
import pytest
import torch
import transformers
import yaml

from omni_backend.host.adapter_files import PEFT_FILE
from tests.families import dit, trainers
from tests.models.test_adapter_replacement import PROMPT, overwrite, spoil, two_versions
from tests.support.hub import RESTRICTED, MockHub, set_offline
from tests.support.server import Served, omni
from tests.support.text import save_random_model
from tests.support.tokenizer_files import save_only_spiece, save_tekken

CASE = dit.CASES["flux"]["plain"]


@pytest.fixture(scope="module")
def flux(dit_folder, tmp_path_factory):
    """Its T5 tokenizer has only a spiece.model, and it has a folder that its pipeline does not name."""
    folder = shutil.copytree(dit_folder("flux"), tmp_path_factory.mktemp("flux"), dirs_exist_ok=True)
    pieces = save_only_spiece(folder / "tokenizer_2")
    assert dit.stock(folder).tokenizer_2.encode(CASE.prompt) == pieces.encode(CASE.prompt, add_eos=True)
    shutil.copytree(folder / "vae", folder / "vae_1_0")
    return folder


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """It has a tekken.json, for which transformers by default takes mistral-common's tokenizer."""
    tekken = save_tekken(tmp_path_factory.mktemp("tekken"))
    folder = save_random_model(tmp_path_factory.mktemp("mistral"), "mistral", tekken.parent)
    shutil.copy(tekken, folder)
    assert type(transformers.AutoTokenizer.from_pretrained(folder)).__name__ == "MistralCommonBackend"
    return folder


@pytest.fixture(scope="module")
def trained(flux):
    return trainers.Trained("flux", flux)


@pytest.fixture(scope="module")
def server(flux, mistral, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    adapters = {layout: str(trained.save(layout, folder / layout)) for layout in trainers.LAYOUTS}
    pipelines = {
        "image": {"model": "someone/flux", "lora_modules": adapters},
        "text": {"model": str(mistral), "max_model_len": 256},
    }
    for kind, settings in pipelines.items():
        settings |= {"version": 2, "kind": kind, "dtype": "float32", "lora_folder": str(folder)}
        (folder / f"{kind}.yaml").write_text(yaml.safe_dump(settings))
    with pytest.MonkeyPatch.context() as patch, MockHub(folder) as hub:
        hub.use(patch)
        hub.repositories["someone/flux"] = flux
        diffusers.DiffusionPipeline.download("someone/flux")
        set_offline(patch)
        served = Served(folder / "image.yaml", folder / "text.yaml", openai=True)
    with served as server:
        server.folder = folder
        yield server
        server.assert_nothing_leaks()


def load(api, pipeline, name, path):
    body = {"model": pipeline, "lora_name": name, "lora_path": str(path), "load_inplace": True}
    api.post("/load_lora_adapter", body=body, cast_to=str)


def drawn(api, model):
    more = {name: CASE.params[name] for name in ("seed", "num_inference_steps")}
    answer = api.images.generate(model=model, prompt=CASE.prompt, size="48x32", extra_body=more)
    return dit.frames_of(base64.b64decode(answer.data[0].b64_json))


def test_a_cache_that_diffusers_filled_and_a_tokenizer_with_only_spiece_serve(api, flux):
    dit.check(drawn(api, "image"), CASE, flux)


def test_each_trainer_s_layout_gives_the_image_of_the_merged_weights(api, flux, trained):
    expected = dit.draw(trained.merged, CASE)
    assert dit.largest_error(expected, dit.expected(flux, CASE)) > 10
    for layout in trainers.LAYOUTS:
        assert dit.largest_error(drawn(api, layout), expected) <= 2, layout


def test_a_diffusion_adapter_is_replaced_by_its_content_and_may_change_a_bias(server, api, flux, trained):
    file = trained.save("kohya", server.folder / "style")
    CASE.ask(server.client, "image", lora="style", load_lora=str(file))
    second = trainers.Trained("flux", flux, seed=1)
    overwrite(file, second.save("kohya", server.folder / "next").read_bytes())
    CASE.ask(server.client, "image", lora="style", load_lora=str(file))
    bias = second.merged.transformer.x_embedder.bias
    change = torch.linspace(-1, 1, len(bias))
    trainers.write(file, trainers.kohya(trained.original) | {"lora_unet_img_in.diff_b": change[1:]})
    with pytest.raises(openai.BadRequestError, match="lora_path: .*is for a model of other sizes"):
        load(api, "image", "style", file)
    without_bias = dit.draw(second.merged, CASE)
    assert dit.largest_error(drawn(api, "style"), without_bias) <= 2

    trainers.write(file, trainers.kohya(second.original) | {"lora_unet_img_in.diff_b": change})
    load(api, "image", "style", file)
    bias.data += change
    with_bias = drawn(api, "style")
    assert dit.largest_error(with_bias, dit.draw(second.merged, CASE)) <= 2
    assert dit.largest_error(with_bias, without_bias) > 2


def test_a_replacement_of_the_same_size_and_time_serves_and_a_refused_one_does_not(server, api, mistral):
    def text():
        return api.completions.create(model="sql", prompt=PROMPT, max_tokens=8, temperature=0).choices[0].text

    expected = {name: each.text(PROMPT, 8) for name, each in two_versions(mistral, server.folder).items()}
    assert expected["first"] != expected["second"]
    file = server.folder / "first" / PEFT_FILE
    load(api, "text", "sql", "first")
    assert text() == expected["first"]
    overwrite(file, (server.folder / "second" / PEFT_FILE).read_bytes())
    load(api, "text", "sql", "first")
    assert text() == expected["second"]
    spoil(file)
    with pytest.raises(openai.BadRequestError, match="are not finite"):
        load(api, "text", "sql", "first")
    server.signal("text_ar worker")  # its successor has to read the adapter again
    assert text() == expected["second"]


def test_a_gated_model_without_a_token_is_refused_with_the_hub_s_advice(mistral, tmp_path, monkeypatch):
    with MockHub(tmp_path) as hub:
        hub.use(monkeypatch)
        hub.repositories["someone/gated"] = mistral
        hub.gated.add("someone/gated")
        done = omni("serve", "--model", "someone/gated")
    assert done.returncode == 1
    assert RESTRICTED in done.stderr and "set HF_TOKEN" in done.stderr
