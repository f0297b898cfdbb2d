"""Checkpoints that have their weights in variants such as fp16."""

import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part
from omni_backend.loading.pretrained import stem_of
from omni_backend.loading.weights import open_weights
from omni_backend.models.registry import open_pipeline
from omni_backend.ops.device import Placement
from omni_backend.worker.checkpoints import lacks_weights, locate
from tests.families import whole
from tests.support.local import greedy, local, picture, tokens
from tests.support.pictures import largest_error
from tests.support.text import save_random_model

CPU = Placement(torch.device("cpu"), torch.float32, 1)
MARKS = {None: 1.0, "fp16": 2.0, "bf16": 3.0}
PARTS = {"vae": "quant_conv.bias", "text_encoder": "final_layer_norm.bias"}


def save(folder, vae, text_encoder, **options):
    """Each part in the given variants, which one weight tells apart."""
    whole.save(folder, "sd")
    for part, model, variants in (("vae", whole._vae(), vae), ("text_encoder", whole._clip()[0], text_encoder)):
        shutil.rmtree(folder / part)
        for variant in variants:
            model.get_parameter(PARTS[part]).data.fill_(MARKS[variant])
            model.save_pretrained(folder / "one", variant=variant, **options)
            shutil.copytree(folder / "one", folder / part, dirs_exist_ok=True)
            shutil.rmtree(folder / "one")
    return folder


def located(model, variant=None, *settings):
    settings = [*settings, f"variant={variant}"] if variant else settings
    return locate(open_pipeline("image", str(model), settings), "diffusion")[1]


def variants_read(checkpoint):
    """By the libraries, and by our own reader."""
    found = []
    for part, name in PARTS.items():
        model = load_part(checkpoint, part, CPU)
        weights = open_weights(checkpoint, CPU, part, stem_of(type(model)))
        own = next(weights.tensor(each) for each in weights.names if each in (name, f"text_model.{name}"))
        assert torch.equal(own, model.get_parameter(name))
        found += [variant for variant, mark in MARKS.items() if mark == own[0]]
    return found


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "40KB"}], ids=["in one file", "in shards"])
def test_the_setting_chooses_and_a_part_without_that_variant_gives_its_plain_files(tmp_path, options):
    save(tmp_path, [None, "fp16", "bf16"], [None, "fp16"], **options)
    assert len(list(tmp_path.glob("*/*.index.fp16.json"))) == 2 * len(options)
    found = [located(tmp_path, variant) for variant in MARKS]
    assert list(map(variants_read, found)) == [[None, None], ["fp16", "fp16"], ["bf16", None]]
    digests = [each.digest() for each in found]
    assert len(set(digests)) == 3
    for path in tmp_path.glob("vae/*bf16*"):
        path.unlink()
    assert [each.digest() for each in found[:2]] == digests[:2]


def test_shards_as_earlier_releases_of_diffusers_named_them(tmp_path):
    vae = save(tmp_path, ["fp16"], [None], max_shard_size="40KB") / "vae"
    index = (vae / "diffusion_pytorch_model.safetensors.index.fp16.json").rename(
        vae / "diffusion_pytorch_model.safetensors.fp16.index.json"
    )
    for shard in list(vae.glob("*.safetensors")):
        name = shard.name.replace(".fp16", "").replace(".safetensors", ".fp16.safetensors")
        index.write_text(index.read_text().replace(shard.name, name))
        shard.rename(vae / name)
    assert variants_read(located(tmp_path)) == ["fp16", None]


def test_a_pipeline_with_only_fp16_files_needs_no_setting(tmp_path):
    whole.BUILDERS["sdxl"]().to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    options = {"height": 32, "width": 32, "num_inference_steps": 2}
    stock = diffusers.DiffusionPipeline.from_pretrained(tmp_path, variant="fp16", dtype=torch.float32)
    expected = stock("a cat", generator=torch.Generator().manual_seed(1), **options).images[0]
    with local("image", tmp_path) as pipeline:
        assert largest_error(picture(pipeline.submit("a cat", seed=1, **options)), expected) <= 2


def test_a_language_model_has_variants_too(tmp_path):
    plain = save_random_model(tmp_path / "plain", "llama")
    other = tmp_path / "other"
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    model.model.norm.weight.data.neg_()
    model.save_pretrained(shutil.copytree(plain, other), variant="ema", max_shard_size="1MB")
    with local("text", other, "variant=ema", "kernels=torch", "max_model_len=64") as pipeline:
        (token,) = tokens(greedy(pipeline, "a red cat", 1))
    logits = model(**transformers.AutoTokenizer.from_pretrained(plain)("a red cat", return_tensors="pt")).logits
    assert token == logits[0, -1].argmax()


def test_a_variant_that_cannot_be_read_is_refused_with_those_that_can(tmp_path):
    save(tmp_path, ["fp16", "bf16"], [None, "fp16"])
    for settings, message in [
        (["ema"], "variant: the checkpoint has no 'ema'; it has bf16, fp16"),
        ([], "variant: must be one of bf16, fp16, as vae/"),
        (["fp16", "load_format=dummy"], "variant: has no effect on dummy weights"),
    ]:
        with pytest.raises(StartError, match=message):
            located(tmp_path, *settings)


@pytest.mark.parametrize("name", ["model.safetensors-00001-of-00002.safetensors", "model-0001-of-0032.safetensors"])
def test_other_names_of_shards_are_no_variants(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(StartError, match="it has none"):
        Checkpoint.locate(str(tmp_path), variant="fp16")


@pytest.mark.parametrize(
    ("text_encoder", "variant", "fetched"),
    [
        ([None, "fp16"], None, ["model", "diffusion_pytorch_model"]),
        ([None, "fp16"], "fp16", ["model.fp16", "diffusion_pytorch_model.fp16"]),
        (["fp16"], None, ["model.fp16", "diffusion_pytorch_model"]),
        ([None], "ema", []),
    ],
)
def test_from_the_hub_only_the_chosen_files_are_fetched(tmp_path, monkeypatch, text_encoder, variant, fetched):
    source = save(tmp_path / "hub", [None, "fp16"], text_encoder)
    cache = tmp_path / "commit"
    names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]

    def snapshot(model, revision=None, **patterns):
        for name in filter_repo_objects(names, **patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, cache / name)
        return cache

    listed = [SimpleNamespace(path=name) for name in names]
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda model, name, revision: cache / name)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda model, revision: listed)
    if fetched:
        located("someone/model", variant)
        assert lacks_weights(open_pipeline("image", "someone/model", ["variant=bf16"]), "diffusion")
    else:
        with pytest.raises(StartError, match="it has fp16"):
            located("someone/model", variant)
    assert [path.stem for part in sorted(PARTS) for path in cache.glob(f"{part}/*.safetensors")] == fetched
