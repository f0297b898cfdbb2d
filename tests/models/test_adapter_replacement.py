"""An adapter's identity is its content, and a refused replacement leaves the old one working."""

import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save

from omni_backend.config.query import LoadedAdapter
from omni_backend.errors import RequestError
from omni_backend.host.adapter_files import PEFT_FILE, files_of, version_of
from omni_backend.host.rundir import RunDir
from omni_backend.loading.adapters import reading_for_request
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.pipeline import adapter_copies
from omni_backend.pipeline.adapter_copies import copy_adapter, remove_unused
from tests.families import dit
from tests.families.trainers import Trained, write
from tests.models.test_lora import OPTIONS, adapted
from tests.support.local import greedy, local, tokens
from tests.support.text import Reference, save_random_model, words

PROMPT = words(40)


def overwrite(path, content):
    """Writes into the same file, which keeps its size and its time."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def spoil(path):
    """Makes the file's last number a NaN."""
    overwrite(path, path.read_bytes()[:-4] + b"\xff" * 4)


def two_versions(model, folder):
    """Saves two adapters of one size as `first` and `second`, and returns each one's reference."""
    references = {}
    for name in ("first", "second"):
        references[name] = Reference(model)
        references[name].model = adapted(references[name].model, folder / name, **OPTIONS["wide"])
    return references


@pytest.fixture(scope="module")
def model(tmp_path_factory, small_vocabulary):
    return save_random_model(tmp_path_factory.mktemp("qwen2"), "qwen2", small_vocabulary)


def test_every_replica_and_stage_of_a_language_model_follows_the_content(model, tmp_path):
    expected = {name: each.greedy(PROMPT, 6) for name, each in two_versions(model, tmp_path).items()}
    assert expected["first"] != expected["second"]
    file = shutil.copytree(tmp_path / "first", tmp_path / "live") / PEFT_FILE
    settings = [f"lora_folder={tmp_path}", "num_replicas=2", "routing=round_robin", "max_loras=1", "max_model_len=64"]
    with local("text-split", model, *settings) as pipeline:

        def load():
            pipeline.submit("A", max_tokens=1, lora="own", load_lora="live").last()

        def answers():
            return [tokens(greedy(pipeline, PROMPT, 6, lora="own")) for _ in range(2)]

        load()
        assert answers() == [expected["first"]] * 2
        overwrite(file, (tmp_path / "second" / PEFT_FILE).read_bytes())
        assert answers() == [expected["first"]] * 2
        load()
        spoil(file)  # before the other replicas have read it
        with pytest.raises(RequestError, match="are not finite"):
            load()
        shutil.rmtree(file.parent)
        assert answers() == [expected["second"]] * 2
        assert all(stage.parts.worker.runner.spec.adapters._slots for stage in pipeline.stages.values())


def test_so_do_those_of_a_diffusion_model(dit_folder, tmp_path):
    folder = dit_folder("flux")
    case = dit.CASES["flux"]["plain"]
    first, second = (Trained("flux", folder, seed) for seed in (1, 2))
    file = first.save("ai_toolkit", tmp_path / "live")
    settings = [f"lora_folder={tmp_path}", f"lora_modules.fixed={file}", "stages.diffusion.num_replicas=2"]
    with local("image", folder, *dit.TWO, *settings, "routing=round_robin") as pipeline:

        def error(name, trained):
            images = [dit.drawn(case.submit(pipeline, lora=name)) for _ in range(2)]
            return max(dit.largest_error(image, dit.draw(trained.merged, case)) for image in images)

        case.submit(pipeline, lora="own", load_lora="live").last()
        assert error("own", first) <= 2 < error("own", second)
        overwrite(file, second.save("ai_toolkit", tmp_path / "second").read_bytes())
        case.submit(pipeline, lora="own", load_lora="live").last()
        spoil(file)
        with pytest.raises(RequestError, match="are not finite"):
            case.submit(pipeline, lora="own", load_lora="live").last()
        assert error("own", second) <= 2
        assert error("fixed", first) <= 2  # which was read from the same file at start


def test_other_requests_are_answered_while_an_adapter_is_hashed_and_a_cancel_stops_that(model, tmp_path, monkeypatch):
    expected = two_versions(model, tmp_path)["first"].greedy(PROMPT, 2)
    begun = threading.Event()
    released = threading.Event()
    copy_file = adapter_copies._copy_file

    def slow_copy_file(*arguments):
        begun.set()
        assert released.wait(60)
        return copy_file(*arguments)

    with local("text", model, f"lora_folder={tmp_path}", "max_model_len=64") as pipeline:
        pipeline.submit("A", max_tokens=1, lora="own", load_lora="first").last()
        monkeypatch.setattr(adapter_copies, "_copy_file", slow_copy_file)
        loading = pipeline.submit("A", max_tokens=1, lora="own", load_lora="second")
        assert begun.wait(60)
        assert tokens(greedy(pipeline, PROMPT, 2, lora="own")) == expected
        loading.leaving = True
        released.set()
        with pytest.raises(RequestError, match="cancelled"):
            loading.last()
        assert len(list(pipeline._frontend.adapters._store().iterdir())) == 1


def test_stages_differ_if_one_value_of_a_large_adapter_does(tmp_path):
    """A checkpoint's own weights are only sampled."""
    file = write(tmp_path / "a.safetensors", {"a": torch.zeros(1 << 20)})
    (tmp_path / "model").mkdir()
    checkpoint = Checkpoint(tmp_path / "model", adapters={"own": Checkpoint(file)})
    before = checkpoint.digest()
    tensors = load_file(file)
    tensors["a"][2000] = 1
    overwrite(file, save(tensors))
    assert checkpoint.digest() != before


def test_a_host_without_the_copy_reads_the_folder_only_while_it_has_that_content(tmp_path):
    file = write(tmp_path / "a.safetensors", {"a": torch.zeros(4)})
    (tmp_path / "store").mkdir()
    copy = copy_adapter(files_of(file), tmp_path / "store", lambda: None)
    assert copy.name == version_of(file) == version_of(copy)
    here = LoadedAdapter(str(file), copy.name, str(copy))
    elsewhere = replace(here, copy=str(tmp_path / "absent"))
    with reading_for_request(elsewhere) as path:
        assert path == file
    spoil(file)
    with reading_for_request(here) as path:
        assert path == copy
    with pytest.raises(RequestError, match="its files have changed"), reading_for_request(elsewhere):
        pass


def test_a_copy_is_removed_once_nothing_can_need_it(tmp_path):
    for name in ("@named", "@just_replaced", "@old"):
        (tmp_path / name).mkdir()
    for name in ("@named", "@old"):
        os.utime(tmp_path / name, (0, 0))
    remove_unused(tmp_path, {"@named"}, grace_seconds=600)
    assert {path.name for path in tmp_path.iterdir()} == {"@named", "@just_replaced"}


def test_the_copies_go_with_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_backend.host.rundir.ROOT", tmp_path)
    run = RunDir(os.getpid())
    store = run.disk_folder("text.adapters")
    assert store == RunDir(os.getpid()).disk_folder("text.adapters")
    Path(store, "copy").touch()
    run.remove()
    assert not store.exists()
