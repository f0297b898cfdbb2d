import io
import random
import re

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention

from omni_backend.errors import RequestError, StartError
from omni_backend.media.images import encode_image
from omni_backend.models.sketch import network
from omni_backend.models.sketch.runners import WEIGHTS
from tests.support.local import assert_nothing_leaks, local, picture, result
from tests.support.pictures import SUBJECTS, UNSEEN_WORDINGS, from_base64, judge, largest_error
from tests.support.text import save_random_model, words
from training import wordings
from training.train_sketch import draw


@pytest.fixture(scope="module")
def sketch():
    with local("image") as pipeline:
        yield pipeline


def accuracy(pipeline, forms):
    right = 0
    for number, form in enumerate(forms):
        asked = [
            pipeline.submit(form.format(colour=colour, shape=shape, place=place), seed=100 * number + seed)
            for seed, (colour, shape, place) in enumerate(SUBJECTS)
        ]
        right += sum(judge(picture(each)) == subject for each, subject in zip(asked, SUBJECTS, strict=True))
    return right / (len(forms) * len(SUBJECTS))


def test_the_judge_reads_drawn_pictures_and_refuses_noise():
    def as_picture(pixels):
        return Image.fromarray(((pixels + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())

    rng = random.Random(0)
    assert [judge(as_picture(draw(rng, subject))) for subject in SUBJECTS] == SUBJECTS
    assert judge(as_picture(torch.rand(3, 64, 64) * 2 - 1)) is None
    assert judge(as_picture(torch.ones(3, 64, 64))) is None


def test_the_unseen_wordings_were_not_trained_on():
    def normal(text):
        return " ".join(re.findall(r"\w+|[(@]", text.lower()))

    rng = random.Random(0)
    trained = {normal(wordings.wording(rng, "red", "square", "left", ["x"])) for _ in range(50_000)}
    for form in UNSEEN_WORDINGS:
        unseen = normal(form.format(colour="red", shape="square", place="left"))
        assert not any(unseen in text for text in trained)


@pytest.mark.parametrize("forms", [UNSEEN_WORDINGS[:2], pytest.param(UNSEEN_WORDINGS, marks=pytest.mark.long)])
def test_unseen_wordings_give_the_right_colour_shape_and_place(sketch, forms):
    share = accuracy(sketch, forms)
    print(f"right in all three: {share:.3f}")
    assert share >= 0.9
    assert_nothing_leaks(sketch)


@pytest.mark.parametrize(
    ("prompt", "warning"),
    [
        ("an orange circle", "names the colour orange"),
        ("A WHITE square on the left", "names the colour white"),
        ("a red circle on a pink background", "names the colour pink"),
        ("a mauve triangle", "names no colour that the model knows"),
        ("a red star", "names no shape"),
        ("a red balloon", "names no shape"),
        ("a violet disc on a white background", None),
        ("Red circles, on white", None),
    ],
)
def test_what_it_was_not_trained_to_draw_gets_a_warning(sketch, prompt, warning):
    warnings = result(sketch.submit(prompt, num_inference_steps=1)).stats.get("warnings", [])
    assert [each.partition(",")[0] for each in warnings] == ([f"text_input: {warning}"] if warning else [])


def test_with_the_transferred_pages_zeroed_it_falls_to_chance():
    with local("image", None, "enable_prefix_caching=false") as pipeline:
        stage = pipeline.stages["diffusion"]
        read_ended = stage.engine.read_ended
        pages = stage.parts.worker.cache.tensor

        def zero_then_report(transfer_id, error):
            for entry in list(stage.engine.core.scheduler.requests.values()):
                if entry.add.ticket.transfer_id == transfer_id:
                    pages[[page for seq in entry.pages for page in seq]] = 0
            read_ended(transfer_id, error)

        stage.engine.read_ended = zero_then_report
        share = accuracy(pipeline, UNSEEN_WORDINGS[:1])
    print(f"right in all three: {share:.3f}")
    assert share <= 4 / len(SUBJECTS)  # chance is 1 in 90


def test_a_picture_does_not_depend_on_its_neighbours(sketch):
    alone = picture(sketch.submit("a blue square at the top", seed=3))
    crowd = [sketch.submit("a red circle " * i, seed=i, num_inference_steps=i + 1, guidance_scale=i) for i in range(10)]
    together = picture(sketch.submit("a blue square at the top", seed=3))
    assert largest_error(alone, together) <= 1
    assert len({picture(each).tobytes() for each in crowd}) == 10


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 33])
@torch.inference_mode()
def test_prompts_around_a_page_boundary_draw_as_from_transformers_own_cache(sketch, smollm, length):
    model = network.SketchNetwork()
    model.load_state_dict(load_file(WEIGHTS))
    prompt = words(length - 1)
    cache = smollm.model(torch.tensor([[1, *smollm.tokenizer.encode(prompt)]]), use_cache=True).cache

    def attend(index, query):
        layer = cache.layers[network.LAYERS[index]]
        assert layer.keys.shape[2] == length
        return scaled_dot_product_attention(query.transpose(0, 1), layer.keys[0], layer.values[0]).transpose(0, 1)

    noise = torch.randn((1, 3, 64, 64), generator=torch.Generator().manual_seed(1))
    expected = Image.open(io.BytesIO(encode_image(model(noise, torch.ones(1), model.read(1, attend))[0], "png")))
    assert largest_error(picture(sketch.submit(prompt, seed=1, num_inference_steps=1, guidance_scale=1)), expected) <= 1


def test_n_pictures_differ_and_all_match_the_prompt(sketch):
    pictures = list(
        map(from_base64, sketch.submit("a green triangle on the right", n=3, seed=1).last()["image_output"])
    )
    assert [judge(each) for each in pictures] == [("green", "triangle", "right")] * 3
    assert len({each.tobytes() for each in pictures}) == 3


def test_the_inline_connector_gives_the_same_picture(sketch):
    prompt = "please draw a purple circle at the bottom of the picture, on a white background, and nothing else"
    with local("image", None, "kv_transfer_config.kv_connector=inline") as inline:
        assert largest_error(picture(inline.submit(prompt, seed=5)), picture(sketch.submit(prompt, seed=5))) <= 1
        assert_nothing_leaks(inline)


@pytest.mark.parametrize("options", [{"height": 128}, {"width": 32}, {"img_guidance_scale": 2}])
def test_what_it_cannot_do_is_refused(sketch, options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))}: the sketch model"):
        sketch.submit("a red circle", **options).last()


def test_another_language_model_is_refused(tmp_path):
    with pytest.raises(StartError, match="reads only HuggingFaceTB/SmolLM2"):
        local("image", save_random_model(tmp_path, "llama"))


def test_the_weights_are_under_12_mb():
    assert WEIGHTS.stat().st_size < 12_000_000
