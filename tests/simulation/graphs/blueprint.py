"""Makes up random pipelines and requests. A blueprint records what it means, so the oracle need not ask the graph."""

import base64
import json
from dataclasses import dataclass, field

from omni_backend.media.wav import wav_file

RATE = 10  # of all audio
CHAINS = {
    "text": ("generate",),
    "split": ("prefill", "decode"),
    "omni": ("generate", "talk", "vocode"),
    "speak": ("speak",),
    "transcribe": ("transcribe",),
    "diffusion": ("prefill", "denoise"),
    "tensors": ("encode", "diffuse", "render"),
}
LANGUAGE_MODELS = ("text", "split", "omni")
DIFFUSION_MODELS = ("diffusion", "tensors")
FUNCTION_TYPES = ("text", "text", "image", "audio", "json", "tensor")
MAIN_OUTPUTS = {"image_output": "image", "audio_output": "audio", "text_output": "text"}


@dataclass(frozen=True)
class Given:
    """One value that a stage or the request gives."""

    stage: str
    name: str
    type: str
    optional: bool = False

    def __str__(self):
        return f"{self.stage}.{self.name}"


REQUEST = {name: Given("request", name, name) for name in ("text", "messages", "image", "audio")}


@dataclass
class Part:
    """One function, or the stages of one model."""

    sort: str  # "function", or a key of CHAINS
    stages: list
    sources: dict = field(default_factory=dict)  # by the name of an input of its first stage
    gives: list = field(default_factory=list)
    prompt: str | None = None
    max_tokens: int = 0
    gate: bool = False
    pieces: int = 0  # the most that a generator gives
    max_batch: int = 1  # above 1 for a function that takes lists
    max_calls: int = 1  # above 1 for an async function
    is_random: bool = False  # whether each call gives other values

    @property
    def name(self):
        return self.stages[0]


@dataclass
class Request:
    key: str  # its id
    text: str
    seed: int
    n: int
    stream: bool
    history: tuple = ()  # the contents of the messages before the last
    image: bytes | None = None
    audio: bytes | None = None  # its samples
    outputs: tuple = ()
    gain: int | None = None  # a parameter that every function has
    max_tokens: dict = field(default_factory=dict)  # by stage
    fates: dict = field(default_factory=dict)  # by stage and index: "refuses", "raises", "fails" or "hangs"
    others: dict = field(default_factory=dict)  # the parameters that change no output

    def tensors(self):
        parameters = {"seed": self.seed, "n": self.n, "stream": self.stream, **self.others}
        if self.outputs:
            parameters["outputs"] = self.outputs
        if self.gain is not None:
            parameters["gain"] = self.gain
        if self.max_tokens:
            parameters["stages"] = {stage: {"max_tokens": limit} for stage, limit in self.max_tokens.items()}
        tensors = {"sampling_parameters": [json.dumps(parameters).encode()]}
        if not self.outputs or "text_output" in self.outputs:
            tensors["exclude_input_in_output"] = [True]
        if self.history:
            messages = [{"role": "system", "content": content} for content in self.history]
            tensors["messages"] = [json.dumps([*messages, {"role": "user", "content": self.text}]).encode()]
        else:
            tensors["text_input"] = [self.text.encode()]
        for name, file in (("image", self.image), ("audio", self.audio and wav_file(self.audio, RATE))):
            if file:
                tensors[name] = [base64.b64encode(file)]
        return tensors


class Blueprint:
    def __init__(self, rng):
        self._rng = rng
        self.parts = []
        self.part_of = {}  # by stage
        self.settings = {}  # by stage, as in the file
        while len(self.parts) < rng.randint(2, 6) or not self._candidates_for_main_outputs():
            self._add_part(rng.choice(("function",) * 5 + tuple(CHAINS)))
        self.outputs = self._choose_outputs()

    @property
    def gates(self):
        return [part.name for part in self.parts if part.gate]

    def file(self):
        outputs = {name: str(given) for name, given in self.outputs.items()}
        return json.dumps({"request_timeout": 60, "stages": self.settings, "outputs": outputs}, indent=1)

    def needed_for(self, stages):
        """Returns the stages, and all those that must run before them."""
        needed = set()
        for stage in set(stages) - {"request"}:
            part = self.part_of[stage]
            needed.update(part.stages[: part.stages.index(stage) + 1])
            needed |= self.needed_for(given.stage for given in part.sources.values())
        return needed

    def _given(self):
        return [given for part in self.parts for given in part.gives]

    def _pick(self, type_name, takes_optional=False):
        """Returns a source of the type. It prefers a stage's output to the request's input."""
        found = [each for each in self._given() if each.type == type_name and (takes_optional or not each.optional)]
        if found and (type_name not in REQUEST or self._rng.random() < 0.75):
            return self._rng.choice(found)
        return REQUEST.get(type_name)

    def _add_part(self, sort):
        roles = CHAINS.get(sort, ("function",))
        part = Part(sort, [f"{role}{len(self.parts)}" for role in roles])
        for stage, role in zip(part.stages, roles, strict=True):
            self.settings[stage] = {"role": role}
            self.part_of[stage] = part
        if sort == "function":
            self._design_function(part)
        else:
            self._design_model(part)
        settings = self.settings[part.name]
        for name, given in part.sources.items():
            earlier = [each for each in self._given() if each.name == name]
            is_default = given == (earlier[-1] if earlier else REQUEST.get(name))
            if not is_default or self._rng.random() < 0.3:
                settings.setdefault("inputs", {})[name] = str(given)
        self.parts.append(part)

    def _design_model(self, part):
        rng = self._rng
        settings = self.settings[part.name]
        last = part.stages[-1]
        if part.sort == "transcribe":
            part.sources = {"audio": self._pick("audio"), "messages": REQUEST["messages"]}
            part.gives = [Given(last, "text", "text"), Given(last, "messages", "messages")]
            return
        part.sources["text"] = self._pick("text")
        if rng.random() < 0.3:
            part.sources["detail"] = self._pick(rng.choice(("text", "json"))) or REQUEST["text"]
            part.prompt = settings["prompt"] = "7{text}8{detail}"
        if part.sort == "speak":
            part.gives = [Given(last, "audio", "audio")]
            return
        part.sources["image"] = self._pick("image", takes_optional=True)
        if part.sort in DIFFUSION_MODELS:
            part.gives = [Given(last, "image", "image")]
            settings["default_sampling_params"] = {"num_inference_steps": rng.randint(1, 3)}
            return
        part.sources["messages"] = self._pick("messages")
        part.max_tokens = rng.randint(1, 4)
        settings["default_sampling_params"] = {"max_tokens": part.max_tokens}
        if part.sort == "omni":
            part.gives = [Given(part.name, "text", "text"), Given(last, "audio", "audio")]
        else:
            part.gives = [Given(last, "text", "text")]

    def _design_function(self, part):
        rng = self._rng
        part.gate = rng.random() < 0.35
        part.pieces = rng.choice((0, 0, 1, 4))
        part.max_batch = 1 if part.pieces else rng.choice((1, 3))
        part.max_calls = rng.choice((1, 1, 4))
        part.is_random = rng.random() < 0.35
        inputs = {}
        for number in range(rng.randint(1, 3)):
            given = self._pick(rng.choice(FUNCTION_TYPES), takes_optional=True) or REQUEST["text"]
            name = f"in{number}" if given.type in inputs else given.type
            is_optional = given.optional or (given.stage == "request" and given.type != "text")
            inputs[name] = "optional " * is_optional + given.type
            part.sources[name] = given
        outputs = {}
        for number in range(rng.randint(0 if part.gate else 1, 3)):
            type_name = rng.choice(FUNCTION_TYPES)
            name = f"out{number}" if type_name in outputs else type_name
            part.gives.append(Given(part.name, name, type_name, optional=rng.random() < 0.2))
            outputs[name] = "optional " * part.gives[-1].optional + "streamed " * bool(part.pieces) + type_name
        if part.gate:
            outputs["passed"] = "json"
        signature = {"inputs": inputs, "outputs": outputs, "parameters": {"gain": "integer"}}
        self.settings[part.name] = {"function": "made.up", "signature": signature, "gate": part.gate}

    def _candidates_for_main_outputs(self):
        candidates = {}
        for name, type_name in MAIN_OUTPUTS.items():
            for given in self._given():
                if given.type == type_name and not given.optional and self.part_of[given.stage].sort != "transcribe":
                    candidates.setdefault(name, []).append(given)
        return candidates

    def _choose_outputs(self):
        rng = self._rng
        candidates = self._candidates_for_main_outputs()
        names = rng.sample(list(candidates), rng.randint(1, len(candidates)))
        outputs = {name: rng.choice(candidates[name]) for name in names}
        for given in reversed(self._given()):
            running = self.needed_for([*self.gates, *(each.stage for each in outputs.values())])
            if given.type != "messages" and (given.stage not in running or rng.random() < 0.15):
                outputs[f"{given.stage}_{given.name}"] = given
        return outputs
