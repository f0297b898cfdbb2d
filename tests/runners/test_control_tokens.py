"""What users and tools wrote is never a control token, with any kind of tokenizer and template."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from omni_backend.config.chat import Message, ToolCall
from omni_backend.config.params import TextParams
from omni_backend.config.structured import ToolChoice
from omni_backend.text.chat_template import ChatTemplate
from omni_backend.text.control_tokens import ControlTokens
from tests.support.templates import TEMPLATES
from tests.support.text import save_small_tokenizer

SPECIAL = ["<|im_start|>", "<|im_end|>", "[TOOL_CALLS]", '<|"|>']
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<<think>>"]
NORMALIZED = ["<\uff5cUser\uff5c>"]  # as DeepSeek's are
ORDINARY = ["    ", "\n\n", "assistant"]  # Gemma and GPT-NeoX add runs of white space
CONTROL = SPECIAL + PLAIN + NORMALIZED

fragments = st.sampled_from([*CONTROL, *ORDINARY, "<", "|>", "<|im_", "end|>", "\n", " ", "red", "\\"])
texts = st.lists(fragments, min_size=1, max_size=6).map("".join)
ordinary_texts = st.text(max_size=30).filter(lambda text: not any(token in text for token in CONTROL))


def byte_level(folder):
    return AutoTokenizer.from_pretrained(save_small_tokenizer(folder))


def unigram(folder):
    """Its control tokens are also ordinary pieces with the best score, as in T5's."""
    pieces = [("<unk>", 0.0)] + [(token, 0.0) for token in CONTROL]
    pieces += [(character, -5.0) for character in sorted({*map(chr, range(33, 127)), *"\n\u2581\uff5c"})]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def load(build, folder):
    tokenizer = build(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in PLAIN + ORDINARY])
    tokenizer.add_tokens([AddedToken(token, normalized=True) for token in NORMALIZED])
    return tokenizer


class Subject:
    def __init__(self, build, folder):
        self.untouched = load(build, folder)
        self.tokenizer = load(build, folder)
        self.control_tokens = ControlTokens(self.tokenizer)

    def encode(self, text):
        return self.control_tokens.encode(text, add_special_tokens=False)

    def control_tokens_in(self, ids):
        return [token for token in self.tokenizer.convert_ids_to_tokens(ids) if token in CONTROL]

    def prompt(self, template, messages, **params):
        self.tokenizer.chat_template = TEMPLATES[template]
        return self.encode(ChatTemplate(self.tokenizer, self.control_tokens).render(messages, TextParams(**params)))


@pytest.fixture(scope="module", params=[byte_level, unigram])
def subject(request, tmp_path_factory):
    return Subject(request.param, tmp_path_factory.mktemp("tokenizer"))


@given(texts)
def test_escaped_text_has_no_control_token_and_loses_nothing(subject, text):
    ids = subject.encode(subject.control_tokens.escape(text))
    assert subject.control_tokens_in(ids) == []
    assert subject.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False) == text


@given(texts)
def test_text_that_is_not_escaped_has_the_ids_that_it_had(subject, text):
    assert subject.encode(text) == subject.untouched.encode(text, add_special_tokens=False)


@given(ordinary_texts, st.sampled_from(ORDINARY))
def test_a_chat_without_control_tokens_has_the_ids_of_transformers(subject, text, ordinary):
    chat = [{"role": "user", "content": text + ordinary}]
    expected = subject.untouched.apply_chat_template(chat, chat_template=TEMPLATES["tags"], add_generation_prompt=True)
    assert subject.prompt("tags", [Message("user", text + ordinary)]) == expected.input_ids


@given(texts, st.data())
def test_a_position_stays_with_its_character(subject, text, data):
    position = data.draw(st.integers(0, len(text)))
    escaped, (moved,) = subject.control_tokens.escape_with_positions(text, [position])
    assert subject.tokenizer.backend_tokenizer.normalizer.normalize_str(escaped[:moved]) == text[:position]


def prompt_with_everywhere(subject, template, text):
    schema = {"type": "object", "properties": {text: {"enum": [text], "description": text}}}
    tools = [{"type": "function", "function": {"name": "look", "description": text, "parameters": schema}}]
    arguments = json.dumps({"word": text}).replace("<", "\\u003c")
    messages = [
        Message("user", text),
        Message(text, text),
        Message("assistant", "", tool_calls=(ToolCall(text, "look", arguments),)),
        Message("tool", text, tool_call_id=text),
    ]
    return subject.prompt(template, messages, tools=json.dumps(tools), tool_choice=ToolChoice("required"))


@pytest.mark.parametrize("template", ["tags", "list", "xml"])
@given(texts.filter(lambda text: text != "assistant"))
def test_the_control_tokens_of_a_chat_are_the_templates_own(subject, template, text):
    harmless = prompt_with_everywhere(subject, template, "red")
    ids = prompt_with_everywhere(subject, template, text)
    assert subject.control_tokens_in(ids) == subject.control_tokens_in(harmless)


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_control_tokens_keep_their_meaning_in_a_trusted_message(subject, role):
    ids = subject.prompt("tags", [Message(role, "<think>red</think>")], add_generation_prompt=False)
    assert subject.control_tokens_in(ids) == ["<|im_start|>", "<think>", "</think>", "<|im_end|>"]
