"""Parses the arguments of the `omni` command, and runs its subcommands."""

import argparse
import importlib.util
import json
import logging
import re
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from omni_backend.config.fields import parse_fields
from omni_backend.config.graph import graph_of
from omni_backend.config.parameter_groups import ParameterGroups
from omni_backend.config.pipeline_file import check_placement
from omni_backend.config.roles import KINDS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.host import logs
from omni_backend.host.cache import move_read_only_caches
from omni_backend.launch import access, gateway, replicas
from omni_backend.launch.batch import cli as batch
from omni_backend.launch.export import export
from omni_backend.launch.other_models import add_repository_option, check_gates, check_names, check_other_models
from omni_backend.launch.owner import owned_by
from omni_backend.launch.private_server import PrivateServer, serve_arguments
from omni_backend.launch.server import TRITON_SERVICES, Addresses, is_pipeline_name, probe, tracing_flags
from omni_backend.launch.setting_flags import settings_parser, with_dashes
from omni_backend.launch.sources import check_paths, open_pipelines
from omni_backend.launch.supervisor import Supervisor
from omni_backend.transfer.nixl_build import load_nixl

if TYPE_CHECKING:
    from omni_backend.launch.cluster import Cluster
    from omni_client import Client

    Commands = argparse._SubParsersAction[argparse.ArgumentParser]

PIPELINE_HELP = f"a model's hub id or folder, a YAML file, or one of {', '.join(KINDS)} (default: image, or --model's)"
SPARE_PORT = 8003  # If the gateway is given one of Triton's default ports, such as 8000, Triton uses this port instead.


def _port(value: str) -> int:
    if not value.isdecimal() or not 0 < int(value) < 65536:
        raise argparse.ArgumentTypeError(f"must be from 1 to 65535, not {shown(value)}")
    return int(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omni", description="Multi-stage generative models on Triton.")
    parser.add_argument("--version", action="version", version=f"omni-backend {version('omni-backend')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    settings = settings_parser()
    add_repository_option(settings)
    _add_serve(commands, settings)
    _add_gateway(commands)
    _add_export(commands, settings)
    _add_generate(commands, settings)
    batch.add_command(commands, settings)
    _add_doctor(commands, settings)
    _add_health(commands)
    _add_replicas(commands)
    # These two have parsers of their own, which get all further arguments.
    bench = commands.add_parser("bench", add_help=False, help="run a benchmark beside its peers")
    bench.set_defaults(run=_bench)
    plan = commands.add_parser("plan", add_help=False, help="suggest replicas and bandwidth for a load")
    plan.set_defaults(run=_plan)
    return parser


def _add_serve(commands: "Commands", settings: argparse.ArgumentParser) -> None:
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
    serve.add_argument("--owner-pid", type=int, help=argparse.SUPPRESS)  # makes this a private server of that process
    serve.set_defaults(run=_serve)


def _add_gateway(commands: "Commands") -> None:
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


def _add_export(commands: "Commands", settings: argparse.ArgumentParser) -> None:
    parser = commands.add_parser("export", parents=[settings], help="write a plain Triton model repository")
    parser.add_argument("pipelines", nargs="*", metavar="PIPELINE", help=PIPELINE_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.set_defaults(run=_export)


def _add_generate(commands: "Commands", settings: argparse.ArgumentParser) -> None:
    generate = commands.add_parser(
        "generate", parents=[settings, access.key_parser()], help="make one image, video, text or speech"
    )
    generate.add_argument("prompt", nargs="?", default="")
    generate.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: output.png, .mp4 or .wav")
    generate.add_argument("--pipeline", help=PIPELINE_HELP)
    generate.add_argument("--url", help="a running server, as grpc://HOST:PORT or http://HOST:PORT")
    generate.add_argument("--raw", action="store_true", help="send a language model the prompt without a chat template")
    generate.add_argument("--image", type=Path, action="append", default=[], metavar="FILE", help="an input image")
    generate.add_argument("--mask", type=Path, metavar="FILE", help="transparent or white where --image is inpainted")
    generate.add_argument("--video", type=Path, action="append", default=[], metavar="FILE", help="a video to read")
    generate.add_argument("--audio", type=Path, action="append", default=[], metavar="FILE", help="a recording")
    generate.add_argument("--ref-audio", type=Path, metavar="FILE", help="a recording of the voice to clone")
    generate.add_argument("-p", "--param", action="append", default=[], metavar="KEY=VALUE", help="such as seed=1")
    generate.set_defaults(run=_generate)


def _add_doctor(commands: "Commands", settings: argparse.ArgumentParser) -> None:
    doctor = commands.add_parser("doctor", parents=[settings], help="check that pipelines could start on this machine")
    doctor.add_argument("pipelines", nargs="*", metavar="PIPELINE", help=PIPELINE_HELP)
    doctor.set_defaults(run=_doctor)


def _add_health(commands: "Commands") -> None:
    health = commands.add_parser(
        "health", parents=[access.key_parser()], help="exit 0 if a server's models and all their stages answer"
    )
    health.add_argument("names", nargs="*", default=["image"], metavar="NAME", help="pipelines (default: image)")
    health.add_argument("--url", default=Addresses().url("http"), help="default: %(default)s")
    health.set_defaults(run=_health)


def _add_replicas(commands: "Commands") -> None:
    running = argparse.ArgumentParser(add_help=False)
    running.add_argument("--pipeline", default="image", metavar="NAME", help="default: %(default)s")
    running.add_argument("--http-port", type=_port, default=Addresses.http, help="the server's (default: %(default)s)")
    parser = commands.add_parser("replicas", help="list, add or drain a running server's replicas")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    show = actions.add_parser("list", parents=[running], help="print each replica and its state")
    show.set_defaults(run=replicas.show)

    add = actions.add_parser("add", parents=[running], help="start one more, and wait until it serves")
    add.add_argument("stage", metavar="STAGE")
    add.set_defaults(run=replicas.add)

    drain = actions.add_parser("drain", parents=[running], help="let one finish its requests, and stop it")
    drain.add_argument("stage", metavar="STAGE")
    drain.add_argument("replica", nargs="?", type=int, metavar="REPLICA", help="default: the highest number")
    drain.set_defaults(run=replicas.drain)


def _pipelines(args: argparse.Namespace, sources: Sequence[str]) -> list[PipelineConfig]:
    pipelines = open_pipelines(sources, args.model, args.set, args.model_repository)
    for pipeline in pipelines:
        check_placement(pipeline, on_ray=getattr(args, "ray_address", None) is not None)
    return pipelines


def _check_extras(pipelines: Sequence[PipelineConfig]) -> None:
    """Raises now if an optional package is missing. A request would otherwise fail only after its last step."""
    kinds = {pipeline.kind_of(stage) for pipeline in pipelines for stage in pipeline.stages}
    if "video" in kinds and importlib.util.find_spec("av") is None:
        raise StartError("the video pipeline needs av; install omni-backend[video]")


def _join_cluster(address: str) -> "Cluster":
    parts = re.fullmatch(r"(?P<host>[\w.-]+):(?P<port>\d{1,5})", address)
    if not parts or not 0 < int(parts["port"]) < 65536:
        raise StartError(f"--ray-address: must be the head's HOST:PORT, not {shown(address)}")
    if importlib.util.find_spec("ray") is None:
        raise StartError("--ray-address: needs ray; install omni-backend[cluster]")
    try:  # Ray itself would keep trying for many minutes
        socket.create_connection((parts["host"], int(parts["port"])), timeout=10).close()
    except (OSError, ValueError) as error:
        raise StartError(f"--ray-address: cannot reach {address}: {error}") from None
    from omni_backend.launch.cluster import Cluster

    return Cluster(address)


def _export(args: argparse.Namespace) -> None:
    pipelines = _pipelines(args, args.pipelines)
    for pipeline in pipelines:
        check_paths(pipeline)
    # The output may be one of the repositories, and have an earlier export. `export` checks the names there itself.
    check_names(pipelines, [path for path in args.model_repository if path != args.output.resolve()])
    check_gates(pipelines, args.model_repository)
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
    with owned_by(args.owner_pid) if args.owner_pid else nullcontext():
        _serve_until_stopped(args)


def _serve_until_stopped(args: argparse.Namespace) -> None:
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
    flags = []
    if args.otlp_traces_endpoint:
        flags = tracing_flags(args.otlp_traces_endpoint, args.trace_rate or 1)
    with ExitStack() as stack:
        cluster = None
        if args.ray_address is not None:
            cluster = stack.enter_context(closing(_join_cluster(args.ray_address)))
        supervisor = stack.enter_context(
            Supervisor(
                pipelines,
                addresses,
                gateway=gateway_process,
                flags=flags,
                cluster=cluster,
                access=allowed,
                other_repositories=args.model_repository,
            )
        )
        _stop_on_signals(supervisor, drain=not args.owner_pid)  # nobody waits for a private server's last requests
        names = ", ".join(pipeline.name for pipeline in pipelines)
        urls = f"{addresses.url('http')} {addresses.url('grpc')} metrics {addresses.url('metrics')}/metrics"
        if gateway_process:
            urls += f" openai {addresses.url('openai')}/v1"
        logs.flush()  # so that the ready line comes after the startup log
        print(f"omni: serving {names} at {urls}", flush=True)
        supervisor.watch()


def _stop_on_signals(supervisor: Supervisor, drain: bool) -> None:
    """Makes a signal stop the server at once. With `drain`, only a second one does, and the first drains it."""

    def handle(*_: object) -> None:
        if supervisor.stop.is_set() or not drain:
            supervisor.stop_now.set()
        supervisor.stop.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, handle)


def _client_for_generate(args: argparse.Namespace, sources: Sequence[str], stack: ExitStack) -> "Client":
    from omni_client import Client

    if args.url:
        return stack.enter_context(Client(args.url, api_key=access.checked_key(args)))
    arguments = serve_arguments(sources, args.model, args.set, args.model_repository)
    server = stack.enter_context(PrivateServer(arguments))
    return stack.enter_context(Client(server.addresses.url("grpc"), api_key=server.key))


def _generate(args: argparse.Namespace) -> None:
    from omni_backend.launch import generate
    from omni_client import OmniError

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
    try:
        if not args.url:  # This reports a bad parameter before the slow start.
            checks = ParameterGroups(pipeline, graph_of(pipeline)).checks_for(None)
            parse_fields(checks | {"stages": str, "outputs": str}, parameters)
        inputs = generate.read_files(args) | parameters
        with ExitStack() as stack:
            client = _client_for_generate(args, sources, stack)
            if pipeline.kind == "speech":
                generate.speech(client, pipeline, args.prompt, inputs, args.output or Path("output.wav"))
            elif pipeline.is_diffusion:
                generate.image_or_video(client, pipeline.name, pipeline.kind, args.prompt, inputs, args.output)
            else:
                generate.text(client, pipeline.name, args.prompt, inputs, args.output, raw=args.raw)
    except (OmniError, OSError, ValueError) as error:
        raise StartError(str(error)) from None


def _parameter(pair: str) -> tuple[str, object]:
    key, equals, value = pair.partition("=")
    if key == "ref_audio":
        raise StartError("--param: give the recording as --ref-audio FILE")
    if not equals or key in ("model", "prompt", "images", "audio", "messages"):
        raise StartError(f"--param: expected a sampling parameter as key=value, not {shown(pair)}")
    # The server reads numbers and booleans from strings, so only a list needs parsing.
    if key == "stop" and value.startswith("["):
        with suppress(ValueError):
            return key, json.loads(value)
    return key, value


def _health(args: argparse.Namespace) -> None:
    if not args.url.startswith(("http://", "https://")):
        raise StartError(f"--url: must be the server's HTTP address, not {shown(args.url)}")
    headers = access.key_headers(access.checked_key(args))
    for name in args.names:
        if not is_pipeline_name(name):
            raise StartError(f"NAME: {shown(name)} is not a pipeline's name")
        for model in (name, f"{name}_stream"):
            problem = probe(args.url.rstrip("/"), model, headers=headers)
            if problem:
                raise StartError(f"{model}: {problem}")
    print("healthy")


def _doctor(args: argparse.Namespace) -> None:
    load_nixl()
    from omni_backend.launch.doctor import examine

    pipelines = _pipelines(args, args.pipelines)
    _check_extras(pipelines)
    check_other_models(pipelines, args.model_repository)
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
    if args.run in (_serve, _generate, batch.run):  # these commands take long, so they log their progress
        logging.getLogger("omni_backend").setLevel(logging.INFO)
    logging.getLogger("omni_backend.server").setLevel(logging.WARNING)  # a private server logs every request
    move_read_only_caches()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server that is starting is stopped too
    try:
        args.run(args)
    except StartError as error:
        logs.flush()  # so that the error is the last line
        sys.exit(f"omni: {error}")
    except KeyboardInterrupt:
        sys.exit(0 if args.run in (_serve, gateway.run) else 130)
