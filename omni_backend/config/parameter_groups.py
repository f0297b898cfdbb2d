"""Distributes a request's parameters among the stages that take them.

The stages of a group share one set of parameters. The main group has the models that make the pipeline's main outputs,
which in most pipelines is every stage. Any other chain is a group of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_backend.config.fields import Check, FieldError, boolean, checks_of, integer, number, text, unknown, unknown_in
from omni_backend.config.nodes import Chain, Graph, Source
from omni_backend.config.params import MAX_PROMPT_BYTES, PARAMS_OF_KIND, CommonParams, Params, TextParams
from omni_backend.config.params import request_checks as checks_of_requests
from omni_backend.config.request_defaults import FORMS, ONLY_IN_A_REQUEST, default_checks
from omni_backend.config.roles import DRAWING, SPEECH_ROLES, TEXT_ROLES, Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import shown

# All stages of a request have the same values of these.
FOR_ALL = ("seed", "n", "priority", "timeout", "cache_salt", "profile")
# The defaults of a language model whose text is not the answer. The usual 16 tokens would cut nearly any text.
_INTERMEDIATE_TEXT_DEFAULTS = {"max_tokens": 512, "separate_reasoning": True}
# The parameter `stages` cannot give these to one model.
_FOR_THE_WHOLE_REQUEST = frozenset(ONLY_IN_A_REQUEST) - {"fit_max_tokens"}
# These shape the answer, so only one group of models gets each: the main group if it takes it, or else the last.
_FOR_THE_ANSWER = _FOR_THE_WHOLE_REQUEST.union(
    FORMS,
    ("parallel_tool_calls", "separate_reasoning", "think", "recaption"),
    ("stop", "stop_token_ids", "include_stop_str_in_output", "skip_special_tokens", "min_tokens", "ignore_eos"),
)
# Only a `synthesize` stage uses these. Another voice warns of them, unless they are meant for a function.
_FOR_SYNTHESIS = ("instructions", "task_type", "ref_text", "x_vector_only_mode", "non_streaming_mode")
_FOR_VOICES = ("voice", "speed", "voice_temperature", "max_audio_tokens", "language", *_FOR_SYNTHESIS)
_CHECK_OF_TYPE = {
    "boolean": boolean,
    "integer": integer(-(2**63), 2**63 - 1),
    "number": number(-1e308, 1e308),
    "string": text(MAX_PROMPT_BYTES),
}


@dataclass(eq=False)
class Group:
    """Holds chains that share one set of parameters."""

    chains: list[Chain]
    params_class: type[Params] | None  # None for a function or a Triton model
    checks: dict[str, Check]  # for each parameter that has an effect on the group
    adapters: set[str] = field(default_factory=set)
    defaults: dict[str, Any] = field(default_factory=dict)
    is_checking: bool = False  # whether it serves a gate, so that a request cannot set its parameters

    @property
    def stages(self) -> list[str]:
        return [node.name for chain in self.chains for node in chain.nodes]

    @property
    def synthesizes(self) -> bool:
        return any(Role.SYNTHESIZE in chain.roles for chain in self.chains)


class Distributed(NamedTuple):
    values: dict[Group, dict[str, Any]]
    shared: set[str]  # the parameters that went to several groups, and so need not have an effect on each


class ParameterGroups:
    def __init__(self, pipeline: PipelineConfig, graph: Graph) -> None:
        main_chains = main_chains_of(graph)
        self.main = Group(main_chains, pipeline.params, _model_checks(main_chains, pipeline.params))
        self.others = [_group(chain, pipeline, graph) for chain in graph.chains if chain not in main_chains]
        self._of_stage = {stage: group for group in (self.main, *self.others) for stage in group.stages}
        for stage, group in self._of_stage.items():
            group.adapters.update(pipeline.stages[stage].lora_modules or ())

        shared_defaults = self.distribute(pipeline.default_sampling_params or {}, addressed={}).values
        for group, defaults in shared_defaults.items():
            if _generates_intermediate_text(group, graph):
                group.defaults |= _INTERMEDIATE_TEXT_DEFAULTS
            group.defaults |= defaults
            for stage in group.stages:
                group.defaults |= pipeline.stages[stage].default_sampling_params or {}

    def of_stage(self, stage: str) -> Group:
        return self._of_stage[stage]

    def checks_for(self, stage: str | None) -> dict[str, Check]:
        """Returns the checks of the parameters that a stage can be given, or with None those of a whole request."""
        assert self.main.params_class is not None
        main_checks = checks_of_requests(self.main.params_class)
        if stage is None:
            other_checks = {name: check for group in self.others for name, check in group.checks.items()}
            return other_checks | main_checks | self._checks_for_functions_only(None)
        group = self._of_stage[stage]
        return main_checks if group is self.main else group.checks

    def default_checks_for(self, stage: str | None) -> dict[str, Check]:
        """Returns the checks of a stage's `default_sampling_params`, or with None those of the pipeline's."""
        return default_checks(self.checks_for(stage), of_functions=self._checks_for_functions_only(stage))

    def _checks_for_functions_only(self, stage: str | None) -> dict[str, Check]:
        """Returns the checks of the parameters that reach no model, even if a model has a parameter of that name."""
        if stage is not None:
            group = self._of_stage[stage]
            return {} if group.params_class else {name: group.checks[name] for name in group.checks.keys() - FOR_ALL}
        checks = {}
        for group in self.others:
            for name, check in group.checks.items():
                functions, models = self._groups_with(name)
                if group in functions and not models:
                    checks[name] = check
        return checks

    def distribute(self, values: Mapping[str, Any], addressed: object) -> Distributed:
        """Gives each group the `values` that it takes. `addressed` is the parameter `stages`, which overrides them."""
        distributed = Distributed({group: {} for group in (self.main, *self.others)}, shared=set())
        for name, value in values.items():
            takers = self._takers(name, value)
            for group in takers:
                distributed.values[group][name] = value
            if len(takers) > 1:
                distributed.shared.add(name)
        if not isinstance(addressed, dict):
            raise FieldError("stages", f"must map stages' names to their parameters, not {shown(addressed)}")
        for stage, own in addressed.items():
            distributed.values[self._addressed_group(stage, own)].update(own)
        return distributed

    def _takers(self, name: str, value: object) -> list[Group]:
        """Returns the groups that get a parameter. The main group gets one that no other takes, and may refuse it."""
        functions, models = self._groups_with(name)
        if name in FOR_ALL:
            return [*functions, self.main]  # The other models copy these from the main group.
        if name == "lora":
            with_adapter = [group for group in models if isinstance(value, str) and value in group.adapters]
            return with_adapter or [self.main]
        if name in _FOR_THE_ANSWER:
            models = models[-1:]
        takers = functions + models
        if not takers and name not in self.checks_for(None):
            raise unknown(name, self.checks_for(None))
        return takers or [self.main]

    def _groups_with(self, name: str) -> tuple[list[Group], list[Group]]:
        """Returns the groups of functions and those of models that have a parameter, and may be given it."""
        groups = [group for group in (*self.others, self.main) if name in group.checks and not group.is_checking]
        functions = [group for group in groups if group.params_class is None]
        models = [group for group in groups if group.params_class is not None]
        if functions and name in _FOR_SYNTHESIS:
            models = [group for group in models if group.synthesizes]
        return functions, models

    def _addressed_group(self, stage: str, own: object) -> Group:
        if stage not in self._of_stage:
            raise unknown_in("stages", stage, self._of_stage)
        group = self._of_stage[stage]
        if group.is_checking:
            raise FieldError(f"stages.{stage}", "is a gate or serves one, so only the file sets its parameters")
        if not isinstance(own, dict):
            raise FieldError(f"stages.{stage}", f"must map parameters to values, not {shown(own)}")
        for name in own:
            if name == "timeout" or (group.params_class and name in _FOR_THE_WHOLE_REQUEST):
                raise FieldError(f"stages.{stage}.{name}", "is for the whole request, and not for one stage")
            if name not in self.checks_for(stage):
                raise unknown_in(f"stages.{stage}", name, self.checks_for(stage))
        return group


def main_chains_of(graph: Graph) -> list[Chain]:
    """Returns the main group's chains: for each task, such as transcribing, the last that the main outputs need."""
    chains: list[Chain] = []
    tasks: set[str] = set()
    for chain in reversed(graph.chains):
        is_of_the_kind = PARAMS_OF_KIND.get(chain.kind) is PARAMS_OF_KIND[graph.kind]
        if is_of_the_kind and chain.head.name in graph.for_main_outputs and tasks.isdisjoint(_tasks(chain)):
            chains.insert(0, chain)
            tasks |= _tasks(chain)
    return chains


def _tasks(chain: Chain) -> set[str]:
    if chain.kind in (*DRAWING, "embedding"):
        return {chain.kind}
    tasks = set()
    for role in chain.roles:
        if role in TEXT_ROLES:
            tasks.add("text")
        elif role in SPEECH_ROLES:
            tasks.add("speak")
        else:
            tasks.add("transcribe")
    return tasks


def _model_checks(chains: Sequence[Chain], kind: type[Params]) -> dict[str, Check]:
    """Returns the checks of those parameters of `kind` that have an effect on these chains."""
    names = set(checks_of(CommonParams))
    for task in {task for chain in chains for task in _tasks(chain)}:
        match task:
            case "text":
                names.update(checks_of(TextParams))
            case "speak":
                names.update(_FOR_VOICES)
            case "transcribe":
                names.add("language")
            case _:
                names.update(checks_of(kind))
    return {name: check for name, check in checks_of(kind).items() if name in names}


def _group(chain: Chain, pipeline: PipelineConfig, graph: Graph) -> Group:
    is_checking = chain.head.name in graph.checking_stages
    if chain.kind:
        kind = PARAMS_OF_KIND[chain.kind]
        return Group([chain], kind, _model_checks([chain], kind), is_checking=is_checking)
    signature = pipeline.stages[chain.head.name].signature
    assert signature is not None
    checks = {name: _CHECK_OF_TYPE[type_name] for name, type_name in signature.parameters.items()}
    return Group([chain], None, checks, is_checking=is_checking)


def _generates_intermediate_text(group: Group, graph: Graph) -> bool:
    """Tells whether a group has a language model whose text is not the answer of a text or speech pipeline."""
    answer = None if graph.kind in DRAWING else graph.main_outputs.get("text_output")
    generating = [stage for stage in group.stages if graph.nodes[stage].role in (Role.GENERATE, Role.DECODE)]
    return any(Source(stage, "text") != answer for stage in generating)
