"""Generates text with gpt-oss, and keeps its reasoning out of a chat's answer.

In its chat format, harmony, the model reasons in the channel `analysis`, and then answers in the channel `final`.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.params import TextParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_causal_config
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.models.gpt_oss.model import GptOssForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.autoregressive import GenerationState
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.text_runner import TextRunner
from omni_backend.sampling.grammar import demands_form
from omni_backend.text.detokenizer import Detokenizer

ANALYSIS_HEADER = "<|channel|>analysis<|message|>"
CHANNEL = "<|channel|>"
FINAL_HEADER = f"{CHANNEL}final<|message|>"
ANALYSIS_END = f"<|end|><|start|>assistant{FINAL_HEADER}"


class HarmonyRunner(TextRunner):
    def __init__(
        self, checkpoint: Checkpoint, model_runner: ModelRunner[CausalLM], role: Role, config: StageConfig
    ) -> None:
        super().__init__(checkpoint, model_runner, role, config)
        self._uses_harmony = "<|channel|>" in str(self.tokenizer.chat_template)
        if self._uses_harmony:
            self.template.thought_marks = (ANALYSIS_HEADER, ANALYSIS_END)

    def chat_tokens(
        self, messages: Sequence[Message], params: TextParams, mark_media: Callable[[Message], Message] | None = None
    ) -> list[int]:
        tokens = super().chat_tokens(messages, params, mark_media)
        starts_answer = params.add_generation_prompt and not params.continue_final_message
        # A grammar cannot let the model switch channels, so structured output and forced tool calls start in `final`.
        if self._uses_harmony and starts_answer and demands_form(params):
            tokens += self.encode(FINAL_HEADER, add_special_tokens=False)
        return tokens

    def start(self, add: Add, params: TextParams, prompt: Sequence[int], writes: bool = True) -> GenerationState:
        # The channel headers are special tokens, which decode to no text.
        # Unless the reasoning is separated, nothing would show where it ends and the answer begins.
        if self._uses_harmony and add.query.chat:
            params = replace(params, separate_reasoning=True)
        return super().start(add, params, prompt, writes)

    def detokenizer(self, params: TextParams, before: Sequence[int], marks: Sequence[str] = ()) -> Detokenizer:
        if ANALYSIS_HEADER not in marks:
            return super().detokenizer(params, before, marks)
        decode = self.vocabulary.decoder([*marks, *params.stop])
        if not params.skip_special_tokens:
            decode = self.vocabulary.whole_text
        return _WithoutFinalHeader(decode, before, params.stop, params.include_stop_str_in_output)


class _WithoutFinalHeader(Detokenizer):
    """Removes `FINAL_HEADER` from the start of the output, where it appears if the model answers without reasoning."""

    # Output is held back here while it is a prefix of `FINAL_HEADER`. After that, this is None.
    _held_text: str | None = ""

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        text = super().push(token, last, may_stop)
        if self._held_text is None:
            return text
        self._held_text += text
        # An answer such as "<" is text. It is a header only from the special token on, even if it is cut off there.
        is_whole_answer = last and not self._held_text.startswith(CHANNEL)
        if FINAL_HEADER.startswith(self._held_text) and not is_whole_answer:
            return ""
        text = self._held_text.removeprefix(FINAL_HEADER)
        self._held_text = None
        return text


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> HarmonyRunner:
    model_config = read_causal_config(checkpoint)
    weights = open_weights(checkpoint, placement, fp8=True, own_format="mxfp4")
    model: CausalLM = GptOssForCausalLM(model_config, weights, placement, "model", has_head=not role.produces)
    adapters = peft_adapters(checkpoint, weights, adaptable=rf"model\.{model.adaptable}")
    return HarmonyRunner(checkpoint, ModelRunner(model, adapters), role, config)
