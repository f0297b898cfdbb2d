"""The `omni` command."""

import argparse
import importlib.util
import json
import logging
import re
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from omni_backend.config.fields import parse_fields
from omni_backend.config.params import request_checks
from omni_backend.config.pipeline_file import check_placement
from omni_backend.config.roles import KINDS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.host import logs
from omni_backend.host.cache import move_read_only_caches
from omni_backend.launch import access, gateway, replicas
from omni_backend.launch.export import export
from omni_backend.launch.server import Addresses, TritonStartError, probe, tracing_flags
from omni_backend.launch.setting_flags import settings_parser, with_dashes
from omni_backend.launch.sources import check_places, open_pipelines
from omni_backend.launch.supervisor import Supervisor
from omni_backend.transfer.nixl_build import load_nixl

if TYPE_CHECKING:
    from omni_backend.launch.cluster import Cluster

PIPELINE_HELP = f"a model's hub id or folder, a YAML file, or one of {', '.join(KINDS)} (default: image, or --model's)"
TRITON_SERVICES = ("http", "grpc", "metrics")
SPARE_PORT = 8003  # for the service of Triton's whose default port the gateway is given, as vLLM's 8000


def _port(value: str) -> int:
    if not value.isdecimal() or not 0 < int(value) < 65536:
        raise argparse.ArgumentTypeError(f"must be from 1 to 65535, not {shown(value)}")
    return int(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omni", description="Multi-stage generative models on Triton.")
    parser.add_argument("--version", action="version", version=f"omni-backend {version('omni-backend')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    settings = settings_parser()

    serve = commands.add_parser("serve", parents=[settings, gateway.options_parser()], help="serve in the foreground")
    serve.add_argument("pipelines", nargs="*", metavar="PIPELINE", help=PIPELINE_HELP)
    serve.add_argument("--host", default=Addresses.host, help="default: %(default)s")
    for service in TRITON_SERVICES:
        serve.add_argument(f"--{service}-port", type=_port, help=f"Triton's (default: {getattr(Addresses, service)})")
    serve.add_argument(
        "--port",
        "--openai-port",
        dest="openai_port",
        type=_port,
        metavar="PORT",
        help="for OpenAI's routes and the playground (default: off)",
    )
    serve.add_argument(
        "--allow-triton-api",
        action="append",
        default=[],
        choices=access.OPTIONAL_APIS,
        help="open this API of Triton's to clients; repeat it for more (default: all three are closed)",
    )
    serve.add_argument("--otlp-traces-endpoint", metavar="URL", help="where traces go, by OTLP over HTTP")
    serve.add_argument("--trace-rate", type=int, metavar="N", help="trace one request in N (default: 1)")
    serve.add_argument("--ray-address", metavar="HOST:PORT", help="run the stages on this Ray cluster")
    serve.set_defaults(run=_serve)

    openai = commands.add_parser(
        "gateway", parents=[gateway.options_parser()], help="serve OpenAI's routes for a Triton"
    )
    openai.add_argument("--url", default=Addresses().url("grpc"), help="Triton's (default: %(default)s)")
    openai.add_argument("--metrics-url", metavar="URL", help="Triton's, for the playground's pools")
    openai.add_argument("--host", default=Addresses.host, help="default: %(default)s")
    openai.add_argument("--port", "--openai-port", type=_port, default=9000, help="default: %(default)s")
    openai.add_argument(
        "--alias", action="append", default=[], metavar="NAME=PIPELINE", help="another name for a model"
    )
    openai.set_defaults(run=gateway.run)

    write = commands.add_parser("export", parents=[settings], help="write a plain Triton model repository")
    write.add_argument("pipelines", nargs="*", metavar="PIPELINE", help=PIPELINE_HELP)
    write.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    write.set_defaults(run=_export)

    generate = commands.add_parser(
        "generate", parents=[settings, access.key_parser()], help="make one image, video, text or speech"
    )
    generate.add_argument("prompt", nargs="?", default="")
    generate.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: output.png, .mp4 or .wav")
    generate.add_argument("--pipeline", help=PIPELINE_HELP)
    generate.add_argument("--url", help="a running server, as grpc://HOST:PORT or http://HOST:PORT")
    generate.add_argument("--raw", action="store_true", help="send a language model the prompt without a chat template")
    generate.add_argument("--image", type=Path, action="append", default=[], metavar="FILE", help="an input image")
    generate.add_argument("--mask", type=Path, metavar="FILE", help="transparent or white where --image is drawn anew")
    generate.add_argument("--audio", type=Path, action="append", default=[], metavar="FILE", help="a recording")
    generate.add_argument("-p", "--param", action="append", default=[], metavar="KEY=VALUE", help="such as seed=1")
    generate.set_defaults(run=_generate)

    doctor = commands.add_parser("doctor", parents=[settings], help="check that pipelines could start on this machine")
    doctor.add_argument("pipelines", nargs="*", metavar="PIPELINE", help=PIPELINE_HELP)
    doctor.set_defaults(run=_doctor)

    health = commands.add_parser(
        "health", parents=[access.key_parser()], help="exit 0 if a server's models and all their stages answer"
    )
    health.add_argument("names", nargs="*", default=["image"], metavar="NAME", help="pipelines (default: image)")
    health.add_argument("--url", default=Addresses().url("http"), help="default: %(default)s")
    health.set_defaults(run=_health)

    running = argparse.ArgumentParser(add_help=False)
    running.add_argument("--pipeline", default="image", metavar="NAME", help="default: %(default)s")
    running.add_argument("--http-port", type=_port, default=Addresses.http, help="the server's (default: %(default)s)")
    actions = commands.add_parser("replicas", help="list, add or drain a running server's replicas")
    action = actions.add_subparsers(required=True, metavar="ACTION").add_parser
    action("list", parents=[running], help="each replica and its state").set_defaults(run=replicas.show)
    add = action("add", parents=[running], help="start one more, and wait until it serves")
    drain = action("drain", parents=[running], help="let one finish its requests, and stop it")
    for each, run in ((add, replicas.add), (drain, replicas.drain)):
        each.add_argument("stage", metavar="STAGE")
        each.set_defaults(run=run)
    drain.add_argument("replica", nargs="?", type=int, metavar="REPLICA", help="default: the highest number")

    # These have parsers of their own, which get all that follows.
    commands.add_parser("bench", add_help=False, help="run a benchmark beside its peers").set_defaults(run=_bench)
    commands.add_parser("plan", add_help=False, help="suggest replicas and bandwidth for a load").set_defaults(
        run=_plan
    )
    return parser


def _pipelines(args: argparse.Namespace, sources: Sequence[str]) -> list[PipelineConfig]:
    pipelines = open_pipelines(sources, args.model, args.set)
    for pipeline in pipelines:
        check_placement(pipeline, on_ray=getattr(args, "ray_address", None) is not None)
    return pipelines


def _check_extras(pipelines: Sequence[PipelineConfig]) -> None:
    """A video would fail only after its last step."""
    if any(pipeline.kind == "video" for pipeline in pipelines) and importlib.util.find_spec("av") is None:
        raise StartError("the video pipeline needs av; install omni-backend[video]")


def _join(address: str) -> "Cluster":
    if not (parts := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)) or not 0 < int(parts[2]) < 65536:
        raise StartError(f"--ray-address: must be the head's HOST:PORT, not {shown(address)}")
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address: needs ray; install omni-backend[cluster]")
    try:  # Ray would try for many minutes
        socket.create_connection((parts[1], int(parts[2])), 10).close()
    except (OSError, ValueError) as error:
        raise StartError(f"--ray-address: cannot reach {address}: {error}") from None
    from omni_backend.launch.cluster import Cluster

    return Cluster(address)


def _export(args: argparse.Namespace) -> None:
    pipelines = _pipelines(args, args.pipelines)
    for pipeline in pipelines:
        check_places(pipeline)
    export(pipelines, args.output)


def _addresses(args: argparse.Namespace) -> Addresses:
    ports = {}
    for service in TRITON_SERVICES:
        default = getattr(Addresses, service)
        if default == args.openai_port:
            default = SPARE_PORT
        ports[service] = getattr(args, f"{service}_port") or default
    return Addresses(host=args.host, openai=args.openai_port, **ports)


def _serve(args: argparse.Namespace) -> None:
    pipelines = _pipelines(args, args.pipelines)
    _check_extras(pipelines)
    addresses = _addresses(args)
    key = access.checked_key(args)
    allowed = access.Access(key, apis=sorted({*access.CLIENT_APIS, *args.allow_triton_api}))
    if args.max_body_size and not args.openai_port:
        raise StartError("--max-body-size: needs --port")
    if args.trace_rate is not None and not (args.otlp_traces_endpoint and 0 < args.trace_rate < 2**31):
        raise StartError("--trace-rate: must be at least 1, and needs --otlp-traces-endpoint")
    gateway_process = None
    if args.openai_port:
        gateway.check_installed()
        gateway_process = gateway.GatewayProcess(addresses, pipelines, key, gateway.max_body_size(args))
    flags = tracing_flags(args.otlp_traces_endpoint, args.trace_rate or 1) if args.otlp_traces_endpoint else []
    with ExitStack() as stack:
        cluster = None
        if args.ray_address is not None:
            cluster = stack.enter_context(closing(_join(args.ray_address)))
        supervisor = stack.enter_context(
            Supervisor(pipelines, addresses, gateway=gateway_process, flags=flags, cluster=cluster, access=allowed)
        )
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # the first drains, the second does not wait
            signal.signal(number, lambda *_: (supervisor.hurry if supervisor.stop.is_set() else supervisor.stop).set())
        names = ", ".join(pipeline.name for pipeline in pipelines)
        urls = f"{addresses.url('http')} {addresses.url('grpc')} metrics {addresses.url('metrics')}/metrics"
        urls += f" openai {addresses.url('openai')}/v1" if gateway_process else ""
        logs.flush()  # so that this line comes after those of the start
        print(f"omni: serving {names} at {urls}", flush=True)
        supervisor.watch()


@contextmanager
def _own_server(pipeline: PipelineConfig, key: str | None) -> Iterator[str]:
    _check_extras([pipeline])
    with tempfile.TemporaryFile() as log:
        try:
            with Supervisor([pipeline], Addresses.unused(), log, access=access.Access(key)) as supervisor:
                yield supervisor.addresses.url("grpc")
        except TritonStartError:
            log.seek(0)
            sys.stderr.write(log.read()[-4000:].decode(errors="replace"))
            raise


def _generate(args: argparse.Namespace) -> None:
    from omni_backend.launch import generate
    from omni_client import Client, OmniError

    if args.url and (args.model or args.set):
        raise StartError("--url: a running server has its own model and settings")
    sources = []
    if args.pipeline:
        sources = [args.pipeline]
    elif args.output and args.output.suffix.lower() in generate.FORMATS["video"]:
        sources = ["video"]
    (pipeline,) = _pipelines(args, sources)
    generate.check_options(args, pipeline)
    parameters = dict(map(_parameter, args.param))
    key = access.checked_key(args) if args.url else secrets.token_hex(16)  # our own server is for nobody else
    try:
        parse_fields(request_checks(pipeline.params), parameters)  # a mistake should not cost a server's start
        inputs = generate.read_files(args) | parameters
        server = nullcontext(args.url) if args.url else _own_server(pipeline, key)
        with server as url, Client(url, api_key=key) as client:
            if pipeline.kind == "speech":
                generate.speak(client, pipeline, args.prompt, inputs, args.output or Path("output.wav"))
            elif pipeline.draws:
                generate.draw(client, pipeline.name, pipeline.kind, args.prompt, inputs, args.output)
            else:
                generate.write(client, pipeline.name, args.prompt, inputs, args.output, raw=args.raw)
    except (OmniError, OSError, ValueError) as error:
        raise StartError(str(error)) from None


def _parameter(pair: str) -> tuple[str, object]:
    key, equals, value = pair.partition("=")
    if not equals or key in ("model", "prompt", "images", "audio", "messages"):
        raise StartError(f"--param: expected a sampling parameter as key=value, not {shown(pair)}")
    try:  # the server reads numbers and booleans from strings, so only a list needs parsing
        return key, json.loads(value) if key == "stop" and value.startswith("[") else value
    except ValueError:
        return key, value


def _health(args: argparse.Namespace) -> None:
    if not args.url.startswith(("http://", "https://")):
        raise StartError(f"--url: must be the server's HTTP address, not {shown(args.url)}")
    headers = access.key_headers(access.checked_key(args))
    for name in args.names:
        if not name.replace("-", "_").isidentifier() and not name.isalnum():
            raise StartError(f"NAME: {shown(name)} is not a pipeline's name")
        for model in (name, f"{name}_stream"):
            if trouble := probe(args.url.rstrip("/"), model, headers=headers):
                raise StartError(f"{model}: {trouble}")
    print("healthy")


def _doctor(args: argparse.Namespace) -> None:
    load_nixl()
    from omni_backend.launch.doctor import examine

    _check_extras(pipelines := _pipelines(args, args.pipelines))
    examine(pipelines)


def _bench(args: argparse.Namespace) -> None:
    load_nixl()
    from omni_backend.bench.cli import main

    main(sys.argv[2:])


def _plan(args: argparse.Namespace) -> None:
    load_nixl()
    from omni_backend.plan.cli import main

    main(sys.argv[2:])


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    if arguments and arguments[0] in ("bench", "plan"):
        return _parser().parse_args(arguments[:1])
    arguments = with_dashes(arguments)
    access.hide_key(arguments)
    return _parser().parse_args(arguments)


def main() -> None:
    process = "gateway" if sys.argv[1:2] == ["gateway"] else "omni"
    logs.start(logs.line_format(process), logging.WARNING)
    args = _parse(sys.argv[1:])
    if args.run in (_serve, _generate):  # these take long, so they say what is happening
        logging.getLogger("omni_backend").setLevel(logging.INFO)
    move_read_only_caches()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server that is starting is stopped too
    try:
        args.run(args)
    except StartError as error:
        logs.flush()  # so that the error is the last line
        sys.exit(f"omni: {error}")
    except KeyboardInterrupt:
        sys.exit(0 if args.run in (_serve, gateway.run) else 130)
