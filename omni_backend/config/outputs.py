"""Decides which of the stages' outputs reach the client, and with that the pipeline's kind."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from omni_backend.config.fields import FieldError
from omni_backend.config.nodes import Node, Source, upstream
from omni_backend.config.roles import DRAWING, SPEECH_ROLES, Role
from omni_backend.config.signature import PASSED, Port, Type
from omni_backend.config.wiring import Wiring

# A pipeline has the kind of the first of these outputs that it has.
KIND_OF_OUTPUT = {
    "embedding": "embedding",
    "video_output": "video",
    "image_output": "image",
    "audio_output": "speech",
    "text_output": "text",
}
# The types of the outputs whose names have a fixed meaning.
_PORTS = {
    "embedding": Port(Type.TENSOR, "FP32"),
    "video_output": Port(Type.VIDEO),
    "image_output": Port(Type.IMAGE),
    "audio_output": Port(Type.AUDIO),
    "text_output": Port(Type.TEXT),
    "transcript": Port(Type.TEXT),
}
# The main outputs of each kind of pipeline. Any other output is a further output.
_MAIN_OUTPUTS = {
    "embedding": ("embedding",),
    "video": ("video_output", "text_output"),
    "image": ("image_output", "text_output"),
    "speech": ("audio_output", "text_output", "transcript"),
    "text": ("text_output",),
}
# The tensors that describe `text_output`.
TEXT_DETAILS = (
    *("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens"),
    *("reasoning_output", "tool_calls", "prompt_logprobs"),
)
_RESERVED = (*TEXT_DETAILS, "stats", "progress", "transcript_delta")


class Outputs(NamedTuple):
    kind: str  # A pipeline that splits prefill from decode is just text here.
    main: dict[str, Source]
    further: dict[str, Source]


def choose_outputs(wiring: Wiring, named: Mapping[str, str], wanted_kind: str | None) -> Outputs:
    """Completes the setting `outputs`. `wanted_kind` is the setting `kind`, if the file has one."""
    nodes = wiring.nodes
    outputs = {name: _named_output(wiring, name, text) for name, text in named.items()}
    if outputs.keys().isdisjoint(KIND_OF_OUTPUT):
        outputs = _last_output(nodes, wanted_kind) | outputs
    kind = _kind(outputs, nodes.values())
    for name, source in _accompanying_texts(nodes, outputs, kind).items():
        outputs.setdefault(name, source)
    if not named:
        outputs |= _unused_outputs(nodes, outputs, kind)

    if kind == "embedding" and "score" in outputs:
        raise FieldError("outputs.score", "every embedding pipeline has an output of this name; choose another")
    transcriber = outputs["transcript"].stage if "transcript" in outputs else None
    if kind == "speech" and transcriber and nodes[transcriber].role is not Role.TRANSCRIBE:
        raise FieldError("outputs.transcript", "must be a transcribe stage's text; give this output another name")
    main = {name: source for name, source in outputs.items() if name in _MAIN_OUTPUTS[kind]}
    further = {name: source for name, source in outputs.items() if name not in main}
    return Outputs(kind, main, further)


def _named_output(wiring: Wiring, name: str, text: str) -> Source:
    field = f"outputs.{name}"
    if name in _RESERVED:
        raise FieldError(field, "the public models have an output of this name already; choose another")
    source = wiring.source_named(field, text)
    if source.stage is None:
        raise FieldError(field, f"must be a stage's output, and {source} is the request's")
    given = wiring.nodes[source.stage].outputs[source.name]
    if not given.type.is_value or given.type is Type.MESSAGES:
        raise FieldError(field, f"{source} is {given.type_name}, which only a stage can take")
    if name == "text_output" and wiring.nodes[source.stage].role is Role.TRANSCRIBE:
        raise FieldError(field, "cannot be a transcribe stage's text; name this output transcript")
    wiring.take(field, source, _PORTS.get(name, given), name)
    return source


def _last_output(nodes: Mapping[str, Node], wanted_kind: str | None) -> dict[str, Source]:
    """Returns the last embedding, video, image, audio or text that a stage gives, by the name of its main output.

    If the file names a kind of diffusion pipeline, an output of that kind is preferred to later ones.
    """
    found = []
    for node in reversed(list(nodes.values())):
        if not node.gate:
            found += _main_output_candidates(node)
    if wanted_kind in DRAWING:
        of_that_kind = [(name, source) for name, source in found if name == f"{wanted_kind}_output"]
        found = of_that_kind or found
    return dict(found[:1])


def _main_output_candidates(node: Node) -> list[tuple[str, Source]]:
    """Returns each of a stage's outputs that could be a main output, with the name that it would have."""
    candidates = []
    for name in KIND_OF_OUTPUT:
        for own_name, port in node.outputs.items():
            # A tensor is an embedding only if the stage calls it so.
            names_agree = (own_name == "embedding") == (name == "embedding")
            if names_agree and _PORTS[name].accepts(port):
                output = "transcript" if node.role is Role.TRANSCRIBE else name
                candidates.append((output, Source(node.name, own_name)))
    return candidates


def _accompanying_texts(nodes: Mapping[str, Node], outputs: Mapping[str, Source], kind: str) -> dict[str, Source]:
    """Returns the transcript that the main outputs come from and, in a speech pipeline, the text that is spoken."""
    needed = upstream(nodes, [source.stage for name, source in outputs.items() if name in _PORTS])
    texts: dict[str, Source] = {}
    for node in reversed([node for node in nodes.values() if node.name in needed]):
        if node.role is Role.TRANSCRIBE:
            return texts | {"transcript": Source(node.name, "text")}
        if kind == "speech" and "text" in node.outputs and node.outputs["text"].type is Type.TEXT:
            texts.setdefault("text_output", Source(node.name, "text"))
    return texts


def _kind(outputs: Collection[str], nodes: Collection[Node]) -> str:
    kind = next((kind for name, kind in KIND_OF_OUTPUT.items() if name in outputs), "text")
    has_speech = any(node.role is Role.TRANSCRIBE or node.role in SPEECH_ROLES for node in nodes)
    return "speech" if kind == "text" and has_speech else kind


def _unused_outputs(nodes: Mapping[str, Node], outputs: Mapping[str, Source], kind: str) -> dict[str, Source]:
    """Returns, under their own names, the outputs of the functions and Triton models that no stage takes."""
    taken = {source for node in nodes.values() for source in node.sources.values()}.union(outputs.values())
    unused: dict[str, Source] = {}
    for node in nodes.values():
        for name, port in node.outputs.items():
            source = Source(node.name, name)
            is_for_clients = not (node.role.is_model or node.gate or port.type is Type.MESSAGES)
            if not is_for_clients or source in taken or name.lower() == PASSED:
                continue
            if name in unused or name in _PORTS or name in _RESERVED or (kind, name) == ("embedding", "score"):
                raise FieldError(f"stages.{node.name}", f"its output {name} needs another name; list it in outputs")
            unused[name] = source
    return unused
