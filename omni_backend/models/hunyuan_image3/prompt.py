"""HunyuanImage-3's prompt template."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omni_backend.config.params import ImageParams
from omni_backend.errors import StartError, invalid
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.models.hunyuan_image3.settings import NUM_RATIOS, SQUARE_RATIO, Settings
from omni_backend.models.hunyuan_image3.vision import ReferenceImage
from omni_backend.runners.autoregressive import TextGenerator

# The time token before a reference image does not attend to that image, so it is a span of its own, with this digest.
TIME_DIGEST = b"time"
_SPECIAL_TOKENS = (
    "cfg",
    "boi",
    "eoi",
    "img",
    "timestep",
    "joint_img_sep",
    "think",
    "recaption",
    "/recaption",
    "/answer",
)


@dataclass(frozen=True)
class SequencePair:
    """Holds the two sequences of classifier-free guidance.

    The unconditional one has <cfg> in place of each token of the user's prompt and of the reasoning.
    """

    conditional: tuple[int, ...] = ()
    unconditional: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()

    def extended(
        self, tokens: Sequence[int], unconditional: Sequence[int] | None = None, spans: Sequence[Span] = ()
    ) -> "SequencePair":
        """Appends the tokens to both sequences, unless the unconditional one is given its own."""
        return SequencePair(
            conditional=(*self.conditional, *tokens),
            unconditional=(*self.unconditional, *(unconditional or tokens)),
            spans=(*self.spans, *spans),
        )

    def specs(self, salt: str) -> tuple[SequenceSpec, SequenceSpec]:
        return SequenceSpec(self.conditional, self.spans, salt), SequenceSpec(self.unconditional, self.spans, salt)


class Template:
    def __init__(self, folder: Path, settings: Settings, text_generator: TextGenerator) -> None:
        self._text_generator = text_generator
        self._tokenizer = text_generator.tokenizer
        self._is_chat = settings.generation["sequence_template"] == "instruct"
        self._system_prompt_kind = settings.generation["use_system_prompt"]
        self._system_prompts = _string_constants(folder / "system_prompt.py")
        self.token_ids = {name: self._token_id(name) for name in _SPECIAL_TOKENS}
        self._image_opening = (self.token_ids["boi"], self._token_id(f"img_size_{settings.side}"))
        self._ratio_tokens = [self._token_id(f"img_ratio_{ratio}") for ratio in range(NUM_RATIOS)]
        self.stop_tokens = (self.token_ids["/recaption"], self.token_ids["/answer"], self._tokenizer.eos_token_id)

    def question(self, prompt: str, params: ImageParams, images: Sequence[ReferenceImage]) -> SequencePair:
        """Returns all that comes before the model's answer."""
        seqs = SequencePair().extended([self._tokenizer.bos_token_id])
        system_prompt = self._system_prompt(params)
        if system_prompt:
            seqs = seqs.extended(self._encode(system_prompt) + self._chat_markup("\n\n"))
        seqs = seqs.extended(self._chat_markup("User: "))
        for image in images:
            seqs = self._with_image(seqs, image)
        seqs = self._with_condition(seqs, self._text_generator.control_tokens.escape(prompt))
        return seqs.extended(self._chat_markup("\n\n") + self._chat_markup("Assistant: "))

    def with_reasoning(self, seqs: SequencePair, generated: Sequence[int]) -> SequencePair:
        """Appends generated text, which starts with its opening tag.

        As in the reference, the text is tokenized anew, and both sequences keep the tags that have been closed.
        """
        if generated[-1] == self._tokenizer.eos_token_id:
            generated = generated[:-1]
        text = self._tokenizer.backend_tokenizer.decode(generated, skip_special_tokens=False)
        if self._tokenizer.clean_up_tokenization_spaces:
            text = self._tokenizer.clean_up_tokenization(text)
        if "<think>" in text:  # The reference drops all from a second closing tag on.
            text = "</think>".join(text.split("</think>")[:2])
        before, *parts = re.split(r"<(think|recaption)>(.*?)</\1>", text, flags=re.DOTALL)
        seqs = self._with_condition(seqs, before)
        for tag, inside, after in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            seqs = seqs.extended([self.token_ids[tag]])
            seqs = self._with_condition(seqs, inside)
            seqs = seqs.extended(self._encode(f"</{tag}>"))
            seqs = self._with_condition(seqs, after)
        return seqs

    def with_image_opening(self, seqs: SequencePair, ratio: int | None) -> SequencePair:
        """Appends the tokens before the generated image. Without a ratio, they end where the model chooses one."""
        tokens = [*self._chat_markup("<answer>"), *self._image_opening]
        if ratio is not None:
            tokens.append(self._ratio_tokens[ratio])
        return seqs.extended(tokens)

    def ratio_of(self, token: int) -> int:
        return self._ratio_tokens.index(token) if token in self._ratio_tokens else SQUARE_RATIO

    def _with_image(self, seqs: SequencePair, image: ReferenceImage) -> SequencePair:
        ids = self.token_ids
        seqs = seqs.extended([*self._image_opening, self._ratio_tokens[image.resized.ratio]])
        tokens = [ids["timestep"]]
        tokens += [ids["img"]] * image.latent_tokens
        tokens.append(ids["joint_img_sep"])
        tokens += [ids["img"]] * image.patch_tokens
        start = len(seqs.conditional)
        spans = [Span(start, start + 1, TIME_DIGEST), Span(start + 1, start + len(tokens), image.digest)]
        return seqs.extended([*tokens, ids["eoi"]], spans=spans)

    def _with_condition(self, seqs: SequencePair, text: str) -> SequencePair:
        tokens = self._encode(text)
        return seqs.extended(tokens, unconditional=[self.token_ids["cfg"]] * len(tokens))

    def _system_prompt(self, params: ImageParams) -> str:
        kind = self._system_prompt_kind
        if params.system_prompt is not None or kind in ("None", "custom"):
            return params.system_prompt or ""
        is_dynamic = kind == "dynamic"
        name = f"t2i_system_prompt_{_dynamic_kind(params) if is_dynamic else kind}"
        if name not in self._system_prompts:
            raise invalid("system_prompt", f"is required, as the checkpoint has no system_prompt.py with {name}")
        text = self._system_prompts[name]
        return text.strip("\n") if is_dynamic and not params.writes else text

    def _chat_markup(self, text: str) -> list[int]:
        return self._encode(text) if self._is_chat else []

    def _encode(self, text: str) -> list[int]:
        return self._text_generator.encode(text, add_special_tokens=False)

    def _token_id(self, name: str) -> int:
        token = self._tokenizer.backend_tokenizer.token_to_id(f"<{name}>")
        if token is None:
            raise StartError(f"model: its tokenizer lacks <{name}>")
        return int(token)


def _dynamic_kind(params: ImageParams) -> str:
    """Returns the kind of system prompt that suits a request."""
    if params.think:
        return "en_think_recaption"
    if params.recaption:
        return "en_recaption"
    return "en_vanilla"


def _string_constants(path: Path) -> dict[str, str]:
    """Returns the string constants of a Python module, which is parsed and not run."""
    if not path.is_file():
        return {}
    constants = {}
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text))):
                constants[name] = text
    return constants
