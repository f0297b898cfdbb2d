"""Decides which stages a request needs, and which of their outputs the client gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from omni_backend.config.nodes import Chain, Graph, Node, Source, upstream
from omni_backend.config.parameter_groups import main_chains_of
from omni_backend.config.params import ImageParams, SpeechParams
from omni_backend.config.query import ListInputs, ListVoices, Query, Tokenize, Validate
from omni_backend.config.roles import (
    SPEECH_ROLES,
    TEXT_ROLES,
    TEXT_TO_SPEECH_ROLES,
    Role,
    only_speaks,
    only_transcribes,
)
from omni_backend.config.voice_admin import StoreVoice
from omni_backend.errors import invalid

_PROMPT_ROLES = (Role.GENERATE, Role.PREFILL, Role.DRAW, Role.ENCODE)
CACHED_ROUTES = 256


class Leg(NamedTuple):
    """Holds the part of a route that lies in one chain: all of the chain's stages, or some consecutive ones."""

    chain: Chain
    stages: list[int]  # as positions in `Graph.nodes`
    first: Node  # the first of these stages, with the sources that it has on this route


@dataclass(frozen=True)
class Route:
    """Holds the stages that a request goes through, and the outputs that its client gets."""

    legs: tuple[Leg, ...]
    main_outputs: dict[Source, tuple[str, ...]]  # the names under which the client gets a stage's output
    further_outputs: dict[str, Source]
    kept: frozenset[Source]  # the stages' values that another stage takes, or that are further outputs
    gates: tuple[str, ...] = ()

    @cached_property
    def main_stages(self) -> set[str | None]:
        return {source.stage for source in self.main_outputs}

    @cached_property
    def kept_stages(self) -> set[str | None]:
        return {source.stage for source in self.kept}


class Routes:
    """Finds each request's route through one pipeline. Requests that want the same outputs share a cached route."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.main_chains = main_chains_of(graph)
        self.nodes = list(graph.nodes.values())  # by the index of a stage
        self._index = {name: index for index, name in enumerate(graph.nodes)}
        self._roles = {node.role for node in graph.nodes.values()}
        # In a diffusion pipeline these stages make the image, which a request for text alone must not need.
        self._image_stages = {chain.nodes[-1].name for chain in self.main_chains if len(chain.nodes) > 1}
        self._cached = lru_cache(CACHED_ROUTES)(self._route_to)

    def route(self, query: Query) -> Route:
        """Returns a request's route. Raises RequestError if the request asks for something that no stage does."""
        if query.admin:
            return self._admin_route(query)
        params = query.params
        wanted = query.for_graph.outputs if query.for_graph else ()
        if wanted and query.session:  # A conversation keeps the text of both sides.
            wanted += ("text_output", "transcript")
        if isinstance(params, SpeechParams):
            return self._cached(self._speech_outputs(params, wanted), verbatim=params.verbatim)
        if isinstance(params, ImageParams) and params.answers:
            return self._cached(("text_output",), with_text=True)
        if isinstance(params, ImageParams) and params.writes:
            return self._cached((*(wanted or self.graph.outputs), "text_output"), with_text=True)
        return self._cached(wanted or tuple(self.graph.outputs))

    def _speech_outputs(self, params: SpeechParams, wanted: tuple[str, ...]) -> tuple[str, ...]:
        outputs = self.graph.outputs
        if params.transcribe and Role.TRANSCRIBE not in self._roles:
            raise invalid("transcribe", "this pipeline has no stage that transcribes")
        if params.language and self._roles.isdisjoint((Role.TRANSCRIBE, *TEXT_TO_SPEECH_ROLES)):
            raise invalid("language", "this pipeline has no stage that transcribes")
        if params.transcribe:
            return "transcript", *wanted
        if params.verbatim:
            return "audio_output", *wanted
        if len(self.graph.chains) == 1 and (only_speaks(self._roles) or only_transcribes(self._roles)):
            field = "verbatim" if only_speaks(self._roles) else "transcribe"
            raise invalid(field, "must be true: no stage writes an answer")
        names = wanted or tuple(outputs)
        if "audio" not in params.modalities:
            names = tuple(name for name in names if name != "audio_output")
        return names

    def _route_to(self, wanted: tuple[str, ...], verbatim: bool = False, with_text: bool = False) -> Route:
        """Finds the route to the `wanted` outputs. `with_text` makes the main diffusion model generate text too."""
        graph = self.graph
        nodes = dict(graph.nodes)
        outputs = dict(graph.outputs)
        if with_text and "text_output" not in outputs:
            if not self.main_chains:
                raise invalid("modalities", "no stage of this pipeline generates text")
            outputs["text_output"] = Source(self.main_chains[0].head.name, "text")
        speaker = None
        if verbatim:
            speaker = self._verbatim_node()
            nodes[speaker.name] = speaker
            if speaker.role in TEXT_ROLES:  # The language model reports the text as its talker gets it.
                wanted += ("text_output",)
        outputs = {name: source for name, source in outputs.items() if name in wanted}
        needed = upstream(nodes, [*graph.gates, *(source.stage for source in outputs.values())])
        if speaker:
            self._check_verbatim(speaker, nodes, needed)
        if wanted == ("text_output",) and with_text and needed & self._image_stages:
            raise invalid("modalities", "this pipeline always needs the image, for a gate or for its text")
        return self._route_through(nodes, needed, outputs)

    def _route_through(self, nodes: Mapping[str, Node], needed: set[str], outputs: Mapping[str, Source]) -> Route:
        graph = self.graph
        legs = []
        for chain in graph.chains:
            names = [node.name for node in chain.nodes if node.name in needed]
            if names:
                legs.append(Leg(chain, [self._index[name] for name in names], first=nodes[names[0]]))
        main: dict[Source, tuple[str, ...]] = {}
        further = {}
        for name, source in outputs.items():
            if name in graph.further_outputs:
                further[name] = source
            else:
                main[source] = (*main.get(source, ()), name)
        taken = {source for leg in legs for source in leg.first.sources.values() if source.stage}
        kept = frozenset(taken.union(further.values()))
        return Route(tuple(legs), main_outputs=main, further_outputs=further, kept=kept, gates=tuple(graph.gates))

    def _check_verbatim(self, speaker: Node, nodes: Mapping[str, Node], needed: set[str]) -> None:
        """Refuses `verbatim` if the route still needs a language model's answer, or would bypass a gate."""
        if any(nodes[name].role in TEXT_ROLES for name in needed - {speaker.name}):
            raise invalid("verbatim", "a gate or a further output needs a language model's answer")
        if speaker.role in TEXT_TO_SPEECH_ROLES:
            checked = upstream(nodes, self.graph.gates)
            usual_sources = self.graph.nodes[speaker.name].sources.values()
            if any(source.stage in checked for source in usual_sources):
                raise invalid("verbatim", "a gate checks the text that is spoken, and this request would go around it")

    def _verbatim_node(self) -> Node:
        """Returns the stage that gets the text of a `verbatim` request, changed to take it from the request."""
        chain = next((chain for chain in self.main_chains if chain.roles[-1] in SPEECH_ROLES), None)
        if chain is None or "audio_output" not in self.graph.main_outputs:
            raise invalid("verbatim", "this pipeline has no stage that speaks")
        # A `talk` stage takes no text. It needs the language model's embeddings of the text.
        node = next((node for node in chain.nodes if node.role in TEXT_TO_SPEECH_ROLES), chain.head)
        inputs = {name: port for name, port in node.inputs.items() if name == "messages"}
        return replace(node, prompt=None, inputs=inputs, sources={name: Source(None, name) for name in inputs})

    def _admin_route(self, query: Query) -> Route:
        """Routes a request that generates nothing, such as `tokenize`, directly to the main stage that answers it."""
        match query.admin:
            case ListInputs():
                leg = self._first_with_role(_PROMPT_ROLES, field="list_inputs", ability="answers a prompt")
            case Tokenize():
                leg = self._first_with_role(TEXT_ROLES, field="tokenize", ability="generates text")
            case ListVoices():
                leg = self._first_with_role(SPEECH_ROLES, field="list_voices", ability="speaks")
            case StoreVoice():
                leg = self._first_with_role(SPEECH_ROLES, field="store_voice", ability="can clone a voice")
            case _:
                assert isinstance(query.admin, Validate)
                leg = self._first_with_role(_PROMPT_ROLES, field="validate_only", ability="checks a request")
                if not leg.chain.head.takes_the_request:
                    raise invalid("validate_only", f"stage {leg.first.name} does not get the request as it is")
                # Without denoising, a decoder would have no latents to check.
                checking = [self._index[node.name] for node in leg.chain.nodes if node.role is not Role.RENDER]
                leg = leg._replace(stages=checking)
        return Route((leg,), main_outputs={}, further_outputs={}, kept=frozenset())

    def _first_with_role(self, wanted: Sequence[Role], field: str, ability: str) -> Leg:
        for chain in self.main_chains:
            for node in chain.nodes:
                if node.role in wanted:
                    return Leg(chain, [self._index[node.name]], replace(node, prompt=None, inputs={}, sources={}))
        raise invalid(field, f"this pipeline has no stage that {ability}")
