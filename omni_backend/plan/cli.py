"""`omni plan`."""

import argparse
import os
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

from omni_backend.config.fields import Check, FieldError, checks_of, integer, number, parse_fields
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.roles import TENSORS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.plan.search import Forecast, Planner
from omni_backend.plan.times import read_times, write_times

UTILIZATION, PROMPT_TOKENS = 0.8, 128
UNMODELLED = {"n", "stop", "min_tokens", "fit_max_tokens", "timeout", "profile", "preview_every", "num_previews"}


def _typed(check: Check) -> Check:
    def convert(value: object) -> Any:
        try:
            return check(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="omni plan", description="Suggests replicas for a load, by simulation.")
    add, target = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    count, amount = _typed(integer(1, 1 << 17)), _typed(number(1e-6, 1e9))
    add("pipeline", metavar="PIPELINE", help="image, text, text-split or a YAML file")
    add("--model", metavar="ID_OR_FOLDER", help="the checkpoint")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, by its dotted key")
    add("--prompt-tokens", type=count, metavar="N", help=f"of the typical request (default: {PROMPT_TOKENS})")
    add("-p", "--param", action="append", metavar="KEY=VALUE", help="of that request, such as max_tokens or height")
    add("--save-times", type=Path, metavar="FILE", help="write the measured step times")
    add("--times", type=Path, metavar="FILE", help="read step times, and measure nothing")
    target("--rate", type=amount, help="find the fewest replicas for so many requests a second")
    target("--devices", type=count, metavar="N", help="share out so many devices")
    target("--clients", type=_typed(integer(1, 4096)), metavar="N", help="predict num_replicas under so many clients")
    add("--latency", type=amount, metavar="SECONDS", help="for 95%% of the requests (default: request_timeout)")
    add("--utilization", type=_typed(number(0.01, 0.95)), help=f"the most for any stage (default: {UTILIZATION})")
    args = parser.parse_args(arguments)
    sized = args.rate or args.devices
    if not (sized or args.clients or args.save_times):
        parser.error("give --rate, --devices, --clients or --save-times")
    for name in ("prompt_tokens", "param", "save_times"):
        if args.times and getattr(args, name):
            parser.error(f"--{name.replace('_', '-')}: is for measuring, and --times has its own request")
    for name in ("latency", "utilization"):
        if getattr(args, name) and not sized:
            parser.error(f"--{name}: needs --rate or --devices")
    if sized and any(setting.partition("=")[0].strip().endswith("num_replicas") for setting in args.set):
        parser.error("--set: --rate and --devices choose num_replicas; --clients predicts for given ones")
    return args


def _parameters(pipeline: PipelineConfig, pairs: Sequence[str]) -> dict[str, Any]:
    given = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not equals or key in UNMODELLED:
            raise StartError(f"--param: {shown(key)} " + ("is not simulated" if equals else "is not KEY=VALUE"))
        given[key] = value
    try:
        return parse_fields(checks_of(pipeline.params), given)
    except FieldError as error:
        raise StartError(f"--param: {error}") from None


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"


def _bandwidth(rate: float) -> str:
    return f"{_figure(rate / 1e9)} GB/s" if rate >= 1e9 else f"{_figure(rate / 1e6)} MB/s"


def report(planner: Planner, forecast: Forecast, clients: int | None = None) -> str:
    pipeline, times, kv = planner.pipeline, planner.times, forecast.kv_bytes * forecast.rate
    table = ["| Stage | Replicas | Devices | Utilization | KV for each replica |", "|---" * 5 + "|"]
    stages = list(zip(pipeline.stages.items(), forecast.replicas, planner.capacities, strict=True))
    present, settings = clients or forecast.rate * forecast.p95, []
    present += 0 if clients else 3 * present**0.5  # for the chance peaks
    for (name, config), replicas, capacity in stages:
        moved = f"{_bandwidth(kv / replicas)} {'in' if pipeline.role(name).consumes else 'out'}" if kv else "none"
        load = min(forecast.rate / capacity / replicas, 1)
        table.append(f"| {name} | {replicas} | {replicas * config.parallel.ranks} | {load:.0%} | {moved} |")
        settings.append(f"--set stages.{name}.num_replicas={replicas}")
        # The router admits only as many requests as its smallest stage has room for.
        if (queue := ceil(present / replicas) - config.max_num_seqs) > config.max_queue_size:
            settings.append(f"--set stages.{name}.max_queue_size={queue}")
    most = min(replicas * capacity for _, replicas, capacity in stages)
    load_text = f"{clients} client(s)" if clients else "random arrivals"
    return "\n".join(
        [
            "Simulated. It assumes that each replica has its own devices or cores, and that KV moves in no time.",
            f"Step times: {times.source}",
            f"Request: {times.request}",
            "",
            *table,
            "",
            f"Throughput: {_figure(forecast.rate)} requests/s from {load_text}; {_figure(most)} with full batches",
            f"Latency: mean {_figure(forecast.mean)} s; 95% within {_figure(forecast.p95)} s",
            f"KV bandwidth: {f'{_bandwidth(kv)} in all' if kv else 'none'}",
            " ".join(settings),
        ]
    )


def main(arguments: Sequence[str]) -> None:
    args = _parse(arguments)
    pipeline = load_pipeline(args.pipeline, args.model, args.set)
    if pipeline.kind == "speech":
        raise StartError("PIPELINE: speech cannot be planned, since the simulation has no chunk streams")
    if pipeline.kind == "video":
        raise StartError("PIPELINE: video cannot be planned, since the simulation has no time for decoding its frames")
    if any(edge.type == TENSORS for edge in pipeline.edges):
        raise StartError("PIPELINE: stages with a tensors edge cannot be planned, since the simulation moves only KV")
    if any(stage.scheduler_cls for stage in pipeline.stages.values()):
        raise StartError("scheduler_cls: the simulation runs only the built-in scheduler")
    if args.latency and args.latency > pipeline.request_timeout:
        raise StartError(f"--latency: is more than request_timeout, which is {pipeline.request_timeout:g} s")
    if args.times:
        times = read_times(args.times, pipeline)
    else:
        parameters = _parameters(pipeline, args.param or ())
        if args.save_times and not args.save_times.parent.is_dir():  # a mistake should not cost a measurement
            raise StartError(f"--save-times: there is no folder {args.save_times.parent}")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # as in a stage's process
        from omni_backend.plan.measure import measure

        times = measure(pipeline, args.prompt_tokens or PROMPT_TOKENS, parameters)
        if args.save_times:
            write_times(times, args.save_times)
    planner, bounds = (
        Planner(pipeline, times),
        (args.utilization or UTILIZATION, args.latency or pipeline.request_timeout),
    )
    if args.rate:
        print(report(planner, planner.for_rate(args.rate, *bounds)))
    elif args.devices:
        print(report(planner, planner.for_devices(args.devices, *bounds)))
    elif args.clients:
        print(report(planner, planner.with_clients(args.clients), args.clients))
