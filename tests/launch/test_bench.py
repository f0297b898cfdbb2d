"""Each suite at a toy size. They are checked for running and for comparing outputs, never for their speed."""

import json

import pytest

from omni_backend.bench.contest import Cost, Disagreement, Machine, Timed, contest, table
from omni_backend.bench.options import Options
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


def test_the_image_suite_reports_each_peer_and_its_agreement(omnigen_folder):
    found = remarks("image", "--model", omnigen_folder, "--part=throughput", *SMALL)
    assert list(map(list, found)) == [["diffusers", "enforce_eager"]]
    assert all("largest pixel error" in remark for remark in found[0].values())


@pytest.mark.long
def test_the_text_suite_reports_its_agreement(tmp_path):
    found = remarks("text", "--model", save_random_model(tmp_path, "llama"), "--clients=2", "--tokens=4")
    assert [figure["transformers"] for figure in found] == ["2 of 2 texts the same", "1 of 1 texts the same"]


@pytest.mark.timeout(900)
def test_the_gpu_suite_runs_to_its_end_in_small_sizes_and_agrees_with_diffusers():
    done = omni("bench", "gpu", "--small", "--rounds=1", timeout=850)
    assert done.returncode == 0, done.stderr[-3000:]
    figures, diffusers = json.loads(done.stdout.splitlines()[-1])["figures"], ["diffusers", "diffusers, compiled"]
    assert [list(figure["remarks"]) for figure in figures] == [
        diffusers,
        [],
        diffusers,
        *[diffusers[:1]] * 3,
        ["a copy in one process"],
        *[[]] * 5,
    ]
    assert all(rate > 0 for figure in figures for rate in figure["rates"].values())
    assert done.stdout.count("largest pixel error") == 2 * 7  # in the table, and in the JSON
    assert all(
        "% of m" in line for line in done.stdout.splitlines() if line.startswith("| gpu") and "audio" not in line
    )


@pytest.mark.timeout(600)  # a suite starts up to seven servers
@pytest.mark.parametrize(
    ("arguments", "peers"),
    [
        (["scheduler"], ["100 waiting"]),
        (["host", "--clients=4", "--tokens=32", f"--peer={BIN / 'omni'}"], [*["the other release"] * 2, "gRPC"]),
        *(
            pytest.param(arguments, peers, marks=pytest.mark.long)
            for arguments, peers in [
                (["image", "--part=flux", "--part=qwen-image", *SMALL], ["diffusers"] * 4),
                (["speech", "--clients=1"], ["unstreamed", "one caller"]),
                (["--clients=2", "--tokens=4"], ["enforce_eager"] * 3),
                (["gateway", *SMALL, "--tokens=4"], ["gRPC"] * 6),
                (["handoff", "--part=1"], ["one NIXL READ", "inline"]),
                (["overhead", *SMALL, "--tokens=4"], ["without Triton"] * 4),
                (["load", *SMALL], ["step_execution: false"] * 4),
                (["overload", *SMALL, "--tokens=4"], ["kept full"] * 3),
                (["scaling", *SMALL, "--tokens=4"], ["a tenth of it"] * 3 + ["2% of a core"]),
                (["quality", *SMALL[1:], "--tokens=4"], ["without"] * 4),
            ]
        ),
    ],
)
def test_the_other_suites_run(arguments, peers):
    assert [peer for figure in remarks(*arguments, timeout=550) for peer in figure] == peers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scheduler", "--size=64"], "--size: has no effect on the scheduler suite"),
        (["worker", "--set=a=b"], "--set: has no effect"),
        (["text", "--part=mixed"], "--part: the text suite has throughput, latency, not 'mixed'"),
    ],
)
def test_an_option_that_a_suite_would_ignore_is_refused(arguments, message):
    done = omni("bench", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_the_table_has_medians_shares_and_missing_peers():
    runners = {"omni": lambda number: Timed([99, 1, 4, 2][number]), "slow": lambda _: Timed(8), "absent": None}
    figure = contest("suite", "work", "s", 1, runners, lambda *_: "fine", 3, {"omni": Cost(100), "slow": Cost(100, 20)})
    assert table([figure], MACHINE).splitlines()[2:] == [
        "| suite | work | 2 s (50% of matrix) | slow | 8 s (25% of memory) | 4.00 | fine |",
        "| suite | work | 2 s (50% of matrix) | absent | missing |  |  |",
    ]


def test_outputs_that_differ_stop_the_benchmark():
    with pytest.raises(Disagreement, match="differs by 3 of 255"):
        compare_images(Options(), [[[0]]], [[[3]]])
    with pytest.raises(Disagreement, match="only 2 of 4"):
        compare_texts(Options(), [list("abcd")], [list("abxx")])
    with pytest.raises(Disagreement, match="only 0 of 1"):
        compare_texts(Options(), [["a"]], [["b"]])
