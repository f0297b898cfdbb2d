"""Defines a pipeline's checked graph.

A value, such as a text or an image, passes from stage to stage through the public model. KV pages, tensors and chunks
go directly from one stage to the next. Stages that are joined in that way are a chain, which takes its values at
its first stage. A function, or a Triton model, is a chain by itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from omni_backend.config.roles import Role
from omni_backend.config.settings import Edge
from omni_backend.config.signature import Port

REQUEST = "request"  # stands for the request in a source such as request.text, unless a stage has this name
NO_SOURCE = "none"  # leaves an optional input without a value


class Source(NamedTuple):
    """Names a stage's output or, if `stage` is None, one of the request's inputs."""

    stage: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.stage or REQUEST}.{self.name}"


@dataclass
class Node:
    """Holds one stage's declaration, and where its inputs come from."""

    name: str
    role: Role
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    sources: dict[str, Source]  # by input. An optional input may have none.
    prompt: str | None = None
    gate: bool = False

    @property
    def takes_the_request(self) -> bool:
        """Tells whether the stage gets its prompt and its files exactly as the request has them."""
        return self.prompt is None and all(self.sources.get(name) == Source(None, name) for name in self.inputs)


@dataclass(frozen=True, eq=False)
class Chain:
    """Holds the stages that pass data directly to one another, such as a prefill and its decode stage."""

    nodes: tuple[Node, ...]
    kind: str  # such as text or image. It is empty for a function or a Triton model.

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @cached_property
    def roles(self) -> tuple[Role, ...]:
        return tuple(node.role for node in self.nodes)


def upstream(nodes: Mapping[str, Node], stages: Iterable[str | None]) -> set[str]:
    """Returns the stages, together with all stages whose outputs they need."""
    found: set[str] = set()
    unvisited = list(stages)
    while unvisited:
        stage = unvisited.pop()
        if stage is not None and stage not in found:
            found.add(stage)
            unvisited += [source.stage for source in nodes[stage].sources.values()]
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """Holds a pipeline's stages, their connections, and the outputs that clients get."""

    kind: str
    nodes: dict[str, Node]  # in order: each stage comes after those whose outputs it takes
    edges: tuple[Edge, ...]
    chains: tuple[Chain, ...]
    main_outputs: dict[str, Source]  # those that every pipeline of this kind may have, such as image_output
    further_outputs: dict[str, Source]
    request_inputs: dict[str, Port]  # all that the stages take from the request

    @cached_property
    def outputs(self) -> dict[str, Source]:
        return self.main_outputs | self.further_outputs

    @cached_property
    def gates(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.gate]

    @cached_property
    def for_main_outputs(self) -> set[str]:
        """Returns the stages that the main outputs need."""
        return upstream(self.nodes, (source.stage for source in self.main_outputs.values()))

    @cached_property
    def checking_stages(self) -> set[str]:
        """Returns the gates, and the stages that serve a gate and no main output. A request sets nothing in them."""
        return (upstream(self.nodes, self.gates) - self.for_main_outputs).union(self.gates)

    @cached_property
    def checked_answer_stage(self) -> str | None:
        """Returns the language model's stage whose text is the answer, if a gate checks that text."""
        source = self.main_outputs.get("text_output")
        if source is None or source.stage is None or not self.nodes[source.stage].role.is_model:
            return None
        is_checked = any(source in self.nodes[name].sources.values() for name in self.checking_stages)
        return source.stage if is_checked else None

    def chain_of(self, stage: str) -> Chain:
        return next(chain for chain in self.chains if any(node.name == stage for node in chain.nodes))

    def port_of(self, source: Source) -> Port:
        if source.stage is None:
            return self.request_inputs[source.name]
        return self.nodes[source.stage].outputs[source.name]
