"""Parses the arguments of `omni plan`, and prints its report."""

import argparse
import os
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

from omni_backend.config.fields import Check, FieldError, checks_of, integer, number, parse_fields
from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.roles import TENSORS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.plan.search import Forecast, Planner
from omni_backend.plan.times import Times, read_times, write_times

UTILIZATION = 0.8
PROMPT_TOKENS = 128
NOT_SIMULATED = {"n", "stop", "min_tokens", "fit_max_tokens", "timeout", "profile", "preview_every", "num_previews"}


def _typed(check: Check) -> Check:
    """Turns a field's check into an argparse type."""

    def convert(value: object) -> Any:
        try:
            return check(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parser() -> argparse.ArgumentParser:
    count = _typed(integer(1, 1 << 17))
    amount = _typed(number(1e-6, 1e9))
    parser = argparse.ArgumentParser(prog="omni plan", description="Suggests replicas for a load, by simulation.")
    add = parser.add_argument
    add("pipeline", metavar="PIPELINE", help="image, text, text-split or a YAML file")
    add("--model", metavar="ID_OR_FOLDER", help="the checkpoint")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, by its dotted key")
    add("--prompt-tokens", type=count, metavar="N", help=f"of the typical request (default: {PROMPT_TOKENS})")
    add("-p", "--param", action="append", metavar="KEY=VALUE", help="of that request, such as max_tokens or height")
    add("--save-times", type=Path, metavar="FILE", help="write the measured step times")
    add("--times", type=Path, metavar="FILE", help="read step times, and measure nothing")
    add_goal = parser.add_mutually_exclusive_group().add_argument
    add_goal("--rate", type=amount, help="find the fewest replicas for this many requests a second")
    add_goal("--devices", type=count, metavar="N", help="share out this many devices")
    add_goal(
        "--clients", type=_typed(integer(1, 4096)), metavar="N", help="predict what num_replicas serve to N clients"
    )
    add("--latency", type=amount, metavar="SECONDS", help="for 95%% of the requests (default: request_timeout)")
    add("--utilization", type=_typed(number(0.01, 0.95)), help=f"the most for any stage (default: {UTILIZATION})")
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(arguments)
    chooses_replicas = args.rate or args.devices
    if not (chooses_replicas or args.clients or args.save_times):
        parser.error("give --rate, --devices, --clients or --save-times")
    for name in ("prompt_tokens", "param", "save_times"):
        if args.times and getattr(args, name):
            parser.error(f"--{name.replace('_', '-')}: is for measuring, and --times has its own request")
    for name in ("latency", "utilization"):
        if getattr(args, name) and not chooses_replicas:
            parser.error(f"--{name}: needs --rate or --devices")
    set_keys = [setting.partition("=")[0].strip() for setting in args.set]
    if chooses_replicas and any(key.endswith("num_replicas") for key in set_keys):
        parser.error("--set: --rate and --devices choose num_replicas; --clients predicts for given ones")
    return args


def _parameters(pipeline: PipelineConfig, pairs: Sequence[str]) -> dict[str, Any]:
    given = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise StartError(f"--param: {shown(key)} is not KEY=VALUE")
        if key in NOT_SIMULATED:
            raise StartError(f"--param: {shown(key)} is not simulated")
        given[key] = value
    try:
        return parse_fields(checks_of(pipeline.params), given)
    except FieldError as error:
        raise StartError(f"--param: {error}") from None


def _rounded(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"


def _bandwidth(bytes_per_second: float) -> str:
    if bytes_per_second >= 1e9:
        return f"{_rounded(bytes_per_second / 1e9)} GB/s"
    return f"{_rounded(bytes_per_second / 1e6)} MB/s"


def _peak_requests(forecast: Forecast, clients: int | None) -> float:
    """Estimates the most requests that are in the pipeline at once."""
    if clients:
        return clients
    usual = forecast.rate * forecast.p95
    return usual + 3 * usual**0.5  # three standard deviations of Poisson arrivals


def report(planner: Planner, forecast: Forecast, clients: int | None = None) -> str:
    pipeline = planner.pipeline
    kv_rate = forecast.kv_bytes * forecast.rate
    peak_requests = _peak_requests(forecast, clients)
    table = ["| Stage | Replicas | Devices | Utilization | KV for each replica |", "|---|---|---|---|---|"]
    settings = []
    full_rates = []
    for index, (name, config) in enumerate(pipeline.stages.items()):
        replicas = forecast.replicas[index]
        capacity = planner.capacities[index]
        full_rates.append(replicas * capacity)
        direction = "in" if pipeline.role(name).consumes else "out"
        moved = f"{_bandwidth(kv_rate / replicas)} {direction}" if kv_rate else "none"
        utilization = min(forecast.rate / capacity / replicas, 1)
        table.append(f"| {name} | {replicas} | {replicas * config.parallel.ranks} | {utilization:.0%} | {moved} |")
        settings.append(f"--set stages.{name}.num_replicas={replicas}")
        # The router admits only as many requests as its smallest stage has room for.
        queue_size = ceil(peak_requests / replicas) - config.max_num_seqs
        if queue_size > config.max_queue_size:
            settings.append(f"--set stages.{name}.max_queue_size={queue_size}")
    load = f"{clients} client(s)" if clients else "random arrivals"
    full_rate = _rounded(min(full_rates))
    total_moved = f"{_bandwidth(kv_rate)} in all" if kv_rate else "none"
    return "\n".join(
        [
            "Simulated. It assumes that each replica has its own devices or cores, and that KV moves in no time.",
            f"Step times: {planner.times.source}",
            f"Request: {planner.times.request}",
            "",
            *table,
            "",
            f"Throughput: {_rounded(forecast.rate)} requests/s from {load}; {full_rate} with full batches",
            f"Latency: mean {_rounded(forecast.mean)} s; 95% within {_rounded(forecast.p95)} s",
            f"KV bandwidth: {total_moved}",
            " ".join(settings),
        ]
    )


def _check_can_plan(pipeline: PipelineConfig) -> None:
    if pipeline.kind == "speech":
        raise StartError("PIPELINE: speech cannot be planned, since the simulation has no chunk streams")
    if len(graph_of(pipeline).chains) > 1 or len(pipeline.model_stages) < len(pipeline.stages):
        raise StartError("PIPELINE: a graph cannot be planned, since the simulation runs the stages of one model")
    if pipeline.kind == "embedding":
        raise StartError("PIPELINE: embedding cannot be planned, since the simulation has only requests that generate")
    if pipeline.kind == "video":
        raise StartError("PIPELINE: video cannot be planned, since the simulation has no time for decoding its frames")
    if any(edge.type == TENSORS for edge in pipeline.edges):
        raise StartError("PIPELINE: stages with a tensors edge cannot be planned, since the simulation moves only KV")
    if any(stage.scheduler_cls for stage in pipeline.stages.values()):
        raise StartError("scheduler_cls: the simulation runs only the built-in scheduler")


def _measure(pipeline: PipelineConfig, args: argparse.Namespace) -> Times:
    parameters = _parameters(pipeline, args.param or ())
    if args.save_times and not args.save_times.parent.is_dir():  # checked before the slow measurement
        raise StartError(f"--save-times: there is no folder {args.save_times.parent}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as in a stage's process
    from omni_backend.plan.measure import measure  # imports torch, which reads that variable

    times = measure(pipeline, args.prompt_tokens or PROMPT_TOKENS, parameters)
    if args.save_times:
        write_times(times, args.save_times)
    return times


def main(arguments: Sequence[str]) -> None:
    args = _parse(arguments)
    pipeline = load_pipeline(args.pipeline, args.model, args.set)
    _check_can_plan(pipeline)
    if args.latency and args.latency > pipeline.request_timeout:
        raise StartError(f"--latency: is more than request_timeout, which is {pipeline.request_timeout:g} s")
    times = read_times(args.times, pipeline) if args.times else _measure(pipeline, args)
    planner = Planner(pipeline, times)
    utilization = args.utilization or UTILIZATION
    latency = args.latency or pipeline.request_timeout
    if args.rate:
        print(report(planner, planner.for_rate(args.rate, utilization, latency)))
    elif args.devices:
        print(report(planner, planner.for_devices(args.devices, utilization, latency)))
    elif args.clients:
        print(report(planner, planner.with_clients(args.clients), args.clients))
