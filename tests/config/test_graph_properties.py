"""Any pipeline file is either refused with its line, or gives a pipeline that an export stores and reads back."""

import json
import random
import re
from collections import Counter

import pytest

from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.config.request_parser import RequestParser
from omni_backend.config.roles import KINDS, Role, declaration_of
from omni_backend.errors import RequestError, StartError
from omni_backend.pipeline.flow import Flow
from omni_backend.pipeline.routes import Routes

ROLES = [role.value for role in Role if role.is_model]
CHAINS = [
    *(["generate"], ["generate"], ["speak"], ["transcribe"], ["draw"], ["embed"], ["prefill", "decode"]),
    *(["prefill", "denoise"], ["encode", "denoise"], ["encode", "diffuse", "render"], ["generate", "talk", "vocode"]),
]
FUNCTION_PORTS = {
    **{name: name for name in ("text", "image", "audio", "video", "messages")},
    "line": "text",
    "passed": "json",
    "score": "json",
    "embedding": "FP32",
    "mask": "image",
    "stats": "tensor",
}
TRITON_PORTS = {
    "text": "BYTES[1]",
    "image": "UINT8[-1,-1,3]",
    "IN": "BYTES[1]",
    "SCORE": "FP32[1]",
    "PASSED": "BOOL[1]",
}
PORT_NAMES = [*FUNCTION_PORTS, *TRITON_PORTS, "kv", "codes", "hidden_states", "embeddings", "latents", "query"]
OUTPUT_NAMES = ["text_output", "image_output", "audio_output", "video_output", "embedding", "transcript", "score", "x"]
PROMPTS = ["Say {text}", "{text} {line}", "{score}", "{image}", "no field", "{kv}"]
REQUESTS = [
    *({}, {"verbatim": True}, {"transcribe": True}, {"modalities": ["text"]}, {"think": True}, {"n": 2}),
    *({"tokenize": True}, {"list_inputs": True}, {"list_voices": True}, {"validate_only": True}),
]


def random_signature(rng, ports):
    def some(prefixes):
        return {name: rng.choice(prefixes) + ports[name] for name in rng.choices(list(ports), k=rng.randint(0, 2))}

    return {"inputs": some(("", "", "optional ")), "outputs": some(("", "", "optional ", "streamed "))}


def random_stages(rng):
    stages = []
    for _ in range(rng.randint(1, 3)):
        sort = rng.random()
        if sort < 0.55:
            stages += [{"role": role} for role in rng.choice(CHAINS)]
        elif sort < 0.6:
            stages.append({"role": rng.choice(ROLES)})
        else:
            key, ports = ("function", FUNCTION_PORTS) if sort < 0.85 else ("triton_model", TRITON_PORTS)
            stages.append({key: "a.b", "signature": random_signature(rng, ports), "gate": rng.random() < 0.4})
    if rng.random() < 0.3:  # This puts a stage between those of a chain, or before the stage that it needs.
        stages.insert(rng.randrange(len(stages)), stages.pop())
    names = rng.sample(["a", "b", "c", "d", "e", "f", "g", "h", "i", "request", "none"], len(stages))
    return dict(zip(names, stages, strict=True))


def value_outputs(stage):
    outputs = declaration_of(Role(stage["role"]), kind="").outputs
    return [name for name, port in outputs.items() if port.type.is_value]


def random_file(rng):
    stages = random_stages(rng)

    def port_name(stage, side):
        own = list(stages.get(stage, {}).get("signature", {}).get(side, ())) or ["text", "text", "image", "audio"]
        return rng.choice(own if rng.random() < 0.8 else PORT_NAMES)

    def source():
        stage = rng.choice([*stages, *stages, "request"])
        return "none" if rng.random() < 0.1 else f"{stage}.{port_name(stage, 'outputs')}"

    for name, stage in stages.items():
        if rng.random() < 0.1:
            stage["inputs"] = {port_name(name, "inputs"): source()}
        if rng.random() < 0.05:
            stage["prompt"] = rng.choice(PROMPTS)
        if rng.random() < 0.03:
            stage["kind"] = rng.choice(list(KINDS))
    tree = {"stages": stages}
    if rng.random() < 0.7:  # Most files list an output of each stage, so that every stage runs.
        tree["outputs"] = {}
        for name, stage in stages.items():
            for output in list(stage["signature"]["outputs"] if "signature" in stage else value_outputs(stage))[:1]:
                tree["outputs"][rng.choice(OUTPUT_NAMES) if rng.random() < 0.15 else name] = f"{name}.{output}"
    if rng.random() < 0.1:
        tree.setdefault("outputs", {})[rng.choice(OUTPUT_NAMES)] = source()
    if rng.random() < 0.15:
        tree["edges"] = [{"from": rng.choice(list(stages)), "to": rng.choice(list(stages))}]
    if rng.random() < 0.1:
        tree["kind"] = rng.choice(list(KINDS))
    return json.dumps(tree, indent=1)


def described(graph):
    chains = [(chain.kind, chain.nodes) for chain in graph.chains]
    return graph.kind, chains, graph.edges, graph.main_outputs, graph.further_outputs, graph.request_inputs


def start_requests(pipeline, graph):
    """Each request must start, or be refused."""
    parser = RequestParser(pipeline, graph, decoupled=True)
    routes = Routes(graph)
    for parameters in [*REQUESTS, *({"outputs": [name]} for name in graph.outputs)]:
        tensors = {"audio": [b"AAAA"]} if "transcribe" in parameters else {"text_input": [b"hello"]}
        try:
            assert Flow(routes, parser.parse(tensors, json.dumps(parameters))).runs
        except RequestError as error:
            assert error.details.field, error


def check_file(path):
    """Returns whether the file was accepted."""
    try:
        pipeline = load_pipeline(str(path))
    except StartError as error:
        assert re.search(r", line \d+\)$", str(error)), f"this names no line: {error}"
        return False
    graph = graph_of(pipeline)
    path.write_text(dump_pipeline(pipeline))
    stored = load_pipeline(str(path))
    assert described(graph_of(stored)) == described(graph)
    assert stored == pipeline
    start_requests(pipeline, graph)
    return True


@pytest.mark.parametrize(
    "stages",
    [
        "{a: {role: generate}, b: {role: embed}, c: {role: speak}}\noutputs: {x: b.embedding}",
        "{a: {role: transcribe, inputs: {audio: none}}, b: {role: generate}}",
        "{a: {function: a.b, signature: {outputs: {score: json}}}, b: {role: embed}}",
        "{request: {role: prefill}, a: {role: generate}, b: {role: denoise}}\noutputs: {x: a.text}",
    ],
)
def test_files_that_random_ones_seldom_hit(tmp_path, stages):
    (tmp_path / "p.yaml").write_text(f"stages: {stages}")
    check_file(tmp_path / "p.yaml")


def test_a_random_file_is_refused_with_its_line_or_survives_an_export(tmp_path):
    path = tmp_path / "p.yaml"
    accepted = Counter()
    for seed in range(1000):
        text = random_file(random.Random(seed))
        path.write_text(text)
        try:
            accepted[check_file(path)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {json.loads(text)}") from error
    assert min(accepted[True], accepted[False]) > 100
