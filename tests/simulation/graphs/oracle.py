"""Evaluates a blueprint for one request, stage after stage, without the flow, the routes or the router.

Here a text is a string, JSON is its source, audio is its samples, and an image or a tensor is its bytes.
"""

import zlib

from omni_backend.config.params import ImageParams, SpeechParams, TextParams
from omni_backend.config.query import Query
from tests.simulation.graphs.blueprint import DIFFUSION_MODELS, REQUEST
from tests.simulation.model import expected, talker_codes

# What the fake stages compute. Each result depends on all that the stage is meant to see.


def digest(*seen):
    """Returns five digits."""
    return f"{zlib.crc32(repr(seen).encode()) % 100_000:05}"


def model_prompt(stage, history, text, images):
    return digest(stage, tuple(history), text, tuple(images))


def sounds_of(text):
    """Returns one sample for each digit."""
    return [b"%d" % (int(digit) % 9 + 1) * 2 for digit in text]


def function_pieces(part, key, index, inputs, gain, draw):
    """Returns the outputs in each piece. `draw` is the random number of this call."""
    pieces = []
    for number in range(part.pieces - int(draw * part.pieces) or 1):
        piece = {}
        for given in part.gives:
            if given.optional and int(digest(key, index, str(given))) % 2:
                continue
            digits = digest(str(given), number, sorted(inputs.items()), gain, draw)[-2:]
            piece[given.name] = {"text": digits, "json": f"1{digits}"}.get(given.type, digits.encode())
        pieces.append(piece)
    return pieces


class Oracle:
    def __init__(self, blueprint, graph):
        """Of the `graph` it reads only the outputs, since that may add a transcript and a spoken text."""
        self.blueprint = blueprint
        by_source = {(given.stage, given.name): given for part in blueprint.parts for given in part.gives}
        self.outputs = {name: by_source[source] for name, source in graph.outputs.items()}
        assert blueprint.outputs.items() <= self.outputs.items()
        assert self.outputs.keys() - blueprint.outputs.keys() <= {"transcript", "text_output"}
        self.main_outputs = set(graph.main_outputs)
        for_main_outputs = blueprint.needed_for(self.outputs[name].stage for name in self.main_outputs)
        # A request cannot steer these stages.
        self.checking = (blueprint.needed_for(blueprint.gates) - for_main_outputs).union(blueprint.gates)

    def wanted(self, request):
        return {name: self.outputs[name] for name in request.outputs or self.outputs}

    def needed(self, request):
        stages = [given.stage for given in self.wanted(request).values()]
        return self.blueprint.needed_for([*stages, *self.blueprint.gates])

    def skipped(self, request):
        """Returns the stages that would transcribe the request's audio, if it has none."""
        parts = [part for part in self.blueprint.parts if part.sort == "transcribe"]
        return {part.name for part in parts if part.sources["audio"] == REQUEST["audio"] and not request.audio}

    def evaluate(self, request, index, draws):
        """Returns the wanted outputs that have a value. `draws` has the random number of each function's last call."""
        values = {
            REQUEST["text"]: request.text,
            REQUEST["messages"]: request.history,
            REQUEST["image"]: request.image,
            REQUEST["audio"]: request.audio,
        }
        needed = self.needed(request)
        for part in self.blueprint.parts:
            if part.name in needed:
                inputs = {name: values[given] for name, given in part.sources.items() if values[given] is not None}
                if part.sort == "function":
                    results = self._call(part, request, index, inputs, draws[part.name, index])
                else:
                    results = self._run_model(part, request, index, inputs)
                values |= {given: results.get(given.name) for given in part.gives}
        skipped = self.skipped(request)
        wanted = self.wanted(request).items()
        return {name: values[given] for name, given in wanted if values[given] and given.stage not in skipped}

    def _call(self, part, request, index, inputs, draw):
        gain = None if part.name in self.checking else request.gain
        pieces = function_pieces(part, request.key, index, inputs, gain, draw)
        results = dict(pieces[-1])
        for given in part.gives:
            if given.name in results and given.type in ("text", "audio"):
                empty = "" if given.type == "text" else b""
                results[given.name] = empty.join(piece[given.name] for piece in pieces)
        return results

    def _run_model(self, part, request, index, inputs):
        if part.sort == "transcribe":
            heard = digest(inputs["audio"]) if "audio" in inputs else ""
            typed = request.text if part.sources["audio"] == REQUEST["audio"] else ""
            return {"text": f"{heard}\n{typed}".strip(), "messages": inputs["messages"]}
        text = part.prompt.format(**inputs) if part.prompt else inputs["text"]
        if part.sort == "speak":
            return {"audio": b"".join(sounds_of(text.replace("\n", "")))}
        is_checking = part.name in self.checking
        history = () if is_checking else inputs.get("messages", ())
        prompt = model_prompt(part.name, history, text, [inputs["image"]] if "image" in inputs else [])
        seed = 0 if is_checking else request.seed
        if part.sort in DIFFUSION_MODELS:
            return {"image": expected(Query(ImageParams(), seed, prompt), index)[-1]}
        max_tokens = request.max_tokens.get(part.name, part.max_tokens)
        tokens = expected(Query(TextParams(max_tokens=max_tokens), seed, prompt), index)
        codes = talker_codes([token + 1 for token in tokens], Query(SpeechParams(), seed), index)
        return {"text": "".join(map(str, tokens)), "audio": b"".join(b"%d" % (int(code) + 1) * 2 for code in codes)}
