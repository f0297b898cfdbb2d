"""Finds the source of each stage's inputs, and checks that their types agree."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from omni_backend.config.fields import FieldError, unknown
from omni_backend.config.nodes import NO_SOURCE, REQUEST, Node, Source
from omni_backend.config.prompt_template import fields_of
from omni_backend.config.roles import Role
from omni_backend.config.settings import Edge
from omni_backend.config.signature import Port, Type

# What any request may have. A stage's input of another name becomes a further input tensor of the public models.
STANDARD_INPUTS = {
    "text": Port(Type.TEXT),
    "messages": Port(Type.MESSAGES),
    "image": Port(Type.IMAGE, optional=True),
    "mask": Port(Type.IMAGE, optional=True),
    "video": Port(Type.VIDEO, optional=True),
    "audio": Port(Type.AUDIO, optional=True),
}


class Wiring:
    """Connects stages one by one, each to those before it."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.request_inputs: dict[str, Port] = {}
        self._taken: set[Source] = set()
        # For each output of a Triton model, the inputs that have taken it as a plain tensor.
        self._tensor_takers: dict[Source, list[Port]] = {}

    def add(self, node: Node, named: Mapping[str, str], edges: Mapping[str, Edge]) -> None:
        """Connects a stage: first by its setting `inputs`, then along the file's edges, and then by default.

        `named` is that setting. `edges` has the edges to this stage, by their field in the file, such as edges.0.
        """
        at = f"stages.{node.name}"
        for name in named.keys() - node.inputs.keys():
            raise FieldError(f"{at}.inputs.{name}", unknown(name, node.inputs).cause)
        for name, text in named.items():
            field = f"{at}.inputs.{name}"
            if text != NO_SOURCE:
                self._connect(field, node, name, self.source_named(field, text))
            elif not node.inputs[name].optional:
                raise FieldError(field, "is not optional, so it needs a source")
        for field, edge in edges.items():
            self._connect_along(field, node, self.nodes[edge.source], named)
        self._connect_direct_input(at, node)
        for name, port in node.inputs.items():
            if port.type.is_value and name not in node.sources and name not in named:
                self._connect(f"{at}.inputs.{name}", node, name, self.default_source(node, name))
        self.nodes[node.name] = node

    def source_named(self, field: str, text: str) -> Source:
        """Looks up a source such as rewrite.text."""
        stage, _, name = text.partition(".")
        if stage == REQUEST and stage not in self.nodes:
            return Source(None, name)
        if stage not in self.nodes:
            raise FieldError(field, f"there is no such stage: {unknown(stage, self.nodes)}")
        outputs = self.nodes[stage].outputs
        if name not in outputs:
            raise FieldError(field, f"{stage} has no output {name}; it gives {_listed(outputs)}")
        return Source(stage, name)

    def default_source(self, node: Node, name: str) -> Source:
        """Returns the nearest earlier output that has the input's name, or else the request's input of that name.

        A stage's only input, such as `photo: image`, falls back to the name of its type.
        """
        if source := self._nearest([name]):
            return source
        type_name = node.inputs[name].type.value
        if len(node.inputs) == 1 and name not in STANDARD_INPUTS and type_name in STANDARD_INPUTS:
            return self._nearest([type_name]) or Source(None, type_name)
        return Source(None, name)

    def take(self, field: str, source: Source, port: Port, taker: str, is_triton_tensor: bool = False) -> None:
        """Checks that `port` can take a source. `taker` names the port in errors.

        `is_triton_tensor` says that the port is a Triton model's input. If the source is a Triton model's output,
        it gets the type that its takers want, such as image in place of BYTES.
        """
        given = self._port_of(source, port)
        giver = self.nodes.get(source.stage or "")
        if giver and giver.role is Role.TRITON_MODEL and given.type is Type.TENSOR:
            given = self._typed_for(source, given, port, is_triton_tensor)
            giver.outputs[source.name] = given
        if not (port.accepts(given) or (is_triton_tensor and port.can_carry(given.type))):
            cause = f"{taker} takes {port.type_name}, and {source} is {given.type_name}"
            if is_triton_tensor and given.type.is_value:
                cause += "; put a function before it that makes this tensor"
            raise FieldError(field, cause)
        if source in self._taken and not given.type.is_value:
            raise FieldError(field, f"{source} goes to another stage already, and {given.type_name} goes to only one")
        self._taken.add(source)

    def check_direct_outputs(self) -> None:
        """Refuses a stage whose pages or chunks no stage takes."""
        for node in self.nodes.values():
            for name, port in node.outputs.items():
                if not (port.type.is_value or port.optional or Source(node.name, name) in self._taken):
                    cause = f"a pipeline cannot end with {node.role.value}, since no stage takes its {name}"
                    raise FieldError(f"stages.{node.name}.role", cause)

    def _typed_for(self, source: Source, given: Port, port: Port, is_triton_tensor: bool) -> Port:
        """Returns a Triton model's output as the type that `port` wants, if its earlier takers can take that too."""
        content = port.type
        if is_triton_tensor and port.datatype != given.datatype and port.can_carry(Type.IMAGE):
            content = Type.IMAGE  # Only an image can be converted between BYTES and UINT8.
        takers = self._tensor_takers.setdefault(source, [])
        if all(tensor.can_carry(content) for tensor in (given, *takers)):
            return Port(content)
        takers.append(port if is_triton_tensor else Port(Type.TENSOR))
        return given

    def _nearest(self, names: Sequence[str]) -> Source | None:
        for earlier in reversed(self.nodes.values()):
            for name in names:
                if name in earlier.outputs:
                    return Source(earlier.name, name)
        return None

    def _port_of(self, source: Source, wanted: Port) -> Port:
        """Returns a source's port. A further input of the request gets the type that its first taker wants."""
        if source.stage is not None:
            return self.nodes[source.stage].outputs[source.name]
        if source.name in STANDARD_INPUTS:
            port = STANDARD_INPUTS[source.name]
        elif wanted.type.is_value:
            port = replace(wanted, streams=False)
        else:
            port = Port(Type.TENSOR)  # A request cannot bring KV pages or latents, so `take` refuses this.
        return self.request_inputs.setdefault(source.name, port)

    def _connect(self, field: str, node: Node, name: str, source: Source) -> None:
        port = node.inputs[name]
        is_field = node.prompt is not None and name in fields_of(node.prompt)
        if is_field and self._port_of(source, port).type is Type.JSON:  # A prompt takes JSON as its text.
            port = Port(Type.JSON)
        self.take(field, source, port, f"{node.name}.{name}", is_triton_tensor=node.role is Role.TRITON_MODEL)
        node.sources[name] = source

    def _connect_along(self, field: str, node: Node, earlier: Node, named: Mapping[str, str]) -> None:
        """Connects the inputs that have the names of an earlier stage's outputs, for an edge between the two."""
        for name in node.inputs:
            if name in earlier.outputs and name not in named:
                if name in node.sources:
                    raise FieldError(field, f"{node.name}.{name} comes from {node.sources[name]} already")
                self._connect(field, node, name, Source(earlier.name, name))
        if all(source.stage != earlier.name for source in node.sources.values()):
            types = f"{node.name} takes {_listed(node.inputs)}, and {earlier.name} gives {_listed(earlier.outputs)}"
            raise FieldError(field, f"{node.name} cannot follow {earlier.name}: {types}")

    def _connect_direct_input(self, at: str, node: Node) -> None:
        """Connects the one input that is not a value, if the stage has such inputs."""
        direct = [name for name, port in node.inputs.items() if not port.type.is_value]
        connected = [name for name in direct if name in node.sources]
        if len(connected) > 1:
            raise FieldError(f"{at}.inputs", f"{node.name} takes {' or '.join(connected)}, but not both")
        if connected or not direct:
            return
        source = self._nearest(direct)
        if source:
            self._connect(f"{at}.inputs.{source.name}", node, source.name, source)
            return
        previous = next(reversed(self.nodes.values()), None)
        found = f"{previous.name} gives {_listed(previous.outputs)}" if previous else "no stage comes before it"
        raise FieldError(f"{at}.role", f"{node.role.value} takes {' or '.join(direct)}, and {found}")


def _listed(ports: Mapping[str, Port]) -> str:
    names = [name if name == port.type_name else f"{name} ({port.type_name})" for name, port in ports.items()]
    return ", ".join(names) or "nothing"
