"""A grammar that is slow to compile or to follow holds up no other request, and its work stops with its request."""

import itertools
import json
import threading
import time

import psutil
import pytest

from omni_backend.config.params import TextParams
from omni_backend.config.structured import ToolChoice
from omni_backend.errors import RequestError
from omni_backend.sampling.grammar_matcher import GrammarMatcher
from omni_backend.text.chat_template import STANDARD_FORMAT
from tests.support.local import assert_nothing_leaks, chat, greedy, local, result, tokens
from tests.support.schemas import slow_schema, with_patterns
from tests.support.server import eventually
from tests.support.text import Reference, save_random_model

WORDS = {"structured_outputs": {"regex": "[a-z ]{40,60}"}, "max_tokens": 80, "seed": 3, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("text", folder) as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


@pytest.fixture(params=[False, True], ids=["in turn", "launched behind each other"])
def stage(request, pipeline, monkeypatch):
    stage = pipeline.stages["ar"]
    monkeypatch.setattr(stage.parts.worker._stream, "asynchronous", request.param)
    return stage


class Gate:
    """Holds the third mask that is computed until the test opens it."""

    def __init__(self, monkeypatch):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.masks = 0
        compute = GrammarMatcher._compute

        def held(guide, *arguments):
            self.masks += 1
            if self.masks == 3:
                self.reached.set()
                assert self.opened.wait(120)
            return compute(guide, *arguments)

        monkeypatch.setattr(GrammarMatcher, "_compute", held)


def test_neighbours_finish_during_one_mask_and_its_answer_stays_the_same(folder, pipeline, stage, monkeypatch):
    expected = tokens(pipeline.submit("Say:", **WORDS))
    gate = Gate(monkeypatch)
    held = pipeline.submit("Say:", **WORDS)
    assert gate.reached.wait(60)
    try:
        assert tokens(greedy(pipeline, "Once", 30)) == Reference(folder).greedy("Once", 30)
        assert tokens(pipeline.submit("Say:", **WORDS)) == expected
        eventually(lambda: len(stage.engine.core.scheduler.requests) == 1)
        (waiting,) = stage.engine.core.scheduler.requests.values()
        assert (waiting.waits, waiting.in_flight) == (1, 0)
    finally:
        gate.opened.set()
    assert tokens(held) == expected


def test_a_request_that_ends_while_it_waits_for_its_mask_gets_no_other(pipeline, stage, monkeypatch):
    gate = Gate(monkeypatch)
    held = pipeline.submit("Say:", **WORDS)
    assert gate.reached.wait(60)
    held.leaving = True
    try:
        eventually(lambda: stage.engine.core.idle)
    finally:
        gate.opened.set()
    greedy(pipeline, "Once", 10).last()
    assert gate.masks == 3


def test_answers_stay_the_same_when_many_masks_are_late_and_requests_are_preempted(folder, pipeline, monkeypatch):
    def answers(pipeline):
        asked = [pipeline.submit(f"Say {seed}:", **WORDS | {"seed": seed}) for seed in range(12)]
        return [tokens(each) for each in asked]

    expected = answers(pipeline)
    compute = GrammarMatcher._compute
    delays = itertools.cycle([0, 0.03, 0, 0, 0.005])

    def delayed(guide, *arguments):
        time.sleep(next(delays))
        return compute(guide, *arguments)

    monkeypatch.setattr(GrammarMatcher, "_compute", delayed)
    with local("text", folder, "kv_cache_memory_bytes=48KiB", "max_model_len=90", "block_size=2") as cramped:
        for asynchronous in (False, True):
            cramped.stages["ar"].parts.worker._stream.asynchronous = asynchronous
            assert answers(cramped) == expected
        assert cramped.stages["ar"].totals["omni_preemptions_total"]
        assert_nothing_leaks(cramped)


def test_a_grammar_that_outgrows_its_limits_in_the_middle_of_an_answer_fails_it(pipeline):
    choices = " | ".join(f'"{number}" b' for number in range(3000))
    grammar = f'start: /[a-z]/ "-" x\nx: {choices}\nb: "!"'
    with pytest.raises(RequestError, match="^structured_outputs: cannot be enforced"):
        pipeline.submit("Say:", structured_outputs={"grammar": grammar}).last()


def test_after_warming_up_no_request_indexes_the_vocabulary(folder, monkeypatch):
    with local("text", folder) as pipeline:
        pipeline.stages["ar"].parts.worker.runner.warm_up()
        monkeypatch.delattr("llguidance.hf.from_tokenizer")
        assert result(chat(pipeline, "Hi", structured_outputs={"choice": ["a"]})).text == "a"


def busy_children():
    children = psutil.Process().children()
    return [child for child in children if "grammar_process" in " ".join(child.cmdline()) and child.nice() >= 10]


def test_slow_schemas_hold_up_no_other_request_and_stop_with_their_own(pipeline):
    slow = [chat(pipeline, "Hi", structured_outputs={"json": slow_schema(f"Slow {number}")}) for number in range(4)]
    children = eventually(lambda: len(found := busy_children()) == 4 and found, 60)
    for child in children:
        child.suspend()  # so that none reaches its limit, however slow the machine is
    try:
        assert len(tokens(greedy(pipeline, "Once", 5))) == 5
        assert result(chat(pipeline, "Hi", structured_outputs={"choice": ["beside"]})).text == "beside"
        assert all(child.is_running() for child in children)
    finally:
        for each in slow:
            each.leaving = True
    eventually(lambda: not any(child.is_running() for child in children))


def chain_of_rules(length):
    rules = [f"r{number}: r{number + 1}" for number in range(length)]
    return "\n".join(["start: r0", *rules, f'r{length}: "a"'])


def demanded(schema):
    tool = {"type": "function", "function": {"name": "any", "parameters": schema}}
    return {"tools": [tool], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structured_outputs": {"json": with_patterns(1500)}}, "structured_outputs: patternProperties has 1500"),
        (demanded(with_patterns(1500)), "tools: patternProperties has 1500"),
        (demanded(slow_schema()), "tools: is too complex: compiling it takes more than 2 s"),
        ({"structured_outputs": {"grammar": chain_of_rules(8000)}}, "structured_outputs: is too complex: .* memory"),
        ({"structured_outputs": {"grammar": "start: %json " + '{"items": ' * 2000}}, "structured_outputs: .* nested"),
    ],
    ids=range(5),
)
def test_a_grammar_beyond_the_limits_is_refused_and_the_next_one_is_served(pipeline, options, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        chat(pipeline, "Hi", **options).last()
    unseen = str(len(str(options)))  # a grammar that the cache does not have
    assert result(chat(pipeline, "Hi", structured_outputs={"choice": [unseen]})).text == unseen


def test_text_that_leaves_no_choice_for_a_billion_characters_is_served_token_by_token(pipeline):
    repeated = {"type": "array", "items": {"const": "a" * 100_000}, "minItems": 10_000}
    for form, start in [({"regex": "((a{1000}){1000}){1000}"}, "aaa"), ({"json": repeated}, '["aaa')]:
        assert result(chat(pipeline, "Hi", structured_outputs=form, max_tokens=6)).text.startswith(start)


def test_as_many_tools_as_are_allowed_compile_within_the_limit(pipeline):
    properties = {f"field_{number}": {"type": "string", "maxLength": 20 + number} for number in range(20)}
    schema = {"type": "object", "properties": properties}
    tools = [{"type": "function", "function": {"name": f"f{number}", "parameters": schema}} for number in range(128)]
    grammars = pipeline.stages["ar"].parts.worker.runner._answers._grammars
    params = TextParams(tools=json.dumps(tools), tool_choice=ToolChoice("required"))
    assert any(grammars.guide(params, STANDARD_FORMAT, None).expect([]).result())
