"""Predictions from a times file, against what can be worked out by hand."""

import json
from pathlib import Path

import pytest

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import StartError
from omni_backend.plan.cli import main
from omni_backend.plan.search import Planner
from omni_backend.plan.times import read_times, seconds_at

PREFILL = {"prefill": [[1, 0.002], [50, 0.1]]}  # 2 ms a token, so 64 ms a prompt
DECODE = {"step": [[1, 0.01], [8, 0.024]]}
STAGES = {
    "image": {"ar": PREFILL, "diffusion": {"step": [[1, 0.4]], "render_seconds": 0.2, "saturation": 10}},
    "text": {"ar": PREFILL | DECODE},
    "text-split": {"prefill": PREFILL, "decode": DECODE},
}


def times_of(kind, **changes):
    """A picture takes 1 s in its second stage."""
    common = {"model": DEFAULT_MODEL, "pages": 999, "page_bytes": 1000, "max_num_batched_tokens": 512}
    stages = [{"name": name, **common, **own} for name, own in STAGES[kind].items()]
    work = {"steps": 2, "step_tokens": 10} if kind == "image" else {"steps": 101}
    head = {"version": 1, "source": "made up", "request": "one", "block_size": 16, "rows": [{"shared": 0, "own": 32}]}
    return head | work | {"stages": stages} | changes


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "times.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / "times.json"

    return write


@pytest.fixture
def planner(file):
    def make(kind, *settings, times=None):
        pipeline = load_pipeline(kind, None, ["max_num_seqs=8", *settings])
        return Planner(pipeline, read_times(file(times or times_of(kind)), pipeline))

    return make


@pytest.fixture
def brief(monkeypatch):
    """For a test that needs no accurate latency."""
    monkeypatch.setattr("omni_backend.plan.simulation.MIN_ARRIVALS", 90)


def test_a_curve_is_level_then_straight_then_proportional():
    assert [seconds_at(((2, 1.0), (4, 2.0), (8, 3.0)), size) for size in (1, 2, 3, 6, 8, 16)] == [1, 1, 1.5, 2.5, 3, 6]


@pytest.mark.parametrize(
    ("kind", "clients", "settings", "rate"),
    [
        ("image", 1, [], 1 / 1.064),
        ("image", 12, ["stages.diffusion.num_replicas=3"], 3),
        ("text", 1, [], 1 / (0.064 + 100 * 0.01)),
        ("text", 8, [], 8 / (8 * 0.064 + 100 * 0.024)),
        ("text", 16, ["num_replicas=2"], 16 / (8 * 0.064 + 100 * 0.024)),
        ("text", 1, ["admission_wait_ms=500"], 1 / (0.5 + 0.064 + 100 * 0.01)),
        ("text-split", 1, [], 1 / (0.064 + 101 * 0.01)),
        ("text-split", 24, [], 8 / (101 * 0.024)),
    ],
)
def test_throughput_is_what_the_steps_add_up_to(planner, kind, clients, settings, rate):
    forecast = planner(kind, *settings).with_clients(clients)
    assert (forecast.rate, forecast.mean) == pytest.approx((rate, clients / rate), rel=0.01)


def test_a_small_pool_bounds_the_batch(planner):
    times = times_of("text-split")
    times["stages"][1]["pages"] = 9  # one whole answer
    assert planner("text-split", times=times).capacities[1] < 0.5 * planner("text-split").capacities[1]


@pytest.mark.parametrize("kind", ["text", "text-split"])
@pytest.mark.parametrize(
    ("pages", "layers"),
    [(999, {"state_pages": 200}), (2 * 16 * 9 + 8, {"windows": [None] * 8 + [4096] * 8})],
    ids=["recurrent states", "groups of layers"],
)
def test_the_pool_bounds_the_batch_by_all_the_pages_that_a_request_holds(planner, kind, pages, layers):
    """Two requests fit. By the pages of one group of layers alone, all eight would."""
    times = times_of(kind)
    for stage in times["stages"]:
        stage |= {"pages": pages, **layers}
    two_at_once = planner(kind, "max_num_seqs=2").capacities[-1]
    assert planner(kind, times=times).capacities[-1] == pytest.approx(two_at_once, rel=0.25)


def test_a_plans_bandwidth_includes_the_recurrent_state(planner):
    times = times_of("text-split")
    for stage in times["stages"]:
        stage["state_pages"] = 50
    assert planner("text-split", times=times).with_clients(1).kv_bytes == (2 + 50) * 1000


def test_one_replica_queues_as_an_md1_queue_does(planner):
    assert planner("image").at_rate([1, 1], 0.5).mean == pytest.approx(0.064 + 1 + 0.5 / (2 * (1 - 0.5)), rel=0.1)


def test_a_rate_gets_the_fewest_replicas_and_its_bandwidth_leaves_out_cached_pages(planner, brief):
    times = times_of("image", rows=[{"shared": 0, "own": 32}, {"shared": 48, "own": 0}])
    forecast = planner("image", times=times).for_rate(100, 0.8, 600)
    prefill = (32 + 16) * 0.002  # a producer computes the last page of a cached row again
    assert (forecast.replicas, forecast.kv_bytes) == (pytest.approx((100 * prefill / 0.8, 100 / 0.8)), 2 * 1000)


def test_a_latency_goal_adds_no_more_replicas_than_it_needs(planner, brief):
    plans = planner("image")
    ar, diffusion = plans.for_rate(1.5, 0.8, 1.5).replicas
    assert ar == 1 and diffusion > 2
    assert plans.at_rate([1, diffusion], 1.5).p95 <= 1.5 < plans.at_rate([1, diffusion - 1], 1.5).p95


def test_devices_are_counted_by_rank_and_the_printed_settings_load(file, capsys, brief):
    times, split = times_of("image"), "--set=stages.diffusion.tensor_parallel_size=2"
    times["stages"][1]["settings"] = {"tensor_parallel_size": 2}
    main(["image", split, "--times", str(file(times)), "--devices=33", "--utilization=0.5"])
    output = capsys.readouterr().out
    assert "| ar | 1 | 1 | 50% |" in output and "| diffusion | 16 | 32 | 49% |" in output
    pipeline = load_pipeline("image", None, output.splitlines()[-1].split()[1::2])
    assert [stage.num_replicas for stage in pipeline.stages.values()] == [1, 16]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1,', '"version": 1', "is not valid JSON"),
        ('"steps": 2,', '"steps": 2, "steps": 3,', "'steps' is given twice"),
        ('"steps": 2,', "", "missing required field `steps`"),
        ('"render_seconds"', '"render"', r"unknown field `render` - at `\$.stages\[1\]`"),
        ("0.4", "NaN", r"stages\[1\].step\[0\]\[1\]"),
        ("0.4", "-1", r"stages\[1\].step\[0\]\[1\]"),
        ("[50,", "[1,", r"stages\[0\].prefill: its sizes must rise"),
        ("[[1, 0.4]]", "[]", r"stages\[1\].step: is required"),
        ('"diffusion"', '"decode"', "stages: are"),
        ('"saturation": 10', '"settings": {"dtype": "float16"}', "its dtype is 'float16', and the pipeline's is the"),
        (DEFAULT_MODEL, "other", "its model is 'other'"),
        ('"pages": 999', '"pages": 1', "stage ar cannot take the request: .* needs 2 pages"),
    ],
)
def test_a_bad_file_is_refused_by_its_field(file, old, new, message):
    with pytest.raises(StartError, match=message):
        main(["image", "--rate=1", "--times", str(file(json.dumps(times_of("image")).replace(old, new)))])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("speech --rate=1", "speech cannot be planned"),
        ("text --rate=1 -p n=2", "'n' is not simulated"),
        ("text --rate=1 -p height=64", "height: unknown name"),
        ("text --rate=1 --set scheduler_cls=my.Scheduler", "only the built-in scheduler"),
        ("text", "give --rate"),
        ("text --rate=nan", "--rate: must be a number"),
        ("text --clients=1 --latency=1", "--latency: needs --rate or --devices"),
        ("text --rate=1 --set num_replicas=2", "choose num_replicas"),
        ("image --times=FILE --rate=1 --prompt-tokens=9", "--times has its own request"),
        ("image --times=FILE --rate=1 --latency=1", "a request alone takes 1.06 s"),
        ("image --times=FILE --rate=1000", "more than a stage's 1024 replicas"),
        ("image --times=FILE --devices=1", "one replica of each stage takes 2"),
    ],
)
def test_what_cannot_be_planned_is_refused(file, capsys, arguments, message):
    with pytest.raises((StartError, SystemExit)) as refusal:
        main(arguments.replace("FILE", str(file(times_of("image")))).split())
    assert message in f"{refusal.value}{capsys.readouterr().err}"


def test_a_pipeline_of_several_chains_is_refused(tmp_path):
    (tmp_path / "p.yaml").write_text("stages: {draft: {role: generate}, polish: {role: generate}}")
    with pytest.raises(StartError, match="a graph cannot be planned"):
        main([str(tmp_path / "p.yaml"), "--rate=1"])


def test_times_of_version_1_give_the_plan_that_they_gave(capsys):
    times = Path(__file__).with_name("times_version_1.json")
    main(["image", "--model=Shitao/OmniGen-v1-diffusers", f"--times={times}", "--devices=1000"])
    assert capsys.readouterr().out == times.with_suffix(".txt").read_text()


def test_stored_times_fit_a_pipeline_file_of_version_1(file, tmp_path):
    (tmp_path / "old.yaml").write_text("version: 1\nkind: text\n")
    pipeline = load_pipeline(str(tmp_path / "old.yaml"))
    assert not pipeline.stages["ar"].generation_config
    assert [stage.name for stage in read_times(file(times_of("text")), pipeline).stages] == ["ar"]
