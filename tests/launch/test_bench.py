"""The benchmarks' options and reports. `make long` also runs each suite at a toy size, and never checks its speed."""

import json
from importlib.util import find_spec

import pytest

from omni_backend.bench.contest import Cost, Disagreement, Figure, Machine, Timed, contest, kernel_table, table
from omni_backend.bench.options import Options
from omni_backend.bench.profiling import kernels_in
from omni_backend.bench.work import compare_images, compare_texts
from tests.support.server import BIN, omni
from tests.support.text import save_random_model

MACHINE = Machine("a machine", flops=100, bytes=10)
SMALL = ["--clients=2", "--size=32", "--steps=2"]


def remarks(*arguments, timeout=180):
    done = omni("bench", *arguments, "--rounds=1", timeout=timeout)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])["figures"]
    assert all(figure["rates"]["omni"] > 0 for figure in figures)
    return [figure["remarks"] for figure in figures]


@pytest.mark.long
def test_the_image_suite_reports_each_peer_and_its_agreement(omnigen_folder):
    found = remarks("image", "--model", omnigen_folder, "--part=throughput", *SMALL)
    assert list(map(list, found)) == [["diffusers", "enforce_eager"]]
    assert all("largest pixel error" in remark for remark in found[0].values())


@pytest.mark.long
def test_the_text_suite_reports_its_agreement_and_that_the_adapter_changes_the_texts(tmp_path):
    model = save_random_model(tmp_path, "llama")
    found = remarks("text", "--model", model, "--clients=2", "--tokens=4", f"--peer={BIN / 'omni'}")
    for peer in ("transformers", "the other release"):
        assert [figure[peer] for figure in found[:2]] == ["2 of 2 texts the same", "1 of 1 texts the same"]
    assert found[2:4] == [{"no adapter": "0 of 2 texts the same"}, {"no adapter": "0 of 1 texts the same"}]
    assert found[4:] == [{"our own model": "2 of 2 texts the same"}, {"our own model": "1 of 1 texts the same"}]


@pytest.mark.long
@pytest.mark.skipif(not (find_spec("faster_whisper") and find_spec("jiwer")), reason="it needs the extra bench")
def test_the_transcription_suite_reports_both_word_error_rates():
    found = remarks("transcription", "--model=openai/whisper-tiny", "--small", "--clients=2")
    assert [len(figure) for figure in found] == [1, 1, 1, 1]
    for figure in found:
        assert all("word error rate" in remark and "and theirs" in remark for remark in figure.values())


@pytest.mark.long
@pytest.mark.timeout(600)  # a suite starts up to seven servers
@pytest.mark.parametrize(
    ("arguments", "peers"),
    [
        (["scheduler"], ["100 waiting"]),
        (["host", "--clients=4", "--tokens=32", f"--peer={BIN / 'omni'}"], [*["the other release"] * 2, "gRPC"]),
        (["image", "--part=flux", "--part=qwen-image", *SMALL], ["diffusers"] * 4),
        (["image", "--part=sdxl", *SMALL], ["diffusers"]),
        (["image", "--part=flux", "--skip=diffusers", f"--peer={BIN / 'omni'}", *SMALL], ["the other release"] * 2),
        (["embedding", "--part=batches"], ["sentence-transformers"]),
        (["tts", "--small", "--clients=2", "--tokens=5"], ["qwen-tts, bfloat16", "qwen-tts, float32"]),
        (["speech", "--clients=1"], ["unstreamed", "one caller"]),
        (["streamed_text"], ["a plain request", "/v1/audio/speech"]),
        (["--clients=2", "--tokens=4"], ["enforce_eager"] * 3),
        (["gateway", *SMALL, "--tokens=4"], ["gRPC"] * 6),
        (["handoff", "--part=1"], ["one NIXL READ", "inline"]),
        (["overhead", *SMALL, "--tokens=4"], ["without Triton"] * 4),
        (["function"], ["without the function"] * 3),
        (["load", *SMALL], ["step_execution: false"] * 4),
        (["overload", *SMALL, "--tokens=4"], ["kept full"] * 3),
        (["map", "--prompts=200"], ["AsyncClient.map", "128 asyncio callers", "320 asyncio callers"]),
        (["batch", "--prompts=200"], ["128 aiohttp callers", "320 aiohttp callers"]),
        (["interference", "--part=parts"], ["omni"]),
        (["scaling", *SMALL, "--tokens=4"], ["a tenth of it"] * 3 + ["2% of a core"]),
        (["quality", *SMALL[1:], "--tokens=4"], ["without"] * 5),
        (["int4", "--clients=2", "--tokens=4"], ["llama.cpp, Q4_0"] * 2 if find_spec("llama_cpp") else []),
    ],
)
def test_the_other_suites_run(arguments, peers):
    assert [peer for figure in remarks(*arguments, timeout=550) for peer in figure] == peers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scheduler", "--size=64"], "--size: has no effect on the scheduler suite"),
        (["worker", "--set=a=b"], "--set: has no effect"),
        (["text", "--part=mixed"], "--part: the text suite has throughput, latency, adapter, backend, not 'mixed'"),
        (["text", "--skip=diffusers"], "--skip: the text suite has llama.cpp, transformers, not 'diffusers'"),
    ],
)
def test_an_option_that_a_suite_would_ignore_is_refused(arguments, message):
    done = omni("bench", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_the_table_has_medians_shares_and_missing_peers():
    runners = {"omni": lambda number: Timed([99, 1, 4, 2][number]), "slow": lambda _: Timed(8), "absent": None}
    figure = contest("suite", "work", "s", 1, runners, lambda *_: "fine", 3, {"omni": Cost(100), "slow": Cost(100, 20)})
    assert table([figure], MACHINE).splitlines()[2:] == [
        "| suite | work | 2 s (50% of matrix) | 1 s | slow | 8 s (25% of memory) | 4.00 | fine |",
        "| suite | work | 2 s (50% of matrix) | 1 s | absent | missing |  |  |",
    ]


def test_a_peer_may_have_a_comparison_of_its_own():
    runners = {"omni": lambda _: "a", "exact": lambda _: "b", "rounded": lambda _: "c"}
    own = {"rounded": lambda ours, theirs: f"own {theirs}", "skipped": None}
    figure = contest("suite", "work", "s", 1, runners, lambda ours, theirs: f"usual {theirs}", 1, compare_by_peer=own)
    assert figure.remarks == {"exact": "usual ['b']", "rounded": "own ['c']"}


def test_the_slowest_kernels_are_summed_over_traces_without_the_hosts_ops(tmp_path):
    events = [{"cat": "kernel", "name": f"kernel {number}", "dur": 1000 * number} for number in range(1, 13)]
    events.append({"cat": "cpu_op", "name": "aten::mm", "dur": 10**9})
    for stage in ("ar", "diffusion"):
        (tmp_path / f"{stage}.1.trace.json").write_text(json.dumps({"traceEvents": events}))
    lines = kernel_table(Figure("gpu", "work", "s", {}, kernels=kernels_in(tmp_path, "cuda"))).splitlines()[4:]
    assert len(lines) == 10
    assert (lines[0], lines[-1]) == ("| `kernel 12` | 2 | 24.00 | 15% |", "| `kernel 3` | 2 | 6.00 | 4% |")


def test_outputs_that_differ_stop_the_benchmark():
    with pytest.raises(Disagreement, match="differs by 3 of 255"):
        compare_images(Options(), [[[0]]], [[[3]]])
    with pytest.raises(Disagreement, match="only 2 of 4"):
        compare_texts(Options(), [list("abcd")], [list("abxx")])
    with pytest.raises(Disagreement, match="only 0 of 1"):
        compare_texts(Options(), [["a"]], [["b"]])
