"""Administrative parameters become messages of their own, and errors keep their details on the way to the client."""

import json
import pickle

import msgspec
import pytest

from omni_backend.config.params import ImageParams, SpeechParams, TextParams, VideoParams
from omni_backend.config.query import (
    Describe,
    ListInputs,
    ListVoices,
    LoadAdapter,
    Tokenize,
    UnloadAdapter,
    Validate,
)
from omni_backend.errors import ErrorDetails, Reason, RequestError, too_long, unavailable
from omni_backend.messages import Event, Failed
from omni_backend.pipeline.request_handler import outcome_of
from tests.support.queries import parser_for


def parse(kind, defaults=None, **parameters):
    overrides = [f"default_sampling_params={json.dumps(defaults or {})}"]
    return parser_for(kind, overrides=overrides).parse({"text_input": [b"hi"]}, json.dumps(parameters))


@pytest.mark.parametrize("defaults", [None, {"seed": 1}])
@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (TextParams, "tokenize", Tokenize()),
        (SpeechParams, "list_voices", ListVoices()),
        (ImageParams, "list_inputs", ListInputs()),
        (VideoParams, "validate_only", Validate()),
    ],
)
def test_a_flag_for_the_stages_becomes_a_message_in_the_query(kind, name, message, defaults):
    assert parse(kind, defaults, **{name: "true"}).admin == message
    assert parse(kind, defaults, **{name: False}).admin is None


def test_flags_for_the_public_model_become_messages_without_a_query():
    assert parse(TextParams, describe=True) == Describe()
    assert parse(TextParams, describe=True, unload_lora=True, lora="mine") == UnloadAdapter("mine")


def test_loading_an_adapter_keeps_the_query_that_tries_it():
    message = parse(TextParams, load_lora="folder", lora="mine", max_tokens=1, seed=3)
    assert message == LoadAdapter("folder", parse(TextParams, lora="mine", max_tokens=1, seed=3))


@pytest.mark.parametrize(
    ("kind", "parameters", "field"),
    [
        (ImageParams, {"validate_only": True}, "validate_only"),
        (TextParams, {"list_voices": True}, "list_voices"),
        (SpeechParams, {"tokenize": True, "verbatim": True}, "tokenize"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_with_its_field(kind, parameters, field):
    with pytest.raises(RequestError) as refusal:
        parse(kind, **parameters)
    assert refusal.value.details == ErrorDetails(field=field)


def test_details_survive_the_way_from_a_worker_to_a_public_model():
    from_worker = pickle.loads(pickle.dumps(too_long("text_input", "has 9 tokens", max_model_len=8)))
    event = msgspec.msgpack.decode(msgspec.msgpack.encode(Failed.of("id", from_worker)), type=Event)
    assert str(event.error) == "text_input: has 9 tokens"
    assert event.error.details == ErrorDetails("text_input", Reason.CONTEXT_LENGTH_EXCEEDED, max_model_len=8)


def test_overload_is_told_by_the_reason_and_not_by_the_words():
    assert outcome_of(unavailable("any words", Reason.QUEUE_FULL)) == "overloaded"
    assert outcome_of(unavailable("any words", Reason.SESSIONS_FULL)) == "overloaded"
    assert outcome_of(unavailable("the queue is full")) == "error"
