"""Checks that a pipeline's stages and edges make one chain that can work."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from msgspec.structs import replace

from omni_backend.config.fields import FieldError, unknown
from omni_backend.config.roles import CHUNKS, EDGE_TYPES, FIRST, LAST, Role
from omni_backend.config.settings import Edge


def chain(roles: Mapping[str, Role], edges: Sequence[Edge] | None) -> tuple[list[str], tuple[Edge, ...]]:
    """Returns the stages in order, and their edges with types. Without `edges`, each stage feeds the next."""
    if edges is None:
        edges = [Edge(source, target) for source, target in pairwise(roles)]
    for index, edge in enumerate(edges):
        for key, name in (("from", edge.source), ("to", edge.target)):
            if name not in roles:
                raise FieldError(f"edges.{index}.{key}", f"the edge dangles: {unknown(name, roles)}")
    try:
        sources = {name: [edge.source for edge in edges if edge.target == name] for name in roles}
        order = list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise FieldError("edges", f"there is a cycle: {' -> '.join(error.args[1])}") from None
    for name in order:
        if len(sources[name]) > 1 or sum(edge.source == name for edge in edges) > 1:
            raise FieldError("edges", f"they fork or meet at {name}, and a pipeline is one chain")
    starts = [name for name in order if not sources[name]]
    if len(starts) > 1:
        raise FieldError("edges", f"nothing joins {starts[0]} and {starts[1]}")
    typed = {edge.source: _typed(f"edges.{index}", edge, roles) for index, edge in enumerate(edges)}
    for name, allowed, end in ((order[0], FIRST, "start"), (order[-1], LAST, "end")):
        if roles[name] not in allowed:
            raise FieldError(f"stages.{name}.role", f"a pipeline cannot {end} with {roles[name].value}")
    if {Role.TRANSCRIBE, Role.DENOISE} <= set(roles.values()):
        raise FieldError("stages", "an image pipeline takes no audio")
    return order, tuple(typed[name] for name in order[:-1])


def _typed(field: str, edge: Edge, roles: Mapping[str, Role]) -> Edge:
    """Returns the edge with the type that its stages' roles imply."""
    source = roles[edge.source]
    target = roles[edge.target]
    if (source, target) not in EDGE_TYPES:
        options = ", ".join(after.value for before, after in EDGE_TYPES if before is source) or "nothing"
        raise FieldError(field, f"{edge.target} cannot follow {edge.source}: after {source.value} comes {options}")
    kind = EDGE_TYPES[source, target]
    if edge.type not in (None, kind):
        raise FieldError(f"{field}.type", f"from {source.value} to {target.value} it is {kind}, not {edge.type}")
    if edge.processor and kind != CHUNKS:
        raise FieldError(f"{field}.processor", f"only chunks have one, and this edge carries {kind}")
    return replace(edge, type=kind)
