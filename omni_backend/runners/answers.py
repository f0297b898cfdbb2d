"""Sets up what a request asks of a language model's answer: its grammar, its parser and where it stops."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from omni_backend.config.params import TextParams
from omni_backend.errors import warn
from omni_backend.messages import Add
from omni_backend.runners.autoregressive import GenerationState, TextGenerator
from omni_backend.sampling.grammar import Grammars, demands_form, signatures_of
from omni_backend.text import harmony
from omni_backend.text.answer_parser import AnswerParser
from omni_backend.text.call_format import CallFormat
from omni_backend.text.call_parser import CallParser, CallSyntax
from omni_backend.text.reasoning import ReasoningFormat, ReasoningParser, ThoughtParser
from omni_backend.text.stop_strings import StopStrings


class Answers:
    """Starts each request's generation with the grammar, parser and detokenizer that its parameters need."""

    def __init__(self, generator: TextGenerator) -> None:
        self._generator = generator
        self._grammars = Grammars(generator.tokenizer, generator.size, generator.eos)

    def warm_up(self) -> None:
        with suppress(ValueError):  # such a model still answers every request that needs no grammar
            self._grammars.index_vocabulary()

    def begin(
        self,
        add: Add,
        params: TextParams,
        prompt: Sequence[int],
        max_model_len: int,
        *,
        thought: ReasoningFormat | None,
        calls: CallFormat | None,
    ) -> GenerationState:
        """Returns the state in which a request's generation starts.

        `thought` is the format of the reasoning that may come first, and `calls` that of the tool calls.
        """
        if calls:
            params = self._ending_after_calls(params, calls)
        matcher = self._grammars.guide(params, calls, thought)
        if matcher:
            params = self._ending_with_grammar(params)
        marks = thought.markup if thought else []
        if calls:
            marks += calls.markup
        separates = bool(params.separate_reasoning or calls or matcher or (thought and thought.always_separated))
        reads_calls_in_thought = matcher is None or self._grammars.lets_calls_end_thought(calls, thought)
        parser = None
        raw_stops = params.stop
        if calls or (thought and (separates or add.streams or params.stop)):
            # The parser removes the tags, so a stop string that contains one is matched against the raw text.
            raw_stops = tuple(stop for stop in params.stop if _has_mark(stop, thought, calls))
            text_stops = [stop for stop in params.stop if stop not in raw_stops]
            parser = AnswerParser(
                self._thought_parser(params, thought),
                _call_parser(params, calls),
                StopStrings(text_stops, params.include_stop_str_in_output),
                separates=separates,
                calls_in_thought=reads_calls_in_thought and thought != harmony.REASONING,
            )
        # Some tokenizers put a space before each word, which the first word of an answer should not have.
        new_turn = add.query.chat and params.add_generation_prompt and not params.continue_final_message
        context = () if new_turn and not demands_form(params) else prompt
        kept = [*marks, *params.stop] if parser else []
        detokenizer = self._generator.detokenizer(replace(params, stop=raw_stops), context, kept)
        return self._generator.begin(
            add, params, prompt, max_model_len, detokenizer=detokenizer, parser=parser, guide=matcher
        )

    def _ending_with_grammar(self, params: TextParams) -> TextParams:
        """Resets the parameters that would outlast the grammar, or would end a structured output early."""
        defaults = TextParams()
        names = ["min_tokens", "ignore_eos"]
        if demands_form(params):
            names += ["stop", "stop_token_ids"]
            others = tuple(token for token in params.stop_token_ids if token not in self._generator.eos)
            params = replace(params, stop_token_ids=others)
        for name in names:
            if getattr(params, name) != getattr(defaults, name):
                warn(name, "has no effect, since the answer ends where its grammar does")
        return replace(params, **{name: getattr(defaults, name) for name in names})

    def _ending_after_calls(self, params: TextParams, calls: CallFormat) -> TextParams:
        """Stops at the token that ends an answer with calls. Not every checkpoint lists it among its EOS tokens."""
        token = self._grammars.added_tokens.get(calls.end_token)
        if token is None or token in self._generator.eos or demands_form(params):  # a grammar ends the answer itself
            return params
        return replace(params, stop_token_ids=(*params.stop_token_ids, token))

    def _thought_parser(self, params: TextParams, thought: ReasoningFormat | None) -> ReasoningParser | None:
        if thought is None:
            return None
        if thought == harmony.REASONING:
            return harmony.HarmonyParser()
        if not demands_form(params):
            return ThoughtParser(thought)
        return ThoughtParser(thought, before_form=True, opening_id=self._grammars.lark.first_token(thought.opening))


def _call_parser(params: TextParams, calls: CallFormat | None) -> CallParser | None:
    if calls is None:
        return None
    beside_form = params.form is not None and not params.tool_choice.demands
    if beside_form and not calls.marked:
        return None
    syntax = CallSyntax(calls, signatures_of(params))
    return CallParser(syntax, several=params.parallel_tool_calls, after_text=not beside_form)


def _has_mark(stop: str, thought: ReasoningFormat | None, calls: CallFormat | None) -> bool:
    marks = [mark for mark in (thought.opening, thought.closing) if mark] if thought else []
    if calls and calls.marked:
        marks += calls.opening.split()[:1]
        marks += [word for word in calls.closing.split() if word.startswith("<")]
    return any(mark in stop for mark in marks)
