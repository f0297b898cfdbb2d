"""OmniGen through Triton, against diffusers' pipeline."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_backend.gateway.images import data_url
from omni_backend.models.omnigen.prompt import NEGATIVE_PROMPT
from omni_client import OmniError
from tests.support.pictures import from_base64, largest_error, noise_png
from tests.support.server import Served
from tests.support.text import words

EDIT = "make <img><|image_1|></img> look like winter"
SMALL = {"height": 32, "width": 32, "num_inference_steps": 3}
CASES = {
    "short": ("a cat", {"height": 64, "width": 64, "num_inference_steps": 5}),
    "empty": ("", SMALL),
    "longer than the negative": (
        words(110),
        {"height": 32, "width": 64, "num_inference_steps": 4, "guidance_scale": 5},
    ),
    "long rope by its size": ("a dog", {"height": 256, "width": 208, "num_inference_steps": 2, "guidance_scale": 1}),
    "long rope by its prompt": (words(230), {"height": 16, "width": 48, "num_inference_steps": 7}),
    "long rope by the negative prompt": ("a dog", {"height": 160, "width": 256, "num_inference_steps": 2}),
    "three at once": ("a bird", {"n": 3, "guidance_scale": 0, **SMALL}),
    "an input image": (EDIT, {"images": [noise_png(90, 70, 1)], "img_guidance_scale": 2.2, **SMALL}),
    "two of an edit": (EDIT, {"images": [noise_png(300, 200, 2)], "max_input_image_size": 96, "n": 2, **SMALL}),
    "two input images": (
        "put <img><|image_2|></img> beside <img><|image_1|></img>",
        {"images": [noise_png(64, 64, 3), noise_png(32, 112, 4)], "height": 48, "width": 80, "num_inference_steps": 4},
    ),
}


@pytest.fixture(scope="module")
def server(omnigen_folder):
    budgets = ["stages.ar.max_num_batched_tokens=48", "stages.diffusion.max_num_batched_tokens=1000"]
    with Served(
        "--model", omnigen_folder, *(f"--set={each}" for each in ["dtype=float32", *budgets]), openai=True
    ) as server:
        yield server
        server.assert_nothing_leaks()


@pytest.fixture(scope="module")
def expected(stock_omnigen):
    return functools.cache(lambda name: stock_omnigen(CASES[name][0], seed=len(name), **CASES[name][1]))


def error_of(server, expected, name, **extra):
    result = server.client.image(CASES[name][0], seed=len(name), **CASES[name][1], **extra)
    return max(largest_error(*pair) for pair in zip(result.images, expected(name), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_alone_it_equals_diffusers(server, expected, name):
    assert error_of(server, expected, name) <= 2


@pytest.mark.parametrize("salt", ["", "cold"], ids=["from the cache", "cold"])
def test_in_a_mixed_batch_it_equals_diffusers(server, expected, salt):
    def alone_and_all():
        return [server.metric("omni_batch_size_bucket", stage="diffusion", le=le) for le in ("1", "+Inf")]

    for name in CASES:
        expected(name)
    before = alone_and_all()
    with ThreadPoolExecutor(2 * len(CASES)) as pool:
        errors = list(pool.map(lambda name: error_of(server, expected, name, cache_salt=salt), [*CASES] * 2))
    print("largest error:", max(errors))
    assert max(errors) <= 2
    server.assert_nothing_leaks()
    alone, steps = (after - start for after, start in zip(alone_and_all(), before, strict=True))
    assert alone < steps, "no step was shared"


def test_the_comparison_would_notice_one_changed_word(stock_omnigen, expected):
    assert largest_error(stock_omnigen("a cow", seed=len("short"), **CASES["short"][1])[0], expected("short")[0]) > 10


@pytest.mark.parametrize("length", [17, 31, 32, 33])  # the template alone has 17
def test_rows_around_a_page_boundary_equal_diffusers(server, stock_omnigen, length):
    processor = stock_omnigen.pipeline.multimodal_processor
    prompts = (words(count) for count in range(40))
    prompt = next(p for p in prompts if len(processor.process_multi_modal_prompt(p, None)["input_ids"]) == length)
    ours = server.client.image(prompt, seed=1, **SMALL).images[0]
    assert largest_error(ours, stock_omnigen(prompt, seed=1, **SMALL)[0]) <= 2


def test_a_negative_prompt_equals_diffusers_with_that_prompt(server, stock_omnigen, monkeypatch):
    call = type(stock_omnigen.pipeline.multimodal_processor).__call__
    monkeypatch.setattr(
        type(stock_omnigen.pipeline.multimodal_processor),
        "__call__",
        functools.partialmethod(call, negative_prompt="fog"),
    )
    ours = server.client.image("a cat on a hill", seed=2, negative_prompt="fog", **SMALL).images[0]
    assert largest_error(ours, stock_omnigen("a cat on a hill", seed=2, **SMALL)[0]) <= 2


def test_another_image_of_the_same_size_hits_no_page_of_the_first(server, stock_omnigen):
    prompt = EDIT + words(20)  # a hit cannot end inside the image, so a page must end after it

    def edit(number):
        options = {"images": [noise_png(96, 96, number)], "seed": 1, **SMALL}
        result = server.client.image(prompt, cache_salt="images", **options)
        assert largest_error(result.images[0], stock_omnigen(prompt, **options)[0]) <= 2
        return [stage["cached_tokens"] for stage in result.stats["stages"].values()]

    first = edit(10)
    other = edit(11)
    again = edit(11)
    assert first == [0, 0]
    negative = len(
        stock_omnigen.pipeline.multimodal_processor.process_multi_modal_prompt(NEGATIVE_PROMPT, None)["input_ids"]
    )
    assert other == [negative // 16 * 16] * 2  # both other rows have the image in their first page
    assert all(same > different for same, different in zip(again, other, strict=True))


def test_a_request_that_only_the_diffusion_stage_refuses_frees_the_producer_at_once(server):
    with pytest.raises(OmniError, match="height and width: a step at this size takes 2050 tokens") as error:
        server.client.image("a cat", height=512, width=512)
    assert error.value.code == "INVALID_ARG"
    server.assert_nothing_leaks(seconds=3)  # the lease is 30


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a cat", {"height": 100}, "height: must be a multiple of 16"),
        ("a cat", {"images": [noise_png(32, 32, 0)]}, "text_input: must place image 1"),
        (EDIT, {}, "text_input: has a placeholder for an image that is not among the 0"),
        (EDIT, {"images": [noise_png(64, 64, 0)[:500]]}, r"image\[0\]: is corrupt"),
        (EDIT, {"images": [noise_png(256, 256, 0)]}, "image: takes 256 tokens in one step"),
        (EDIT * 17, {"images": [noise_png(32, 32, 0)]}, "has 17 image placeholders"),
    ],
    ids=range(6),
)
def test_bad_requests_are_refused(server, prompt, options, message):
    with pytest.raises(OmniError, match=message) as error:
        server.client.image(prompt, **SMALL | options)
    assert error.value.code == "INVALID_ARG"


def test_openais_edits_place_the_picture_and_equal_diffusers(server, api, stock_omnigen):
    file = noise_png(32, 48, 5)
    size = {"height": 32, "width": 64, "num_inference_steps": 3}
    (expected,) = stock_omnigen("<img><|image_1|></img> in winter", seed=1, images=[file], **size)
    options = {"prompt": "in winter", "size": "64x32", "extra_body": {"seed": 1, "num_inference_steps": 3}}
    whole = api.images.edit(image=("a.png", file), model="image", **options)
    api._strict_response_validation = False  # a picture has no `usage` in tokens
    events = list(api.images.edit(image=[("a.png", file)], stream=True, partial_images=2, **options))
    parts = [{"type": "text", "text": "in winter"}, {"type": "image_url", "image_url": {"url": data_url(file, "png")}}]
    chat = api.chat.completions.create(
        model="image", messages=[{"role": "user", "content": parts}], seed=1, extra_body=size
    )
    assert [event.type for event in events] == ["image_edit.partial_image"] * 2 + ["image_edit.completed"]
    for ours in (whole.data[0].b64_json, events[-1].b64_json, chat.choices[0].message.content[0]["image_url"]["url"]):
        assert largest_error(from_base64(ours.rpartition(",")[2]), expected) <= 2
