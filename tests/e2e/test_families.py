"""The image families with a handoff through Triton, whole and split over ranks, against their references."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from omni_backend.gateway.images import data_url
from tests.support.families import PAGED, Answer, Family
from tests.support.pictures import from_base64
from tests.support.server import Served, eventually
from tests.support.text import tokens_in

SETTINGS = ["dtype=float32", "block_size=4", "kv_cache_memory_bytes=64MiB", "max_model_len=2048"]
SPLITS = [(name, split) for name in PAGED for split in ("tensor=1", "tensor=2")] + [("hunyuan_image3", "expert=2")]
# Each family's plainest case, and one that has all that the family can do.
SHORT_CASES = {
    "hunyuan_image3": ["plain", "think_image"],
    "bagel": ["unguided", "think_and_edit"],
    "sensenova": ["plain", "edit"],
    "cosmos3": ["plain", "negative"],
}


def ask(server, case, model="image", **more):
    """The answer, and the responses that it came in."""
    events = list(server.client.stream(model, case.prompt, images=case.images, **case.options | more))
    written = [token for event in events for each in event.logprobs for token in tokens_in(each)]
    return Answer(events[-1].images, written), events


def parts_of(event):
    """A stage joins the tokens that its caller has not fetched yet, so a response may have several."""
    parts = ["token" for each in event.logprobs for _ in tokens_in(each)]
    if event.progress:
        parts.append("step")
    assert parts, event
    return parts


def test_each_family_equals_its_reference_in_one_server(tmp_path):
    families = [Family(name, tmp_path / name) for name in PAGED]
    for family in families:
        (tmp_path / f"{family.name}.yaml").write_text(f"name: {family.name}\nkind: image\nmodel: {family.folder}")
    settings = [f"--set={each}" for each in SETTINGS]
    with Served(*tmp_path.glob("*.yaml"), *settings, name=PAGED[0]) as server:
        eventually(lambda: "omni: serving" in server.log, 240)
        for family in families:
            for label in SHORT_CASES[family.name]:
                answer, _ = ask(server, family.cases[label], model=family.name)
                answer.assert_equals(family.expected(label))
        server.assert_nothing_leaks()


@pytest.mark.long
@pytest.mark.parametrize(("name", "split"), SPLITS)
def test_it_equals_its_reference_alone_on_a_prefix_hit_and_in_a_mixed_batch(tmp_path, name, split):
    family = Family(name, tmp_path)
    settings = [*SETTINGS, split.replace("=", "_parallel_size=")]
    gateway = (name, split) == ("bagel", "tensor=1")
    with Served("--model", tmp_path, *(f"--set={each}" for each in settings), openai=gateway) as server:
        for label, case in family.cases.items():
            for hit in (False, True):
                answer, events = ask(server, case, cache_salt=label)
                answer.assert_equals(family.expected(label))
                assert (events[-1].stats["stages"]["ar"]["cached_tokens"] > 0) == hit
            if answer.tokens and answer.pictures:  # the whole thought is streamed before the drawing starts
                order = [part for event in events[:-1] for part in parts_of(event)]
                assert order == ["token"] * len(answer.tokens) + ["step"] * order.count("step")
        labels = [*family.cases] * 2
        with ThreadPoolExecutor(len(labels)) as pool:
            for label, (answer, _) in zip(
                labels, pool.map(lambda x: ask(server, family.cases[x]), labels), strict=True
            ):
                answer.assert_equals(family.expected(label))
        assert server.metric("omni_batch_size_sum") > server.metric("omni_batch_size_count")
        if gateway:
            check_gateway(server, family)
        server.assert_nothing_leaks()


def check_gateway(server, family):
    thinking = next(name for name, case in family.cases.items() if case.params.get("think") and not case.images)
    asking = next(case for case in family.cases.values() if "modalities" in case.params)
    case = family.cases[thinking]
    picture = Answer(family.expected(thinking).pictures)
    thought, answer = ("".join(event.text for event in ask(server, each)[1]) for each in (case, asking))
    assert thought and answer
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0) as api:
        (drawn,) = api.images.generate(prompt=case.prompt, extra_body=case.params).data
        Answer([from_base64(drawn.b64_json)]).assert_equals(picture)
        assert drawn.revised_prompt == thought
        *deltas, last = api.images.generate(prompt=case.prompt, stream=True, extra_body=case.params)
        assert ("".join(event.delta for event in deltas), last.type) == (thought, "image_generation.completed")

        def chat(case, **options):
            parts = [{"type": "image_url", "image_url": {"url": data_url(file, None)}} for file in case.images]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": case.prompt}]}]
            return api.chat.completions.create(model="image", messages=messages, extra_body=case.params, **options)

        assert chat(case).choices[0].message.reasoning_content == thought
        *deltas, last = (chunk.choices[0].delta for chunk in chat(case, stream=True))
        assert "".join(delta.reasoning_content for delta in deltas) == thought and last.content[0]["image_url"]
        assert chat(asking).choices[0].message.content == answer
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(asking, stream=True)) == answer
