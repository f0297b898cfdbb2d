"""Checks single decisions of the flow that the simulation's requests do not reach."""

import json

import pytest

from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.signature import Type
from omni_backend.config.values import Files, Json, Text
from omni_backend.errors import RequestError, StartError
from omni_backend.messages import Report, TextOutput, Transcript, Values
from omni_backend.pipeline.flow import Flow
from omni_backend.pipeline.routes import Routes
from tests.support.queries import parser_of

GENERATE = {"role": "generate"}
SPEAK = {"role": "speak"}
TRANSCRIBE = {"role": "transcribe"}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def function(takes, gives, **settings):
    return {"function": "a.b", "signature": {"inputs": {takes: takes}, "outputs": gives}, **settings}


GATE = function("text", {"passed": "json"}, gate=True)
REWRITE = function("text", {"text": "text"})


@pytest.fixture
def start(tmp_path):
    def start(stages, named_outputs=None, chat=None, inputs=(), **parameters):
        (tmp_path / "p.yaml").write_text(json.dumps({"stages": stages, "outputs": named_outputs or {}}, indent=1))
        pipeline = load_pipeline(str(tmp_path / "p.yaml"))
        tensors = {"messages": [json.dumps(chat).encode()]} if chat else {"text_input": [b"Hello"]}
        tensors |= {name: [b"AAAA"] for name in inputs}
        query = parser_of(pipeline, decoupled=True).parse(tensors, json.dumps(parameters))
        return Flow(Routes(graph_of(pipeline)), query)

    return start


@pytest.mark.parametrize("first", [REWRITE, function("text", {"image": "image"})], ids=["prompt", "image"])
def test_a_video_model_does_not_validate_a_request_that_it_would_not_get(start, first):
    video = {"role": "draw", "kind": "video", "model": "some/model"}
    assert start({"gate": GATE, "video": video}, validate_only=True).runs
    with pytest.raises(RequestError, match="validate_only: stage video does not get the request"):
        start({"first": first, "video": video}, validate_only=True)


def finish(flow, *payloads):
    """Ends the oldest run, which has one stage, with these payloads."""
    run = flow.runs.pop(0)
    for payload in payloads:
        flow.on_payload(run, run.stages[0], payload)
    flow.on_stage_finished(run, run.stages[0])


def contents(run):
    return [message.content for message in run.query.messages]


@pytest.mark.parametrize(
    "parameters",
    [{"tools": [{"type": "function", "function": {"name": "say"}}]}, {"logprobs": 0}, {"prompt_logprobs": 1}],
    ids=lambda parameters: next(iter(parameters)),
)
def test_a_checked_answer_has_no_part_that_the_gate_would_not_see(start, parameters):
    with pytest.raises(RequestError, match=f"^{next(iter(parameters))}: a gate checks this pipeline's answer"):
        start({"ar": GENERATE, "check": GATE}, chat=CHAT, **parameters)
    assert start({"check": GATE, "ar": GENERATE}, chat=CHAT, **parameters).runs  # This gate checks the prompt.


def test_the_checked_text_of_an_image_pipeline_has_no_tool_calls(start):
    stages = {"ar": GENERATE, "check": GATE, "draw": {"role": "draw"}}
    tools = [{"type": "function", "function": {"name": "say"}}]
    with pytest.raises(RequestError, match=r"^tools: a gate checks"):
        start(stages, {"image_output": "draw.image", "text_output": "ar.text"}, tools=tools)


def test_reasoning_and_reports_do_not_get_past_a_gate(start):
    flow = start({"ar": GENERATE, "check": GATE}, chat=CHAT, separate_reasoning=True)
    finish(flow, Report(facts={"words": "fine"}), TextOutput([1], "fine", 1, reasoning="unchecked"))
    assert not flow.deliveries
    finish(flow, Values({"passed": Json("true")}))
    facts, warning, answer = [delivery.payload for delivery in flow.deliveries]
    assert (facts.facts, answer.text, answer.reasoning) == ({"words": "fine"}, "fine", "")
    assert "the reasoning was left out" in warning.warnings[0]


def test_verbatim_cannot_go_around_a_gate(start):
    with pytest.raises(RequestError, match=r"^verbatim: a gate checks the text that is spoken"):
        start({"clean": REWRITE, "check": GATE, "tts": SPEAK}, verbatim=True)
    flow = start({"check": GATE, "ar": GENERATE, "tts": SPEAK}, verbatim=True)
    assert [run.stages for run in flow.runs] == [[0], [2]]


def test_a_voice_gets_only_the_text_and_not_the_chat(start):
    flow = start({"clean": REWRITE, "tts": SPEAK}, chat=CHAT)
    finish(flow, Values({"text": Text("Hi")}))
    assert contents(flow.runs[0]) == ["Hi"]
    assert contents(start({"check": GATE, "tts": SPEAK}, chat=CHAT).runs[1]) == ["Hello"]


def test_a_chat_keeps_its_history_when_a_stage_changes_its_audio(start):
    stages = {"clean": function("audio", {"audio": "audio"}), "asr": TRANSCRIBE, "ar": GENERATE}
    flow = start(stages, chat=CHAT, inputs=["audio"])
    finish(flow, Values({"audio": Files(Type.AUDIO, (b"cleaned",))}))
    assert flow.runs[0].query.messages[-1].audio == (b"cleaned",)
    finish(flow, Transcript(("Good day",)))
    assert contents(flow.runs[0]) == ["Be brief.", "Good day"]


def test_a_chat_without_a_users_message_gets_none(start):
    assert contents(start({"asr": TRANSCRIBE, "ar": GENERATE}, chat=CHAT[:1]).runs[0]) == ["Be brief."]


def test_a_request_without_audio_does_not_need_the_stage_that_transcribes(start):
    stages = {"asr": TRANSCRIBE, "ar": GENERATE, "tts": SPEAK}
    assert start(stages).stages == [1, 2]
    assert start(stages, inputs=["audio"]).stages == [0, 1, 2]


def test_a_request_that_would_get_no_output_is_told_so(start):
    with pytest.raises(RequestError, match=r"^outputs: this request gets none of them"):
        start({"ar": GENERATE, "tts": SPEAK}, outputs=["audio_output"], modalities=["text"])


def test_a_file_is_accepted_although_the_stage_that_takes_it_is_not_needed(start):
    stages = {"clean": REWRITE, "look": function("image", {"score": "json"})}
    assert start(stages, inputs=["image"], outputs=["text_output"]).stages == [0]
    with pytest.raises(RequestError, match=r"^image: no stage of this pipeline takes it"):
        start({"clean": REWRITE}, inputs=["image"])


def test_a_conversation_gets_its_answer_whatever_outputs_it_asks_for(start):
    stages = {"rate": function("text", {"score": "json"}), "ar": GENERATE}
    assert start(stages, outputs=["score"]).stages == [0]
    assert start(stages, inputs=["session_id"], outputs=["score"]).stages == [0, 1]


def test_a_generators_pieces_are_streamed_as_soon_as_the_gate_has_passed(start):
    flow = start({"check": GATE, "write": REWRITE})
    flow.on_payload(flow.runs[1], 1, Values({"text": Text("One moment")}))
    assert not flow.deliveries
    finish(flow, Values({"passed": Json("true")}))
    assert [delivery.payload.text for delivery in flow.deliveries] == ["One moment"]


@pytest.mark.parametrize("second_attempt", [["a", "c"], ["a"]], ids=["other", "shorter"])
def test_a_restarted_generator_must_repeat_what_it_has_streamed(start, second_attempt):
    flow = start({"write": REWRITE})
    for number, text in enumerate("ab"):
        flow.on_payload(flow.runs[0], 0, Values({"text": Text(text)}, number))
    flow.on_attempt(flow.runs[0])
    with pytest.raises(RequestError, match="did not repeat what it had streamed"):
        finish(flow, *(Values({"text": Text(text)}, number) for number, text in enumerate(second_attempt)))


def test_a_transcript_cannot_be_the_text_output(start):
    with pytest.raises(StartError, match=r"^outputs\.text_output: .*name this output transcript.*line"):
        start({"asr": TRANSCRIBE}, {"text_output": "asr.text"})
