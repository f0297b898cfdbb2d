"""The playground in headless Chromium, with the default pipelines."""

import re
import wave
from contextlib import ExitStack

import pytest
from PIL import Image
from playwright.sync_api import expect

from omni_backend.gateway.errors import ApiError
from omni_backend.media.wav import wav_file
from tests.e2e.test_gateway import own_gateway
from tests.support.browser import (
    RUN_MS,
    SCREENS,
    add_file,
    assert_fits,
    choose,
    chromium,
    offered,
    opened,
    run,
    saved,
    send,
)
from tests.support.pictures import from_base64, judge

MARKUP = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
QUESTION_MS = 3500


@pytest.fixture(scope="module")
def browser(tmp_path_factory, question):
    """A browser whose microphone hears the question."""
    heard = tmp_path_factory.mktemp("microphone") / "question.wav"
    heard.write_bytes(wav_file(bytes(question.sample_rate) + question.samples.tobytes(), question.sample_rate))
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with chromium(*microphone, f"--use-file-for-fake-audio-capture={heard}%noloop") as browser:
        yield browser


@pytest.fixture(params=SCREENS)
def page(request, browser, server):
    with opened(browser, server.gateway, request.param) as page:
        yield page


@pytest.fixture
def desktop(browser, server):
    with opened(browser, server.gateway) as page:
        yield page


def greedy_chats(page):
    """Makes the page's chats greedy, and returns the list to which their bodies are added."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | {"temperature": 0})

    page.route("**/chat/completions", forward)
    return bodies


def user_says(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


def test_an_image_forms_as_it_is_set_and_is_in_view_with_its_times(server, page, tmp_path):
    prompt = "a blue triangle at the top"
    choose(page, "image")
    page.evaluate("window.seen = new Set(); turns.addEventListener('load', e => seen.add(e.target.src), true)")
    run(page, prompt, "64x64 · seed 7", Seed=7, Steps=9)

    image = page.get_by_role("img", name=prompt)
    shown = from_base64(image.get_attribute("src").partition(",")[2])
    assert judge(shown) == ("blue", "triangle", "top")
    assert page.evaluate("seen.size") > 1
    expect(page.locator(".notes li")).to_have_count(0)
    expect(image).to_be_in_viewport(ratio=1)
    expect(page.locator(".times")).to_be_in_viewport(ratio=1)
    assert_fits(page, tmp_path)

    times = {}
    for row in page.locator(".times tbody").get_by_role("row").all():
        stage, *numbers = row.inner_text().replace(",", "").split()
        times[stage] = dict(zip(("queue", "transfer", "compute", "waiting", "total"), map(float, numbers), strict=True))
    assert list(times) == ["ar", "diffusion"]
    assert times["ar"]["transfer"] == 0
    assert all(0 < each["compute"] <= each["total"] for each in times.values())

    expected = server.client.image(prompt, seed=7, num_inference_steps=9).images[0]
    file = saved(page)
    assert file.suggested_filename == "image-7.png"
    assert Image.open(file.path()).tobytes() == expected.tobytes()
    pools = ["image ar", "image diffusion", "speech ar", "speech asr", "text ar"]
    expect(page.locator("#pools th")).to_have_text(pools)


def test_a_conversation_stays_on_the_page_and_goes_to_the_model(page, tmp_path):
    bodies = greedy_chats(page)
    questions = ["My name is Ada. Say hello.", "What is my name?"]
    choose(page, "text")
    for question in questions:
        run(page, question, Length=16)
    first, second = page.locator(".answer").all_text_contents()
    assert "Ada" in second
    history = [user_says(questions[0]), {"role": "assistant", "content": first}]
    assert bodies[-1]["messages"] == [*history, user_says(questions[1])]
    expect(page.locator(".answer").last).to_be_in_viewport(ratio=1)
    expect(page.locator(".times").last).to_be_in_viewport(ratio=1)
    assert_fits(page, tmp_path)

    choose(page, "image")
    expect(page.get_by_role("article")).to_have_count(0)
    expect(page.get_by_role("status")).to_be_empty()
    choose(page, "text")
    expect(page.locator(".asked")).to_have_text(questions)

    page.get_by_role("button", name="New conversation").click()
    run(page, "Tell me a long story.", Length=2)
    assert bodies[-1]["messages"] == [user_says("Tell me a long story.")]
    expect(page.get_by_role("article")).to_have_count(1)
    expect(page.locator(".notes")).to_have_text("The answer reached the length limit, and was cut off.")


def test_a_recording_is_shown_as_heard_answered_aloud_and_sent_only_once(page, hear, tmp_path):
    bodies = greedy_chats(page)
    choose(page, "speech")
    page.get_by_label("Voice").select_option("en_US-john-medium")
    page.get_by_label("Length").fill("16")
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("button", name="End the recording")).to_be_visible()
    page.wait_for_timeout(QUESTION_MS)
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("status")).to_contain_text("s of speech", timeout=RUN_MS)

    expect(page.locator(".heard")).to_contain_text("capital of France")
    expect(page.locator(".answer")).to_contain_text("Paris")
    expect(page.locator(".times tbody th")).to_have_text(["asr", "ar", "tts"])
    expect(page.get_by_role("article")).to_be_in_viewport(ratio=1)
    expect(page.locator("#attached li")).to_have_count(0)
    assert_fits(page, tmp_path)
    path = saved(page).path()
    with wave.open(str(path)) as file:
        seconds = file.getnframes() / file.getframerate()
    assert "Paris" in hear(path.read_bytes())
    assert page.locator("audio").evaluate("player => player.duration") == pytest.approx(seconds, abs=0.01)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()  # once it has been played

    heard = page.locator(".heard").text_content().removeprefix("Heard: ")
    answer = page.locator(".answer").text_content()
    choose(page, "text")
    choose(page, "speech")
    run(page, "And of Italy?", Length=4)
    history = [user_says(heard), {"role": "assistant", "content": answer}]
    assert bodies[-1]["messages"] == [*history, user_says("And of Italy?")]
    assert [body["audio"]["voice"] for body in bodies] == ["en_US-john-medium"] * 2
    expect(page.locator("audio")).to_have_count(2)


def test_it_offers_only_what_each_model_takes(page):
    choose(page, "image")
    assert offered(page) == {"Steps", "Seed"}
    choose(page, "text")
    assert offered(page) == {"Length in tokens", "Seed"}
    choose(page, "speech")
    assert offered(page) == {"Voice", "Length in tokens", "Seed", "Record", "Add audio"}


def test_an_error_is_shown_only_while_its_cause_is_there(page, tmp_path):
    problem = page.get_by_role("alert")
    choose(page, "image")
    send(page, "   ")
    expect(problem).to_have_text("Write a prompt first.")
    page.get_by_role("textbox", name="Prompt").fill("a red circle")
    expect(problem).to_have_count(0)

    send(page, "a red circle", Steps=0)
    expect(problem).to_have_text("Steps must be a whole number from 1 to 1,000.")
    expect(problem).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Steps")).to_be_focused()
    assert_fits(page, tmp_path)
    choose(page, "text")
    expect(problem).to_have_count(0)
    run(page, "Hello", Length=2)  # the invalid value is still in the hidden field


def test_a_refused_question_goes_back_into_the_form_with_the_cause_in_the_pages_words(page, tmp_path):
    problem = page.get_by_role("alert")
    choose(page, "text")
    send(page, "a " * 9000)
    expect(problem).to_contain_text("This is too long for the model.")
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value(("a " * 9000).strip())
    expect(page.get_by_role("article")).to_have_count(0)

    (tmp_path / "<b>.wav").write_text("no sound")
    choose(page, "speech")
    add_file(page, "Add audio", tmp_path / "<b>.wav")
    send(page, "")
    expect(problem).to_contain_text("The recording is not a sound or video file")
    expect(page.locator("#attached")).to_contain_text("<b>.wav")
    page.get_by_role("button", name="Remove").click()
    expect(problem).to_have_count(0)


def test_a_warning_is_shown_with_its_result(page, tmp_path):
    choose(page, "image")
    for prompt, warning in (("a cat on a sofa", "names no shape"), ("an orange circle", "orange")):
        run(page, prompt, Steps=2)
        expect(page.locator(".notes li")).to_contain_text(["The prompt "])
        expect(page.locator(".notes")).to_contain_text(warning)
        expect(page.locator(".notes")).to_be_in_viewport(ratio=1)
    assert_fits(page, tmp_path)
    run(page, "a red circle")
    expect(page.locator(".notes li")).to_have_count(0)


@pytest.mark.parametrize(
    ("status", "message", "shown"),
    [
        (
            503,
            "Triton cannot be reached: failed to connect to all addresses; last error: UNKNOWN: ipv4:127.0.0.1:1",
            "The model could not be reached. It may be restarting.",
        ),
        (429, "the queue is full (max_queue_size is 0)", "The server was too busy. Try again in a moment."),
        (500, "the image is not finite; try dtype float32", "The model failed. The server's log says why."),
        (
            400,
            "size: a step at this size takes 9000 tokens, and max_num_batched_tokens is 4096",
            "About the size: a step at this size takes 9000 tokens, and the server's limit is 4096.",
        ),
        (
            400,
            "image[0]: is too narrow to be scaled to a max_input_image_size of 1024",
            "The model could not take this request. Try other settings or files.",
        ),
    ],
)
def test_the_servers_other_errors_are_put_in_the_pages_words(desktop, status, message, shown):
    body = {"error": ApiError(status, message).body}
    desktop.route("**/images/generations", lambda route: route.fulfill(status=status, json=body))
    choose(desktop, "image")
    send(desktop, "a red circle")
    expect(desktop.get_by_role("alert")).to_have_text(shown)


def test_a_stopped_answer_stays_in_the_conversation(server, desktop):
    desktop.route("**/chat/completions", lambda route: route.continue_(post_data=endless(route.request)))
    choose(desktop, "text")
    send(desktop, "Count to a million.", Length=4000)
    expect(desktop.locator(".answer")).not_to_be_empty()
    desktop.get_by_role("button", name="Stop").click()
    expect(desktop.get_by_role("status")).to_have_text("Stopped")
    expect(desktop.locator(".notes")).to_have_text("This result is unfinished.")
    server.assert_nothing_leaks()


def endless(request):
    return request.post_data_json | {"ignore_eos": True}


def test_it_works_by_keyboard_and_every_control_has_a_name(desktop):
    choose(desktop, "speech")
    for role in ("button", "textbox", "combobox", "spinbutton"):
        named = desktop.get_by_role(role, name=re.compile(r"\w"))
        assert named.count() == desktop.get_by_role(role).count() > 0

    choose(desktop, "image")
    desktop.get_by_label("Model").focus()
    desktop.keyboard.press("Tab")
    desktop.keyboard.press("ControlOrMeta+A")
    desktop.keyboard.type("a green square")
    desktop.keyboard.press("Shift+Enter")
    desktop.keyboard.type("on the left")
    desktop.keyboard.press("Enter")
    expect(desktop.get_by_role("status")).to_contain_text("Done in", timeout=RUN_MS)
    assert desktop.locator(".asked").text_content() == "a green square\non the left"

    desktop.keyboard.press("Tab")
    with desktop.expect_request("**/images/generations"):
        desktop.keyboard.press("Space")
    expect(desktop.get_by_role("button", name="Run")).to_be_enabled(timeout=RUN_MS)
    expect(desktop.get_by_role("button", name="Run")).to_be_focused()


def test_markup_from_a_user_or_a_model_stays_text(desktop):
    choose(desktop, "image")
    run(desktop, MARKUP, Steps=1)
    expect(desktop.locator(".asked")).to_have_text(MARKUP)
    expect(desktop.locator("img")).to_have_attribute("alt", MARKUP)

    def force_markup(route):
        route.continue_(post_data=route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}})

    desktop.route("**/chat/completions", force_markup)
    choose(desktop, "text")
    run(desktop, "Write some HTML.")
    expect(desktop.locator(".answer")).to_have_text(MARKUP)
    assert desktop.locator("script").count() == 1
    assert desktop.locator("img").count() == 0
    assert desktop.title() == "omni-backend playground"


def test_the_list_of_models_follows_the_servers(desktop):
    choose(desktop, "text")
    listed = {"data": [{"id": "new"}, {"id": "text"}]}
    desktop.route("**/v1/models", lambda route: route.fulfill(json=listed))
    expect(desktop.locator("#model option")).to_have_text(["new", "text"])
    expect(desktop.get_by_label("Model")).to_have_value("text")


def test_a_key_works_at_once_and_a_server_that_has_stopped_leaves_no_numbers(browser, server, tmp_path):
    options = [f"--metrics-url={server.metrics_urls('')[0]}", "--api-key=secret"]
    with ExitStack() as gateway:
        url = gateway.enter_context(own_gateway(server.grpc, *options))
        with opened(browser, url, "phone") as page:
            expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
            assert_fits(page, tmp_path)
            page.get_by_label("API key").fill("wrong")
            expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
            page.evaluate("key.value = 'secret '; run.click()")
            expect(page.get_by_role("status")).to_contain_text("Done in", timeout=RUN_MS)
            expect(page.get_by_role("alert")).to_have_count(0)
            expect(page.locator("#pools tr")).to_have_count(5)
            gateway.close()
            expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
            expect(page.locator("#pools tr")).to_have_count(0)
