"""vLLM's command line: a model as the argument, and every setting as a flag."""

import json
import shlex

import pytest

from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError
from omni_backend.launch import cli
from omni_backend.launch.server import Addresses


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, architecture in (("org/llm", "qwen3"), ("ears", "whisper")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text(json.dumps({"model_type": architecture}))


def parse(line):
    return cli._parse(["serve", *shlex.split(line)])


def pipelines(line):
    arguments = parse(line)
    return cli._pipelines(arguments, arguments.pipelines)


def test_every_setting_has_a_flag():
    settings = {*PipelineConfig.__struct_fields__, *StageConfig.__struct_fields__} - {"model", "role", "version"}
    for setting in settings:
        flag = "--" + setting.replace("_", "-")
        arguments, _ = cli._parser().parse_known_args(["serve", flag, "a=b"])
        (override,) = arguments.set
        assert override.startswith(f"{flag}=")


@pytest.mark.parametrize(
    ("flags", "setting", "value"),
    [
        ("--max-model-len 32K", "max_model_len", 32768),
        ("--max_model_len=32k", "max_model_len", 32000),
        ("--max-model-len -1", "max_model_len", -1),
        ("--dtype half", "dtype", "float16"),
        ("-tp 2", "tensor_parallel_size", 2),
        ("--data-parallel-size 3", "num_replicas", 3),
        ("--enforce-eager", "enforce_eager", True),
        ("--no-enable-prefix-caching", "enable_prefix_caching", False),
        ("--generation-config vllm", "generation_config", False),
        ("--lora-modules a=org/one b=org/two", "lora_modules", {"a": "org/one", "b": "org/two"}),
        ("""--lora-modules '{"name": "a", "path": "org/one"}'""", "lora_modules", {"a": "org/one"}),
        ("--max-num-seqs 2 --set max_num_seqs=3", "max_num_seqs", 3),
        ("--set max_num_seqs=3 --max-num-seqs 2", "max_num_seqs", 2),
    ],
)
def test_a_flag_sets_its_setting(flags, setting, value):
    (pipeline,) = pipelines(f"org/llm {flags}")
    assert (pipeline.kind, pipeline.model) == ("text", "org/llm")
    assert getattr(pipeline.stages["ar"], setting) == value


def test_flags_of_the_pipeline_take_names_and_json():
    (pipeline,) = pipelines("""org/llm --served-model-name 3.10 'a: b' --default-sampling-params '{"top_k": 5}'""")
    assert pipeline.served_model_name == ("3.10", "a: b")
    assert pipeline.default_sampling_params == {"top_k": 5}


def test_flags_that_only_vllm_needs_are_accepted_with_a_warning(caplog):
    assert pipelines("org/llm --trust-remote-code --tool-call-parser hermes") == pipelines("org/llm")
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "--trust-remote-code has no effect",
        "--tool-call-parser has no effect",
    ]


def test_each_argument_is_a_pipeline_or_the_model_of_one():
    found = pipelines("--port 9000 image org/llm ears")
    assert [(each.name, list(each.stages)) for each in found] == [
        ("image", ["ar", "diffusion"]),
        ("text", ["ar"]),
        ("speech", ["asr"]),
    ]
    assert found[2].model_of("asr") == "ears"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("txet", "^pipeline: not one of image, text"),
        ("files/nosuch.yaml", "^pipeline: not one of image, text"),
        ("./nosuch", "^model: there is no folder './nosuch'"),
        ("org/llm --model ears", "^--model: give one model"),
        ("org/llm --max-model-len long", r"^max_model_len: must be .* \(--max-model-len\)$"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(StartError, match=message):
        pipelines(line)


@pytest.mark.parametrize(
    ("flags", "addresses"),
    [
        ("--port 9000", Addresses(openai=9000)),
        ("--openai-port 9000", Addresses(openai=9000)),
        ("--port 8000", Addresses(http=8003, openai=8000)),
        ("--port 8001 --http-port 7000", Addresses(http=7000, grpc=8003, openai=8001)),
    ],
)
def test_the_gateway_may_have_one_of_tritons_default_ports(flags, addresses):
    assert cli._addresses(parse(flags)) == addresses
