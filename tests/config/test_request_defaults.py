"""The setting default_sampling_params, from the file to the parameters that a stage gets."""

import json

import pytest

from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.errors import StartError
from tests.support.queries import parser_of

CHAT = {"messages": [b'[{"role": "user", "content": "hi"}]']}
PROMPT = {"text_input": [b"hi"]}


def pipeline_with(kind, defaults):
    return load_pipeline(kind, None, [f"default_sampling_params={defaults}"])


def ask(pipeline, tensors=PROMPT, **own):
    return parser_of(pipeline).parse(tensors, json.dumps(own))


def test_a_request_overrides_a_stage_and_a_stage_overrides_the_top(tmp_path):
    file = tmp_path / "p.yaml"
    file.write_text("""
        default_sampling_params: {max_tokens: 30, temperature: 0, top_k: 7, stop: [no, 012], stop_token_ids: [5]}
        stages:
          rewrite:
            role: generate
            default_sampling_params:
              max_tokens: 60
              structured_outputs: {json: {type: string, maxLength: 9, enum: ["no", 2024-01-01, 012]}}
    """)
    overrides = ["default_sampling_params.chat_template_kwargs.enable_thinking=False"]
    pipeline = load_pipeline(str(file), None, overrides)
    query = ask(pipeline, CHAT, top_k=3, temperature=None, chat_template_kwargs={"day": 1})

    params = query.params
    assert (params.max_tokens, params.temperature, params.top_k) == (60, 0, 3)
    assert (params.stop, params.stop_token_ids) == (("no", "012"), (5,))
    assert json.loads(params.form.source) == {"type": "string", "maxLength": 9, "enum": ["no", "2024-01-01", "012"]}
    assert json.loads(params.chat_template_kwargs) == {"enable_thinking": False, "day": 1}
    assert query.given == ("temperature", "top_k")  # so the checkpoint's own do not replace them

    file.write_text(dump_pipeline(pipeline))
    assert load_pipeline(str(file)) == pipeline


@pytest.mark.parametrize(
    ("own", "max_tokens", "fitted"), [({}, 60, True), (UNLIMITED, 60, True), ({"max_tokens": 90}, 90, False)]
)
def test_a_default_length_replaces_no_limit_and_shrinks_to_fit(own, max_tokens, fitted):
    params = ask(pipeline_with("text", "{max_tokens: 60}"), **own).params
    assert (params.max_tokens, params.fit_max_tokens) == (max_tokens, fitted)


@pytest.mark.parametrize(
    ("kind", "defaults", "own", "name", "value"),
    [
        ("text", "{min_tokens: 20}", {"max_tokens": 5}, "min_tokens", 5),
        ("text", "{truncation: auto}", {}, "truncation", "disabled"),
        (
            "text",
            "{response_format: {type: json_object}}",
            {"structured_outputs": {"regex": "a"}},
            "response_format",
            None,
        ),
        ("image", "{temperature: 0.5}", {}, "temperature", None),
        ("image", "{temperature: 0.5, think: true}", {}, "temperature", 0.5),
        ("image", "{think: true}", {"recaption": True}, "think", False),
        ("image", "{num_inference_steps: 4}", {"modalities": "text"}, "num_inference_steps", None),
        ("image", "{strength: 0.5, lora_scale: 2}", {}, "strength", None),
        ("video", "{num_frames: 9}", {"seconds": 2}, "num_frames", None),
        ("speech", "{transcription_prompt: Names, truncation: auto, speed: 2}", {"verbatim": True}, "speed", 2),
    ],
)
def test_a_default_that_does_not_suit_a_request_does_not_get_it_refused(kind, defaults, own, name, value):
    assert getattr(ask(pipeline_with(kind, defaults), **own).params, name) == value


@pytest.mark.parametrize(
    ("kind", "defaults", "message"),
    [
        ("text", "{max_token: 5}", r"default_sampling_params.max_token: .* did you mean max_tokens\? \(--set\)"),
        ("text", "{height: 64}", "height: unknown name"),
        ("image", "{num_inference_steps: 0}", "num_inference_steps: must be an integer from 1"),
        ("text", "{unload_lora: true}", "unload_lora: can have no default"),
        ("text", "{min_tokens: 9, max_tokens: 5}", "default_sampling_params.min_tokens: 9 is more than max_tokens"),
        ("video", "{seconds: 1, num_frames: 5}", "num_frames: give it or seconds"),
        ("text", "{lora: absent}", "lora: lora_modules has no adapter 'absent'"),
        ("text", "{chat_template_kwargs: {enable_thinking: no}}", "no could be a word or a boolean"),
        ("text", "{chat_template_kwargs: &a {b: *a}}", "is not valid YAML"),
        ("text", "5", "default_sampling_params: must be a mapping"),
    ],
)
def test_bad_defaults_are_refused_at_start(kind, defaults, message):
    with pytest.raises(StartError, match=message):
        pipeline_with(kind, defaults)


def test_stages_that_disagree_are_refused():
    overrides = ["stages.prefill.default_sampling_params.top_k=1", "stages.decode.default_sampling_params.top_k=2"]
    with pytest.raises(StartError, match="stages.decode.default_sampling_params.top_k: another stage has another"):
        load_pipeline("text-split", None, overrides)
