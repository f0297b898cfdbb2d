"""The playground in headless Chromium."""

import json
import os
import shutil
import wave
from contextlib import ExitStack, contextmanager

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from omni_backend.media.wav import wav_file
from tests.e2e.test_gateway import own_gateway
from tests.support.pictures import from_base64, judge

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"


@contextmanager
def chromium(*flags):
    browser_path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser_path:
        assert not os.environ.get("CI"), "there is no Chromium"
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser_path, args=[*FLAGS, *flags])


@pytest.fixture(scope="module")
def browser(tmp_path_factory, question):
    """Its microphone hears the question."""
    heard = tmp_path_factory.mktemp("microphone") / "question.wav"
    heard.write_bytes(wav_file(bytes(question.sample_rate) + question.samples.tobytes(), question.sample_rate))
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with chromium(*microphone, f"--use-file-for-fake-audio-capture={heard}%noloop") as browser:
        yield browser


@contextmanager
def opened(browser, url):
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    yield page
    page.close()
    assert not errors
    assert all(each.startswith((f"{url}/", "data:", "blob:")) for each in urls)


@pytest.fixture
def page(browser, server):
    with opened(browser, server.gateway) as page:
        yield page


def run(page, model, prompt, outcome="Done in", **fields):
    page.get_by_label("Model").select_option(model)
    for label, value in {"Prompt": prompt, **fields}.items():
        page.get_by_label(label).fill(str(value))
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("status")).to_contain_text(outcome, timeout=120_000)


def saved(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Save").click()
    return download.value


def fits_a_phone(page, folder):
    page.screenshot(path=folder / "wide.png", full_page=True)
    page.set_viewport_size({"width": 320, "height": 640})
    page.screenshot(path=folder / "narrow.png", full_page=True)
    return page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('.wide')].every(e => e.scrollWidth <= e.clientWidth)"
    )


def test_a_picture_forms_as_it_is_set_and_can_be_saved(server, page, tmp_path):
    page.evaluate("window.seen = new Set(); image.onload = () => seen.add(image.src)")
    run(page, "image", prompt := "a blue triangle at the top", "seed 7", Seed=7, Steps=9, Size="64x64")
    shown = from_base64(page.locator("#image").get_attribute("src").partition(",")[2])
    expected = server.client.image(prompt, seed=7, num_inference_steps=9).images[0]
    assert judge(shown) == ("blue", "triangle", "top") and page.evaluate("seen.size") > 1
    assert (
        Image.open((file := saved(page)).path()).tobytes() == expected.tobytes()
        and file.suggested_filename == "image-7.png"
    )
    expect(page.locator("#stages b")).to_have_text(["ar", "diffusion"])
    widths = [each.bounding_box()["width"] for each in page.locator("#stages .compute").all()]
    assert 0 < widths[0] < widths[1] and page.locator("#warnings li").count() == 0
    expect(page.locator("#pools td:first-child")).to_have_text(["image ar", "image diffusion", "speech ar", "text ar"])
    assert fits_a_phone(page, tmp_path)


def test_a_recorded_question_gets_an_answer_that_is_kept(page, hear, tmp_path):
    greedy = {"temperature": 0}
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | greedy))
    page.get_by_label("Model").select_option("speech")
    page.get_by_label("Voice").select_option("en_US-john-medium")
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("button", name="End the recording")).to_be_visible()
    page.wait_for_timeout(3500)
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("status")).to_contain_text("s of speech", timeout=120_000)
    expect(page.locator("#answer")).to_contain_text("Paris")
    expect(page.locator("#stages b")).to_have_text(["asr", "ar", "tts"])
    with wave.open(str(path := saved(page).path())) as file:
        seconds = file.getnframes() / file.getframerate()
    assert "Paris" in hear(path.read_bytes()) and page.evaluate("sound.duration") == pytest.approx(seconds, abs=0.01)
    assert fits_a_phone(page, tmp_path)


def test_it_says_what_was_cut_could_not_be_drawn_or_is_wrong(page):
    run(page, "text", "Tell me a long story.", "Cut off at 2 tokens", Length=2, Seed=1)
    run(page, "text", "a " * 9000, "max_model_len")
    run(page, "image", "   ", "Write a prompt first.")
    run(page, "image", "a cat on a sofa")
    expect(page.locator("#warnings")).to_contain_text("draws only a square, circle or triangle")


def test_an_input_image_is_sent_and_can_be_removed(page, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "<b>.png")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add an image").click()
    chooser.value.set_files(tmp_path / "<b>.png")
    expect(page.locator("#attached")).to_contain_text("<b>.png")
    run(page, "image", "a red circle", "image: the sketch model takes no input images")
    run(page, "text", "What is this?", "image: this model reads only text")
    page.get_by_role("button", name="Remove").click()
    run(page, "image", "a red circle")


def test_a_mask_and_a_strength_go_with_an_image_and_leave_with_it(page, tmp_path):
    page.evaluate("() => { const own = fetch; fetch = (url, o) => (o.body && (window.sent = o.body), own(url, o)) }")
    for button, name in (("Add an image", "photo.png"), ("Add a mask", "hole.png")):
        Image.new("RGB", (64, 64)).save(tmp_path / name)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name=button).click()
        chooser.value.set_files(tmp_path / name)
    run(page, "image", "a red circle", "the sketch model", Strength=0.65)
    sent = page.evaluate("[sent.get('image').name, sent.get('mask').name, sent.get('strength')]")
    assert sent == ["photo.png", "hole.png", "0.65"] and fits_a_phone(page, tmp_path)
    page.get_by_role("button", name="Remove").first.click()
    expect(page.locator("#attached li")).to_have_count(0)
    expect(page.get_by_label("Strength")).to_be_hidden()
    run(page, "image", "a red circle")


def test_markup_in_a_prompt_stays_text(page):
    run(page, "image", MARKUP)
    expect(page.locator("#asked")).to_have_text(MARKUP)
    expect(page.locator("#image")).to_have_attribute("alt", MARKUP)
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 1)
    assert page.title() == "omni-backend playground"


def test_the_list_of_models_follows_the_servers(page):
    page.get_by_label("Model").select_option("text")
    listed = json.dumps({"data": [{"id": name, "kind": "text"} for name in ("new", "text")]})
    page.route("**/v1/models", lambda route: route.fulfill(body=listed))
    expect(page.locator("#model option")).to_have_text(["new", "text"])
    expect(page.get_by_label("Model")).to_have_value("text")


def test_a_key_works_at_once_and_a_server_that_has_stopped_leaves_no_numbers(browser, server):
    with ExitStack() as gateway:
        url = gateway.enter_context(
            own_gateway(server.grpc, f"--metrics-url={server.metrics_urls('')[0]}", "--api-key=secret")
        )
        with opened(browser, url) as page:
            expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
            page.evaluate("key.value = 'secret '; run.click()")
            expect(page.get_by_role("status")).to_contain_text("Done in", timeout=60_000)
            expect(page.locator("#pools tr")).to_have_count(4)
            gateway.close()
            expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
            expect(page.locator("#pools tr")).to_have_count(0)
