"""Measuring real stages. It is checked for what it finds, never for a speed."""

import json

import pytest

from omni_backend.plan.cli import main
from tests.support.qwen3_5 import save_text_only
from tests.support.server import omni
from tests.support.text import save_random_model

pytestmark = pytest.mark.long


def measured(tmp_path, capsys, pipeline, request):
    """Also checks that the file gives the same plan."""
    pipeline, path = [*map(str, pipeline), "--set=max_num_seqs=4", "--clients=4"], tmp_path / "times.json"
    main([*pipeline, "--prompt-tokens=20", *request, f"--save-times={path}"])
    direct = capsys.readouterr().out
    main([*pipeline, f"--times={path}"])
    assert capsys.readouterr().out == direct
    return json.loads(path.read_text())


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_text_is_timed_at_each_batch_size(tmp_path, capsys, kind):
    times = measured(tmp_path, capsys, [kind, "--model", save_random_model(tmp_path, "llama")], ["-pmax_tokens=9"])
    assert (times["rows"], times["steps"]) == ([{"shared": 0, "own": 20}], 9)
    assert [size for size, _ in times["stages"][-1]["step"]] == [1, 2, 4]
    assert {1, 20} < {size for size, _ in times["stages"][0]["prefill"]}


def test_the_times_of_a_recurrent_model_have_the_size_of_its_state(tmp_path, capsys, small_vocabulary):
    pipeline = ["text-split", "--model", save_text_only(tmp_path, small_vocabulary)]
    times = measured(tmp_path, capsys, pipeline, ["-pmax_tokens=9"])
    assert all(stage["state_pages"] > 0 for stage in times["stages"])


@pytest.mark.parametrize("settings", [[], ["--set=stages.diffusion.tensor_parallel_size=2"]])
def test_pictures_are_timed_with_their_decoding(tmp_path, capsys, omnigen_folder, settings):
    pipeline = ["image", "--model", omnigen_folder, "--set=dtype=float32", *settings]
    times = measured(tmp_path, capsys, pipeline, ["-pheight=32", "-pwidth=32", "-pnum_inference_steps=6"])
    (prompt, negative), diffusion = times["rows"], times["stages"][1]
    assert prompt["own"] >= 20 and negative["shared"] and not negative["own"]
    assert (times["steps"], times["step_tokens"], diffusion["page_bytes"]) == (6, 2 * 5, 16 * 2 * 2 * 64 * 4)
    assert len(diffusion["step"]) == 3 and diffusion["render_seconds"] > 0


@pytest.mark.timeout(600)
def test_the_replicas_suite_runs():
    done = omni("bench", "replicas", "--rounds=1", "--clients=1", "--size=32", "--steps=2", "--tokens=8", timeout=550)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])["figures"]
    peers = ["one replica", "omni plan", "omni plan"] * 2 + ["round robin"] * 2
    assert [peer for figure in figures for peer in figure["remarks"]] == peers
    assert all(rate > 0 for figure in figures for rate in figure["rates"].values())
