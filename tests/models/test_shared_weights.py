"""A stage that finds its weights in shared memory reads none from the checkpoint, and gives the same results."""

import json
import math
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from omni_backend.layers import linear
from omni_backend.sharing import origin
from omni_backend.worker.code_version import code_version
from tests.families import dit, whole
from tests.support import architectures, embedding, gemma3, gpt_oss, quantized, qwen3_5
from tests.support.families import PAGED, Family, submit
from tests.support.local import greedy, local, picture
from tests.support.pictures import largest_error
from tests.support.sharing import sharing_stages

TIED = partial(gemma3.save_random_gemma3_text, tie_word_embeddings=True)
SMALL = {"seed": 1, "num_inference_steps": 2, "height": 32, "width": 32}
SMALL_POOL = "kv_cache_memory_bytes=64MiB", "max_model_len=2048"


class Pixels:
    """torch's products may round differently if a library's weights lie at another alignment."""

    def __init__(self, image):
        self.image = image

    def __eq__(self, other):
        return largest_error(self.image, other.image) <= 1


def text(pipeline):
    return greedy(pipeline, "Once upon a time", 8).last()["logprobs"][0]


def small_image(pipeline):
    return Pixels(picture(pipeline.submit("a fox", **SMALL)))


def small_video(pipeline):
    return pipeline.submit("a fox", num_frames=5, **SMALL).last()["video_output"][0]


def vectors(pipeline):
    return np.asarray(embedding.embed(pipeline, ["a fox"]).embeddings).tolist()


def language_model(save, *settings):
    return lambda folder, vocabulary: ("text", save(folder, vocabulary), settings, text)


def in_transformers_backend(model_type):
    def save(folder, vocabulary):
        AutoTokenizer.from_pretrained(vocabulary).save_pretrained(folder)
        return architectures.save_random(folder, architectures.causal_config(model_type))

    return language_model(save)


def paged(name):
    def save(folder, _):
        family = Family(name, folder)
        case = next(iter(family.cases.values()))
        return "image", folder, SMALL_POOL, lambda pipeline: submit(pipeline, case).last()["image_output"][0]

    return save


def diffusion(module, name, *settings):
    return lambda folder, _: ("image", module.save(folder, name), settings, small_image)


def embedder(model_type):
    def save(folder, vocabulary):
        embedding.save_embedder(folder, model_type, vocabulary)
        return "embedding", folder, (), vectors

    return save


def written(name):
    def save(folder, vocabulary):
        quantized.save_written(name, folder, vocabulary)
        return folder

    return language_model(save)


CASES = {
    "awq": written("awq"),
    "gemma3-int4": language_model(gemma3.save_random_gemma3_text, "quantization=int4"),
    "olmoe-in-transformers": in_transformers_backend("olmoe"),
    "flux": diffusion(dit, "flux"),
    "sdxl": diffusion(whole, "sdxl"),
    "bagel": paged("bagel"),
}
LEFT_OUT = "sdxl", "inpainting", "kandinsky", "kontext"  # the last three take no plain request of this size
LONG_CASES = {
    **{name: written(name) for name in quantized.WRITTEN_NAMES if name != "awq"},
    "tied-in-torch": language_model(TIED, "kernels=torch"),
    "tied": language_model(TIED),
    "gemma3-int8": language_model(gemma3.save_random_gemma3_text, "quantization=int8"),
    "gpt-oss": language_model(gpt_oss.save_random_gpt_oss),
    "qwen3.5": language_model(lambda folder, words: qwen3_5.save_with_vision(folder, words, experts=True)),
    "gpt2-in-transformers": in_transformers_backend("gpt2"),
    **{name: paged(name) for name in PAGED if name != "bagel"},
    "wan": lambda folder, _: ("video", dit.save(folder, "wan"), (), small_video),
    **{name: diffusion(dit, name) for name in ("klein", "flux2-dev", "qwen", "z-image")},
    **{f"whole-{name}": diffusion(whole, name) for name in whole.BUILDERS if name not in LEFT_OUT},
    "bert": embedder("bert"),
    "t5": embedder("t5"),
}


def spoil_matrices(path):
    """Overwrites every tensor of a safetensors file that is not a vector with NaN, or with all bits set."""
    with path.open("r+b") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for tensor in header.values():
            start, stop = tensor["data_offsets"]
            if math.prod(tensor["shape"]) > max(tensor["shape"], default=1):
                file.seek(8 + header_size + start)
                file.write(b"\xff" * (stop - start))


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.long) for name in LONG_CASES)])
def test_a_second_worker_needs_no_matrix_of_the_checkpoint(name, tmp_path, small_vocabulary, monkeypatch):
    kind, folder, settings, ask = (CASES | LONG_CASES)[name](tmp_path, small_vocabulary)
    with local(kind, folder, *settings) as private:
        expected = ask(private)
    monkeypatch.setattr(origin, "_file_status", str)  # so that the change below goes unnoticed
    with sharing_stages(), local(kind, folder, *settings) as first:
        assert ask(first) == expected
        for path in Path(folder).rglob("*.safetensors"):
            spoil_matrices(path)
        with local(kind, folder, *settings) as second:
            assert ask(second) == expected


def test_other_settings_and_a_rewritten_checkpoint_get_weights_of_their_own(tmp_path, small_vocabulary):
    folder = gemma3.save_random_gemma3_text(tmp_path / "served", small_vocabulary)
    other = gemma3.save_random_gemma3_text(tmp_path / "other", small_vocabulary, initializer_range=0.3)
    variants = [(), ("kernels=torch",), ("dtype=bfloat16",), ("quantization=int4",)]

    def logprobs(folder, *settings):
        with local("text", folder, *settings) as pipeline:
            return text(pipeline)

    expected = [logprobs(folder, *settings) for settings in variants]
    expected_of_other = logprobs(other)
    assert expected_of_other != expected[0]
    with sharing_stages():
        assert [logprobs(folder, *settings) for settings in variants] == expected
        status = (folder / "model.safetensors").stat()
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
        assert logprobs(folder) == expected_of_other


def test_a_worker_with_an_edited_plug_in_makes_weights_of_its_own(tmp_path, small_vocabulary, monkeypatch, request):
    folder = gemma3.save_random_gemma3_text(tmp_path / "model", small_vocabulary)
    metadata = tmp_path / "site" / "edited-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: edited\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[omni_backend.families]\nedited = edited_family:FAMILY\n")
    monkeypatch.syspath_prepend(metadata.parent)
    request.addfinalizer(code_version.cache_clear)

    def logprobs_after_edit(comment):
        source = f"from omni_backend.models.causal_lm import FAMILY  # {comment}"
        (metadata.parent / "edited_family.py").write_text(source)
        code_version.cache_clear()  # as in a new worker
        with local("text", folder) as pipeline:
            return text(pipeline)

    with sharing_stages():
        before = logprobs_after_edit("first")
        concatenate = linear._concatenate
        monkeypatch.setattr(linear, "_concatenate", lambda *arguments: 2 * concatenate(*arguments))
        assert logprobs_after_edit("first") == before
        assert logprobs_after_edit("second") != before
