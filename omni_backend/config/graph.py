"""Builds a pipeline's graph from its settings, and refuses one that cannot work."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from omni_backend.config.fields import FieldError, unknown
from omni_backend.config.nodes import NO_SOURCE, REQUEST, Chain, Graph, Node, upstream
from omni_backend.config.outputs import choose_outputs
from omni_backend.config.prompt_template import fields_of
from omni_backend.config.roles import (
    CHUNKS,
    DIFFUSION_ROLES,
    DRAWING,
    TEXT,
    Role,
    declaration_of,
    edge_type_of,
    kind_of,
)
from omni_backend.config.settings import Edge, PipelineConfig, StageConfig
from omni_backend.config.signature import PASSED, Port, Type
from omni_backend.config.wiring import STANDARD_INPUTS, Wiring

# The public models' own input tensors, which a stage cannot take by name.
_RESERVED_INPUTS = (
    *("text_input", "query", "sampling_parameters", "stream", "health_check", "exclude_input_in_output"),
    *("session_id", "end_of_segment"),
)


def graph_of(pipeline: PipelineConfig) -> Graph:
    """Returns the graph of a pipeline whose settings have been checked."""
    roles = {stage: pipeline.role(stage) for stage in pipeline.stages}
    return build_graph(pipeline.stages, roles, pipeline.edges, pipeline.outputs or {}, pipeline.kind)


def build_graph(
    stages: Mapping[str, StageConfig],
    roles: Mapping[str, Role],
    edges: Sequence[Edge],
    outputs: Mapping[str, str],
    kind: str | None,
) -> Graph:
    """Connects the stages. `edges`, `outputs` and `kind` are as the file gives them. Raises FieldError."""
    order = _in_order(stages, edges)
    _check_inputs_are_earlier(order, stages)
    # A diffusion stage's declaration depends on its chain's kind, so the chains are found first, from the roles alone.
    diffusion_kinds = _diffusion_kinds(_chains_by_role(order, stages, roles, edges), stages, roles, kind)
    wiring = Wiring()
    for name in order:
        node = _node(name, stages[name], roles[name], diffusion_kinds.get(name, ""))
        wiring.add(node, stages[name].inputs or {}, _edges_to(name, edges))
    wiring.check_direct_outputs()
    direct_edges = _direct_edges(wiring.nodes)

    chosen = choose_outputs(wiring, outputs, kind)
    chains: list[Chain] = []
    nodes: dict[str, Node] = {}  # in the final order, in which a chain's stages are consecutive
    for names in _joined(order, direct_edges):
        members = tuple(wiring.nodes[name] for name in names)
        chain_kind = diffusion_kinds.get(names[0]) or _chain_kind(members, chosen.kind)
        chains.append(Chain(members, chain_kind))
        nodes.update(zip(names, members, strict=True))
    is_split = chosen.kind == "text" and any(chain.kind == "text-split" for chain in chains)
    graph = Graph(
        kind="text-split" if is_split else chosen.kind,
        nodes=nodes,
        edges=_with_file_edges(direct_edges, edges, nodes),
        chains=tuple(chains),
        main_outputs=chosen.main,
        further_outputs=chosen.further,
        request_inputs=wiring.request_inputs,
    )
    if kind not in (None, graph.kind, chosen.kind):
        raise FieldError("kind", f"these stages make a pipeline of the kind {graph.kind}")
    _check_all_run(graph)
    _check_gates(graph)
    _check_request_inputs(graph)
    return graph


def inputs_to_store(graph: Graph, stage: str, named: Mapping[str, str] | None) -> dict[str, str] | None:
    """Returns the setting `inputs` that an export stores for a stage.

    An export has the stages in the graph's order, which may change the nearest earlier output. So the setting names
    each source that is not the default in that order.
    """
    earlier = Wiring()
    for name, node in graph.nodes.items():
        if name == stage:
            break
        earlier.nodes[name] = node
    node = graph.nodes[stage]
    stored = dict(named or {})
    for name, source in node.sources.items():
        if source != earlier.default_source(node, name):
            if source.stage is None and REQUEST in earlier.nodes:
                raise FieldError(f"stages.{REQUEST}", f"needs another name, since {stage} takes the request's {name}")
            stored[name] = str(source)
    return stored or None


def outputs_to_store(graph: Graph, file_order: Sequence[str], named: dict[str, str] | None) -> dict[str, str] | None:
    """Returns the setting `outputs` that an export stores. It names them all if the stages' order has changed."""
    if list(graph.nodes) == list(file_order):
        return named
    return {name: str(source) for name, source in graph.outputs.items()}


def _in_order(stages: Mapping[str, StageConfig], edges: Sequence[Edge]) -> list[str]:
    """Returns the stages in the file's order, except that each comes after those that have an edge to it."""
    needs: dict[str, set[str]] = {name: set() for name in stages}
    for index, edge in enumerate(edges):
        for key, name in (("from", edge.source), ("to", edge.target)):
            if name not in stages:
                raise FieldError(f"edges.{index}.{key}", f"the edge dangles: {unknown(name, stages)}")
        needs[edge.target].add(edge.source)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        raise FieldError("edges", f"there is a cycle: {' -> '.join(error.args[1])}") from None
    order: list[str] = []
    while len(order) < len(stages):
        order.append(next(name for name in stages if name not in order and needs[name].issubset(order)))
    return order


def _check_inputs_are_earlier(order: Sequence[str], stages: Mapping[str, StageConfig]) -> None:
    for position, name in enumerate(order):
        for input_name, source in (stages[name].inputs or {}).items():
            giver = source.partition(".")[0]
            if source != NO_SOURCE and giver in order[position:]:
                cause = f"{giver} does not come before {name}; a stage takes only earlier stages' outputs"
                raise FieldError(f"stages.{name}.inputs.{input_name}", f"{cause}, so that there is no cycle")


def _edges_to(stage: str, edges: Sequence[Edge]) -> dict[str, Edge]:
    return {f"edges.{index}": edge for index, edge in enumerate(edges) if edge.target == stage}


def _node(name: str, config: StageConfig, role: Role, kind: str) -> Node:
    at = f"stages.{name}"
    if role.is_model:
        inputs, outputs = map(dict, declaration_of(role, kind))
    else:
        assert config.signature is not None
        inputs = config.signature.input_ports
        outputs = config.signature.output_ports
    if config.prompt is not None:
        if not role.is_model or "text" not in inputs:
            raise FieldError(f"{at}.prompt", f"has no effect on this {role.value} stage")
        del inputs["text"]
        for field in fields_of(config.prompt):
            if field in inputs:
                raise FieldError(f"{at}.prompt", f"a field takes text, and {field} is {inputs[field].type_name}")
            inputs[field] = Port(Type.TEXT)
    if config.gate and role.is_model:
        raise FieldError(f"{at}.gate", "only a function or a Triton model can be a gate; let one judge this output")
    return Node(name, role, inputs, outputs, sources={}, prompt=config.prompt, gate=config.gate)


def _chains_by_role(
    order: Sequence[str], stages: Mapping[str, StageConfig], roles: Mapping[str, Role], edges: Sequence[Edge]
) -> list[list[str]]:
    """Finds the chains from the inputs that are not values, such as kv and latents, which a role alone decides."""
    wiring = Wiring()
    for name in order:
        if not roles[name].is_model:
            continue
        inputs, outputs = declaration_of(roles[name], kind="")
        direct = {key: port for key, port in inputs.items() if not port.type.is_value}
        named = {key: source for key, source in (stages[name].inputs or {}).items() if key in direct}
        edges_to = _edges_to(name, edges) if direct else {}
        model_edges = {field: edge for field, edge in edges_to.items() if edge.source in wiring.nodes}
        wiring.add(Node(name, roles[name], direct, dict(outputs), sources={}), named, model_edges)
    return _joined(list(wiring.nodes), _direct_edges(wiring.nodes))


def _diffusion_kinds(
    chains: Sequence[Sequence[str]], stages: Mapping[str, StageConfig], roles: Mapping[str, Role], kind: str | None
) -> dict[str, str]:
    """Returns image or video for each stage of a diffusion model. The file's `kind` applies to the last such model."""
    diffusion_chains = [chain for chain in chains if any(roles[name] in DIFFUSION_ROLES for name in chain)]
    kinds = {}
    for chain in diffusion_chains:
        default = "video" if kind == "video" and chain is diffusion_chains[-1] else "image"
        own = next((stages[name].kind for name in chain if stages[name].kind in DRAWING), None)
        kinds.update(dict.fromkeys(chain, own or default))
    return kinds


def _chain_kind(nodes: Sequence[Node], pipeline_kind: str) -> str:
    if not nodes[0].role.is_model:
        return ""
    kind = kind_of([node.role for node in nodes])
    return "speech" if pipeline_kind == "speech" and kind.startswith("text") else kind


def _direct_edges(nodes: Mapping[str, Node]) -> list[Edge]:
    """Returns the edges on which data goes directly from stage to stage. At most one such edge leaves a stage.

    Data that is not a value always goes directly. A streamed value, such as a language model's text, does so only
    between two models, and only if the sender has no other direct edge.
    """
    for_other_data = []
    for_streamed_values = []
    for node in nodes.values():
        for name, source in node.sources.items():
            if source.stage is None:
                continue
            giver = nodes[source.stage]
            port = node.inputs[name]
            edge = Edge(giver.name, node.name, edge_type_of(port))
            both_stream = port.streams and giver.outputs[source.name].streams
            if not port.type.is_value:
                for_other_data.append(edge)
            elif both_stream and node.role.is_model and giver.role.is_model:
                for_streamed_values.append(edge)
    by_source: dict[str, Edge] = {}
    for edge in for_other_data + for_streamed_values:
        by_source.setdefault(edge.source, edge)
    return list(by_source.values())


def _with_file_edges(direct: Sequence[Edge], in_file: Sequence[Edge], nodes: Mapping[str, Node]) -> tuple[Edge, ...]:
    """Checks the file's own edges, and adds them to the direct ones. Only the direct ones matter at run time."""
    edges = {(edge.source, edge.target): edge for edge in direct}
    for index, edge in enumerate(in_file):
        carried = None
        if found := edges.get((edge.source, edge.target)):
            carried = found.type
        elif nodes[edge.target].sources.get("text") == (edge.source, "text"):
            carried = TEXT
        if edge.type not in (None, carried):
            roles = f"from {nodes[edge.source].role.value} to {nodes[edge.target].role.value}"
            raise FieldError(f"edges.{index}.type", f"{roles} it is {carried or 'a value'}, not {edge.type}")
        if edge.processor and carried != CHUNKS:
            cause = f"only chunks have one, and this edge carries {carried or 'a value'}"
            raise FieldError(f"edges.{index}.processor", cause)
        edges[edge.source, edge.target] = replace(edge, type=carried)
    order = list(nodes)
    return tuple(sorted(edges.values(), key=lambda edge: order.index(edge.source)))


def _joined(order: Sequence[str], edges: Sequence[Edge]) -> list[list[str]]:
    """Groups the stages into chains, in the order of their first stages."""
    following = {edge.source: edge.target for edge in edges}
    chains = [[name] for name in order if name not in following.values()]
    for chain in chains:
        while chain[-1] in following:
            chain.append(following[chain[-1]])
    return chains


def _check_all_run(graph: Graph) -> None:
    running = upstream(graph.nodes, [*graph.gates, *(source.stage for source in graph.outputs.values())])
    for name in reversed(graph.nodes):
        if name not in running:
            advice = "list one in outputs, give it to another stage, or set gate: true"
            raise FieldError(f"stages.{name}", f"would never run, since nothing takes its outputs; {advice}")


def _check_gates(graph: Graph) -> None:
    for name in graph.gates:
        for output, port in graph.nodes[name].outputs.items():
            is_boolean = port.type is Type.JSON or Port(Type.TENSOR, "BOOL").accepts(port)
            if output.lower() == PASSED and not is_boolean:
                raise FieldError(f"stages.{name}.gate", f"its output {output} must be BOOL, and is {port.type_name}")
    for name in graph.checking_stages:
        node = graph.nodes[name]
        for input_name, source in node.sources.items():
            if source.stage is None and source.name not in STANDARD_INPUTS:
                cause = f"would be the request's own {source.name}, and so a client could steer a gate"
                advice = "name its source, or none" if node.inputs[input_name].optional else "name its source"
                raise FieldError(f"stages.{name}.inputs.{input_name}", f"{cause}; {advice}")


def _check_request_inputs(graph: Graph) -> None:
    for node in graph.nodes.values():
        for name, source in node.sources.items():
            if source.stage is not None or source.name in STANDARD_INPUTS:
                continue
            field = f"stages.{node.name}.inputs.{name}"
            if source.name in _RESERVED_INPUTS or source.name.startswith("return_"):
                known = ", ".join(STANDARD_INPUTS)
                raise FieldError(field, f"cannot take the request's {source.name}; name its source, such as {known}")
            if node.inputs[name].type is Type.MESSAGES:
                raise FieldError(field, f"no earlier stage gives {source.name}; the request's chat is request.messages")
