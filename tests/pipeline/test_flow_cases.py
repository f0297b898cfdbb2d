"""Checks single decisions of the flow that the simulation's requests do not reach."""

import json

import numpy as np
import pytest

from omni_backend.config.graph import graph_of
from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.signature import Type
from omni_backend.config.values import Files, Json, Tensor, Text
from omni_backend.errors import Reason, RequestError, StartError, invalid
from omni_backend.messages import ImageOutput, Report, TextOutput, Transcript, Values
from omni_backend.pipeline.flow import Flow
from omni_backend.pipeline.further_outputs import further_tensors
from omni_backend.pipeline.routes import Routes
from tests.support.queries import parser_of

DRAW = {"role": "draw"}
GENERATE = {"role": "generate"}
SPEAK = {"role": "speak"}
TRANSCRIBE = {"role": "transcribe"}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def function(takes, gives, **settings):
    return {"function": "a.b", "signature": {"inputs": {takes: takes}, "outputs": gives}, **settings}


GATE = function("text", {"passed": "json"}, gate=True)
REWRITE = function("text", {"text": "text"})
INPAINT = {
    "function": "a.b",
    "signature": {"inputs": {"image": "image", "mask": "image"}, "outputs": {"image": "image"}},
}


@pytest.fixture
def start(tmp_path):
    def start(stages, named_outputs=None, chat=None, inputs=(), texts=(b"Hello",), **parameters):
        (tmp_path / "p.yaml").write_text(json.dumps({"stages": stages, "outputs": named_outputs or {}}, indent=1))
        pipeline = load_pipeline(str(tmp_path / "p.yaml"))
        tensors = {}
        if chat:
            tensors["messages"] = [json.dumps(chat).encode()]
        elif texts:
            tensors["text_input"] = list(texts)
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


def test_a_streamed_text_is_spoken_at_once_only_if_no_gate_has_to_check_it(start):
    assert start({"clean": REWRITE, "tts": SPEAK}, verbatim=True).takes_streamed_text
    assert not start({"check": GATE, "tts": SPEAK}, verbatim=True).takes_streamed_text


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


def test_a_mask_is_refused_if_the_diffusion_model_would_not_get_it(start):
    files = ["image", "mask"]
    assert start({"rewrite": GENERATE, "draw": DRAW}, inputs=files).runs
    assert start({"edit": INPAINT}, inputs=files).runs
    with pytest.raises(RequestError, match=r"^mask: no stage of this pipeline takes it"):
        start({"resize": function("image", {"image": "image"}), "draw": DRAW}, inputs=files)


def test_the_mask_goes_with_the_requests_image_to_a_model_whose_prompt_is_rewritten(start):
    flow = start({"clean": REWRITE, "draw": DRAW}, inputs=["image", "mask"])
    finish(flow, Values({"text": Text("Hi")}))
    query = flow.runs[0].query
    assert (query.prompt, query.images, query.mask) == ("Hi", (bytes(3),), bytes(3))


def test_a_function_of_an_embedding_pipeline_gets_the_mask(start):
    signature = {"inputs": {"image": "image", "mask": "optional image"}, "outputs": {"embedding": "FP32"}}
    flow = start({"region": {"function": "a.b", "signature": signature}}, inputs=["image", "mask"])
    assert set(flow.runs[0].add_fields["inputs"]) == {"image", "mask"}


def test_the_limit_of_a_filled_prompt_counts_bytes(start):
    flow = start({"clean": REWRITE, "ar": GENERATE | {"prompt": "Say {text}"}})
    with pytest.raises(RequestError, match="the prompt of stage ar is over the limit"):
        finish(flow, Values({"text": Text("é" * (MAX_PROMPT_BYTES // 2))}))


def test_a_prompt_takes_json_as_its_text_and_a_doubled_brace_as_a_brace(start):
    flow = start({"count": function("text", {"words": "json"}), "ar": GENERATE | {"prompt": "{{{words}}} {text}"}})
    finish(flow, Values({"words": Json("[1]")}))
    assert contents(flow.runs[0]) == ["{[1]} Hello"]
    assert flow.runs[0].query.chat


def test_a_request_is_refused_if_a_stage_cannot_get_its_one_text(start):
    with pytest.raises(RequestError, match=r"^prompt_token_ids: a stage of this pipeline needs the text"):
        start({"check": GATE, "ar": GENERATE}, texts=[], prompt_token_ids=[1])
    embed = {"role": "embed"}
    assert start({"embed": embed}, texts=[b"a", b"b"]).runs
    with pytest.raises(RequestError, match=r"^text_input: a stage of this pipeline takes one text"):
        start({"check": GATE, "embed": embed}, texts=[b"a", b"b"])


def test_a_further_input_reaches_its_stage_and_is_required(start):
    stages = {"clean": REWRITE | {"inputs": {"text": "request.style"}}}
    assert start(stages, inputs=["style"]).runs[0].add_fields["inputs"] == {"text": Text("AAAA")}
    with pytest.raises(RequestError, match=r"^style: is required by stage clean"):
        start(stages)


def test_logprobs_are_refused_if_a_function_makes_the_answer_and_otherwise_go_to_the_last_model(start):
    with pytest.raises(RequestError, match=r"^logprobs: a later stage makes this pipeline's answer"):
        start({"ar": GENERATE, "clean": REWRITE}, logprobs=1)
    flow = start({"draft": GENERATE, "polish": GENERATE}, logprobs=1)
    assert flow.runs[0].query.params.logprobs is None
    finish(flow, TextOutput([1], "a draft", 1))
    assert flow.runs[0].query.params.logprobs == 1


def test_only_a_model_whose_image_a_gate_checks_loses_its_previews(start):
    assert start({"check": GATE, "draw": DRAW}, preview_every=1).runs[1].query.params.preview_every == 1
    flow = start({"draw": DRAW, "check": function("image", {"passed": "json"}, gate=True)}, preview_every=1)
    assert flow.runs[0].query.params.preview_every == 0
    finish(flow, ImageOutput(b"file"))
    finish(flow, Values({"passed": Json("true")}))
    assert flow.deliveries[0].payload.warnings == ("preview_every: a gate has to check the result first",)


@pytest.mark.parametrize(("inputs", "images"), [({}, (bytes(3),)), ({"image": "none"}, ())], ids=["default", "none"])
def test_a_model_that_judges_gets_the_requests_image_unless_its_input_is_none(start, inputs, images):
    stages = {"ar": GENERATE, "judge": GENERATE | {"inputs": inputs}, "check": GATE}
    flow = start(stages, {"text_output": "ar.text"}, chat=CHAT, inputs=["image"])
    finish(flow, TextOutput([1], "fine", 1))
    (message,) = flow.runs[0].query.messages
    assert (message.content, message.images) == ("fine", images)


def test_a_gate_on_text_sees_the_last_message_and_one_on_messages_sees_the_chat(start):
    whole = function("messages", {"passed": "json"}, gate=True)
    last, chat, _ = start({"last": GATE, "whole": whole, "ar": GENERATE}, chat=CHAT).runs
    assert last.add_fields["inputs"] == {"text": Text("Hello")}
    assert [message.content for message in chat.add_fields["inputs"]["messages"].messages] == ["Be brief.", "Hello"]


def test_another_stages_error_is_not_a_gates_refusal(start):
    flow = start({"check": GATE, "clean": REWRITE})
    error = invalid("text", "is rude")
    assert flow.error_from(0, error).details.reason is Reason.REFUSED_BY_GATE
    assert flow.error_from(1, error) is error


def test_each_type_of_further_output_has_an_element_for_each_of_n():
    scores = Tensor.of(np.float32([1, 2, 3]))
    values = {"text": Text("é"), "json": Json("[1]"), "image": Files(Type.IMAGE, (b"png",)), "tensor": scores}
    tensors, stats = further_tensors([values, values])
    assert tensors["text"].tolist() == ["é".encode()] * 2
    assert tensors["json"].tolist() == [b"[1]"] * 2
    assert tensors["image"].tolist() == [b"cG5n"] * 2
    assert (tensors["tensor"].dtype, tensors["tensor"].tolist()) == (np.float32, [[1, 2, 3]] * 2)
    assert stats["outputs"] == {name: name for name in values}
    with pytest.raises(RequestError, match=r"^n: the output tensor has no one shape"):
        further_tensors([values, {"tensor": Tensor.of(np.float32([1]))}])
