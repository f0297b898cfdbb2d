"""Parses the arguments of `omni batch`, and finds or starts the server for it."""

import argparse
import logging
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from omni_backend.errors import StartError, shown
from omni_backend.launch import access, gateway
from omni_backend.launch.batch.index import Index
from omni_backend.launch.batch.input_file import read_input
from omni_backend.launch.batch.lines import KIND_OF_ROUTE, digest_of
from omni_backend.launch.batch.output_file import OutputFile
from omni_backend.launch.batch.report import Report
from omni_backend.launch.private_server import PrivateServer, serve_arguments, server_log
from omni_backend.launch.sources import open_pipelines

if TYPE_CHECKING:
    from omni_backend.launch.batch.gateway_client import Gateway

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

MAX_INFLIGHT = 512  # half of the requests that a gateway works on at once
MODELS_DIGEST_LENGTH = 8


def add_command(commands: "Commands", settings: argparse.ArgumentParser) -> None:
    parser = commands.add_parser(
        "batch", parents=[settings, gateway.options_parser()], help="run a file of requests in OpenAI's batch format"
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("input", nargs="?", type=Path, metavar="IN.jsonl", help="the requests, one a line")
    source.add_argument("-i", "--input-file", type=Path, metavar="IN.jsonl", help="the same, as in vLLM")
    parser.add_argument(
        "-o",
        "--output",
        "--output-file",
        type=Path,
        required=True,
        metavar="OUT.jsonl",
        help="the results; if the file exists, the batch goes on where it stopped",
    )
    parser.add_argument("--url", help="a running gateway, such as http://localhost:9000 (default: start a server)")
    parser.add_argument(
        "--pipeline",
        action="append",
        default=[],
        help="as for omni serve; repeat it for more (default: --model's, or those that the file's routes need)",
    )
    parser.add_argument(
        "--max-inflight",
        type=_positive,
        default=MAX_INFLIGHT,
        metavar="N",
        help="the most requests at the server at once (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def _positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {shown(value)}")
    return int(value)


def run(args: argparse.Namespace) -> None:
    source = args.input or args.input_file
    if args.url is not None:
        if args.model or args.set or args.pipeline or args.max_body_size or args.model_repository:
            raise StartError("--url: a running server has its own model and settings")
        args.url = _gateway_url(args.url)
    try:
        if args.output.exists() and args.output.samefile(source):
            raise StartError(f"{args.output}: is the input; name another file with -o")
        with closing(Index()) as index:
            index.add_input(read_input(source))
            if not index.num_lines:
                raise StartError(f"{source}: has no requests")
            with closing(OutputFile(args.output, index, _models_digest(args))) as output:
                _run_batch(args, index, output)
    except OSError as error:
        raise StartError(f"{error.filename or args.output}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise StartError(f"the requests cannot be stored in the temporary folder; set TMPDIR: {error}") from None


def _run_batch(args: argparse.Namespace, index: Index, output: OutputFile) -> None:
    from omni_backend.launch.batch.runner import run_requests  # aiohttp would slow every other command's start

    report = Report(args.output, index, output, num_failed_before=output.find_results())
    is_done = index.num_results() == index.num_requests
    server = nullcontext() if is_done else _open_gateway(args, index.routes())
    with server as target, report.running():
        if target:
            run_requests(target, index, args.max_inflight, report.add)
    report.finish()


@contextmanager
def _open_gateway(args: argparse.Namespace, routes: Sequence[str]) -> Iterator["Gateway"]:
    """Yields the gateway that `--url` names, or else that of a private server."""
    from omni_backend.launch.batch.gateway_client import Gateway

    if args.url is not None:
        yield Gateway(args.url, access.checked_key(args))
        return
    server_log.setLevel(logging.ERROR)  # The server warns of each full queue, which a batch fills on purpose.
    with PrivateServer(_serve_arguments(args, routes), gateway=True) as server:
        yield Gateway(server.addresses.url("openai"), server.key, has_exited=lambda: server.process.poll() is not None)


def _gateway_url(url: str) -> str:
    """Returns the gateway's address. OpenAI's clients take it with /v1 at its end, so that is allowed here too."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartError(f"--url: must be the gateway's address, such as http://localhost:9000, not {shown(url)}")
    return url.rstrip("/").removesuffix("/v1")


def _serve_arguments(args: argparse.Namespace, routes: Sequence[str]) -> list[str]:
    sources = args.pipeline
    if not (sources or args.model):
        sources = sorted({KIND_OF_ROUTE[route] for route in routes})
    flags = [f"--max-body-size={args.max_body_size}"] if args.max_body_size else []
    return flags + serve_arguments(sources, args.model, args.set, args.model_repository)


def _models_digest(args: argparse.Namespace) -> str:
    """Identifies the checkpoints of the server that the batch starts. Those of a running server are unknown."""
    if args.url is not None:
        return ""
    models: set[str] = set()
    if args.pipeline or args.model:
        for pipeline in open_pipelines(args.pipeline, args.model, args.set, args.model_repository):
            models.update(pipeline.model_of(stage) for stage in pipeline.model_stages)
    names = sorted(os.path.realpath(model) if os.path.isdir(model) else model for model in models)
    return digest_of(names)[:MODELS_DIGEST_LENGTH]
