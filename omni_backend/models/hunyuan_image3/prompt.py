"""The template. The unguided row is the guided one with <cfg> for each token of the prompt and of the thought."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omni_backend.config.params import ImageParams
from omni_backend.errors import StartError, invalid
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.models.hunyuan_image3.settings import RATIOS, SQUARE, Settings
from omni_backend.models.hunyuan_image3.vision import Reference
from omni_backend.runners.autoregressive import TextGenerator

TIME = b"time"  # the digest of the token before a reference image, which does not see that image
_NAMED = ("cfg", "boi", "eoi", "img", "timestep", "joint_img_sep", "think", "recaption", "/recaption", "/answer")


@dataclass(frozen=True)
class Rows:
    guided: tuple[int, ...]
    unguided: tuple[int, ...]
    spans: tuple[Span, ...] = ()

    def plus(self, tokens: Sequence[int], unguided: Sequence[int] | None = None, spans: Sequence[Span] = ()) -> "Rows":
        return Rows((*self.guided, *tokens), (*self.unguided, *(unguided or tokens)), (*self.spans, *spans))

    def specs(self, salt: str) -> tuple[SequenceSpec, ...]:
        return tuple(SequenceSpec(tokens, self.spans, salt) for tokens in (self.guided, self.unguided))


class Template:
    def __init__(self, folder: Path, settings: Settings, text_generator: TextGenerator) -> None:
        self._text_generator = text_generator
        self._tokenizer = text_generator.tokenizer
        self._chat = settings.generation["sequence_template"] == "instruct"
        self._system = settings.generation["use_system_prompt"]
        self._system_prompts = _strings_in(folder / "system_prompt.py")
        self.ids = {name: self._id(name) for name in _NAMED}
        self._opening = self.ids["boi"], self._id(f"img_size_{settings.side}")
        self._ratios = [self._id(f"img_ratio_{ratio}") for ratio in range(RATIOS)]
        self.ends = self.ids["/recaption"], self.ids["/answer"], self._tokenizer.eos_token_id

    def question(self, prompt: str, params: ImageParams, images: Sequence[Reference]) -> Rows:
        """All before the answer."""
        seqs = Rows((), ()).plus([self._tokenizer.bos_token_id])
        ids = self.ids
        if system := self._system_prompt(params):
            seqs = seqs.plus(self._encode(system) + self._scaffold("\n\n"))
        seqs = seqs.plus(self._scaffold("User: "))
        for image in images:
            seqs = seqs.plus([*self._opening, self._ratios[image.ratio]])
            tokens = [ids["timestep"]]
            tokens += [ids["img"]] * image.cells
            tokens.append(ids["joint_img_sep"])
            tokens += [ids["img"]] * len(image.patches)
            start = len(seqs.guided)
            spans = Span(start, start + 1, TIME), Span(start + 1, start + len(tokens), image.digest)
            seqs = seqs.plus([*tokens, ids["eoi"]], spans=spans)
        seqs = self._guiding(seqs, self._text_generator.control_tokens.escape(prompt))
        return seqs.plus(self._scaffold("\n\n") + self._scaffold("Assistant: "))

    def thought(self, seqs: Rows, written: Sequence[int]) -> Rows:
        """`written` starts with its tag. The reference reads its text anew, and keeps closed tags in both rows."""
        text = self._tokenizer.backend_tokenizer.decode(
            written[:-1] if written[-1] == self._tokenizer.eos_token_id else written, skip_special_tokens=False
        )
        if self._tokenizer.clean_up_tokenization_spaces:
            text = self._tokenizer.clean_up_tokenization(text)
        if "<think>" in text:  # it drops all from a second closing tag on
            text = "</think>".join(text.split("</think>")[:2])
        before, *parts = re.split(r"<(think|recaption)>(.*?)</\1>", text, flags=re.DOTALL)
        seqs = self._guiding(seqs, before)
        for tag, inside, after in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            seqs = self._guiding(seqs.plus([self.ids[tag]]), inside)
            seqs = self._guiding(seqs.plus(self._encode(f"</{tag}>")), after)
        return seqs

    def answer(self, seqs: Rows, ratio: int | None) -> Rows:
        """Up to the image, or up to its ratio."""
        tokens = [*self._scaffold("<answer>"), *self._opening]
        if ratio is not None:
            tokens.append(self._ratios[ratio])
        return seqs.plus(tokens)

    def ratio_of(self, token: int) -> int:
        return self._ratios.index(token) if token in self._ratios else SQUARE

    def _system_prompt(self, params: ImageParams) -> str:
        if params.system_prompt is not None or self._system in ("None", "custom"):
            return params.system_prompt or ""
        if params.think:
            fitting = "en_think_recaption"
        elif params.recaption:
            fitting = "en_recaption"
        else:
            fitting = "en_vanilla"
        name = f"t2i_system_prompt_{fitting if self._system == 'dynamic' else self._system}"
        if (text := self._system_prompts.get(name)) is None:
            raise invalid("system_prompt", f"is required, as the checkpoint has no system_prompt.py with {name}")
        return text.strip("\n") if self._system == "dynamic" and not params.writes else text

    def _guiding(self, seqs: Rows, text: str) -> Rows:
        tokens = self._encode(text)
        return seqs.plus(tokens, [self.ids["cfg"]] * len(tokens))

    def _scaffold(self, text: str) -> list[int]:
        return self._encode(text) if self._chat else []

    def _encode(self, text: str) -> list[int]:
        return self._text_generator.encode(text, add_special_tokens=False)

    def _id(self, name: str) -> int:
        if (token := self._tokenizer.backend_tokenizer.token_to_id(f"<{name}>")) is None:
            raise StartError(f"model: its tokenizer lacks <{name}>")
        return int(token)


def _strings_in(path: Path) -> dict[str, str]:
    """The string constants of a module, which is parsed and not run."""
    if not path.is_file():
        return {}
    found = {}
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                found[name] = text
    return found
