import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.config.params import ImageParams, TextParams
from omni_backend.errors import Code, RequestError
from tests.support.queries import parser_for


def parse(kind=TextParams, own="{}", decoupled=False, **tensors):
    tensors = {"text_input": b"hi"} | tensors
    lists = {k: v if isinstance(v, list) else [v] for k, v in tensors.items() if v is not None}
    return parser_for(kind, decoupled).parse(lists, own)


def test_numbers_and_booleans_may_come_as_strings():
    params = parse(
        sampling_parameters=b'{"max_tokens": "1e2", "top_p": "0.5", "ignore_eos": "false", "seed": null}'
    ).params
    assert params == TextParams(max_tokens=100, top_p=0.5, ignore_eos=False)


def test_the_tensor_wins_over_the_requests_own_parameters_and_neither_is_ignored():
    query = parse(
        own='{"seed": 1, "top_k": 5, "triton_enable_empty_final_response": true}', sampling_parameters=b'{"seed": 2}'
    )
    assert (query.seed, query.params.top_k) == (2, 5)


def test_only_the_decoupled_model_streams_and_it_does_unless_told_not_to():
    assert (parse().stream, parse().echo) == (False, True)
    assert (parse(decoupled=True).stream, parse(decoupled=True).echo) == (True, False)
    assert not parse(decoupled=True, stream=False).stream
    assert not parse(decoupled=True, own='{"stream": "false"}').stream


def test_an_image_may_have_a_data_prefix_and_line_breaks():
    assert parse(ImageParams, image=b"data:image/png;base64," + base64.encodebytes(b"x" * 99)).images == (b"x" * 99,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampling_parameters": b"[1]"}, "sampling_parameters: must be a JSON object"),
        ({"sampling_parameters": b"[" * 100_000}, "sampling_parameters: is not valid JSON"),
        ({"sampling_parameters": b'{"n": 1, "n": 2}'}, "'n' is given twice"),
        ({"own": '{"n": true}'}, "n: must be an integer"),
        ({"own": '{"n": 1.5}'}, "n: must be an integer"),
        ({"own": '{"temperature": "inf"}'}, "temperature: must be a number"),
        ({"own": '{"timeout": 0}'}, "timeout: must be a number above 0"),
        ({"own": '{"stop": ["\\ud800"]}'}, "stop: is not valid Unicode"),
        ({"own": '{"stop": ""}'}, "stop: .* none of them empty"),
        ({"own": '{"min_tokens": 17}'}, "min_tokens: 17 is more than max_tokens"),
        ({"own": '{"lora": {"path": "/x"}}'}, "lora: must be a string"),
        ({"own": '{"transfer_id": "x"}'}, "transfer_id: unknown name"),
        ({"own": '{"a\\nb": 1}'}, r"^'a\\nb': unknown name"),
        ({"stream": True}, "stream: this model gives one response"),
        ({"decoupled": True, "exclude_input_in_output": False}, "exclude_input_in_output: cannot be false"),
        ({"text_input": None}, "text_input: is required"),
        ({"messages": b"[]"}, "text_input: give it or messages, not both"),
        (
            {"text_input": None, "messages": b'[{"role": "user", "content": 1}]'},
            r"messages\[0\].content: must be a string",
        ),
        ({"image": [b""] * 9}, "image: there are 9"),
        ({"image": b"http://example.com/a.png"}, "URLs and paths are not accepted"),
        ({"kind": ImageParams, "own": '{"think": true, "recaption": true}'}, "recaption: give it or think"),
        ({"kind": ImageParams, "own": '{"temperature": 1}'}, "temperature: has no effect without think"),
        ({"kind": ImageParams, "own": '{"modalities": "text", "width": 64}'}, "width: has no effect with text alone"),
        ({"kind": ImageParams, "own": '{"preview_every": 1}'}, "preview_every: previews need a streamed request"),
    ],
    ids=range(24),
)
def test_bad_input_names_field_and_cause(arguments, message):
    with pytest.raises(RequestError, match=message) as error:
        parse(**arguments)
    assert error.value.code is Code.INVALID_ARG


VALUES = st.recursive(st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=3)


@given(st.sampled_from([TextParams, ImageParams]), st.data())
def test_any_json_is_parsed_into_something_that_can_be_sent_or_else_refused(kind, data):
    import msgspec

    values = data.draw(st.dictionaries(st.sampled_from(kind.__struct_fields__), VALUES, max_size=2))
    try:
        query = parse(kind, json.dumps(values), decoupled=True)
    except RequestError as error:
        assert error.message.partition(":")[0] in values
    else:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(query), type=type(query)) == query
