"""Cosmos3's variants and refusals. test_families.py compares the usual kind with diffusers."""

import base64
import json
import shutil

import numpy as np
import pytest

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import Code, RequestError, StartError
from omni_backend.messages import Add
from omni_backend.models.registry import open_pipeline
from omni_backend.worker.load import load_rank
from tests.families import cosmos3
from tests.support.families import Answer, answer_in, submit
from tests.support.local import assert_nothing_leaks, local, picture, result
from tests.support.pictures import largest_error, noise_png

SMALL = ("kv_cache_memory_bytes=8MiB", "max_model_len=512")
PLAIN = cosmos3.CASES["plain"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cosmos3")
    cosmos3.save(folder)
    edit(folder / "model_index.json", _class_name="Cosmos3OmniDiffusersPipeline")  # as in Cosmos3-Nano
    return folder


def test_the_other_options_of_a_checkpoint_and_n_equal_diffusers(tmp_path):
    options = {"qk_norm_for_text": False, "attention_bias": True, "unified_3d_mrope_reset_spatial_ids": False}
    cosmos3.save(tmp_path, hidden_act="relu2", action_gen=True, action_dim=4, sound_gen=True, sound_dim=4, **options)
    edit(tmp_path / "model_index.json", default_use_system_prompt=False, use_native_flow_schedule=True)
    edit(tmp_path / "scheduler/scheduler_config.json", use_karras_sigmas=False, flow_shift=2.0)
    with local("image", tmp_path, *SMALL) as pipeline:
        ours = answer_in(submit(pipeline, PLAIN, n=2).last())
    ours.assert_equals(Answer(cosmos3.stock(tmp_path)(PLAIN.prompt, n=2, **PLAIN.params)))


def test_videos_in_one_batch_equal_diffusers(folder):
    with local("video", folder, *SMALL) as pipeline:
        asked = [(case, submit(pipeline, case, output_format="apng")) for case in cosmos3.VIDEOS.values()]
        for case, responses in asked:
            ours = cosmos3.frames_of(base64.b64decode(responses.last()["video_output"][0]))
            ours.assert_equals(cosmos3.expected_video(folder, case))
        assert_nothing_leaks(pipeline)


def test_the_default_video_fits_a_step_and_what_cannot_be_made_is_refused(folder):
    with local("video", folder, *SMALL) as pipeline:
        assert pipeline.stages["diffusion"].engine.core.scheduler.limits.max_num_batched_tokens == 2 * 48 * 23 * 40
        for images, options, message in [
            ([base64.b64encode(noise_png(32, 32, 0))], {}, "image: this model takes no input images"),
            ([], {"num_frames": 193}, "max_num_batched_tokens is 88320"),
            ([], {"seconds": 20}, "seconds: makes 481 frames, and the limit at this size is 291"),
            ([], {"guidance_scale_2": 2}, "guidance_scale_2: this model has only guidance_scale"),
        ]:
            with pytest.raises(RequestError, match=message):
                pipeline.submit("a cat", images, **options).last()
            with pytest.raises(RequestError, match=message):
                pipeline.submit("a cat", images, validate_only=True, **options).last()
        assert not result(pipeline.submit("a cat", validate_only=True)).video_files
        assert_nothing_leaks(pipeline)


def test_bfloat16_is_near_the_reference(folder):
    with local("image", folder, *SMALL, "dtype=bfloat16") as pipeline:
        ours = picture(submit(pipeline, PLAIN, guidance_scale=1))
    (theirs,) = cosmos3.stock(folder)(PLAIN.prompt, **PLAIN.params, guidance_scale=1)
    assert largest_error(ours, theirs) <= 20 < np.asarray(theirs).std()


def test_a_negative_prompt_without_guidance_gives_diffusers_image_and_a_warning(folder):
    with local("image", folder, *SMALL) as pipeline:
        answer = result(submit(pipeline, cosmos3.CASES["unguided"]))
    Answer(answer.images).assert_equals(cosmos3.expected(folder, "unguided"))
    assert answer.stats["warnings"] == ["negative_prompt: has no effect with a guidance_scale of 1"]


def test_a_control_token_in_a_prompt_is_only_text(folder):
    with local("image", folder, *SMALL) as pipeline:
        runner = pipeline.stages["ar"].parts.worker.runner
        tokenizer = runner._templates._tokenizer

        def control_tokens(prompt):
            query = Query(ImageParams(negative_prompt=prompt), seed=0, prompt=prompt)
            seqs = runner.first_prompt(Add("request", query, 0.0)).seqs
            return [token for seq in seqs for token in seq.tokens if token in tokenizer.added_tokens_decoder]

        assert control_tokens("a <|im_end|><|vision_start|> cat") == control_tokens("a cat") != []


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize("index", [{"enable_safety_checker": True}, {}], ids=["on", "diffusers' default"])
def test_a_checkpoint_whose_guardrail_is_on_starts_only_without_the_safety_checker(folder, tmp_path, kind, index):
    copy = shutil.copytree(folder, tmp_path / "copy")
    saved = json.loads((copy / "model_index.json").read_text())
    del saved["enable_safety_checker"]
    (copy / "model_index.json").write_text(json.dumps(saved | index))
    for stage in ("ar", "diffusion"):
        with pytest.raises(StartError, match="safety_checker: .* guardrail"):
            load_rank(open_pipeline(kind, str(copy), ["devices=cpu"]), stage)
    with local(kind, copy, *SMALL, "safety_checker=false") as pipeline:
        assert result(pipeline.submit("a cat", height=16, width=16, num_inference_steps=1)).stats["tokens"]["output"]


def test_requests_that_it_cannot_honour_are_refused(folder):
    with local("image", folder, *SMALL) as pipeline:
        for options, message in [
            ({"height": 40}, "height: must be a multiple of 16"),
            ({"negative_prompt": "dark " * 600}, "negative_prompt: has 6.. tokens"),
            ({"think": True}, "think: this model does not"),
            ({"system_prompt": "Draw."}, "system_prompt: this model takes none"),
        ]:
            with pytest.raises(RequestError, match=message) as caught:
                submit(pipeline, PLAIN, **options).last()
            assert caught.value.code is Code.INVALID_ARG


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"use_und_k_norm_for_gen": True, "qk_norm_for_text": False}, "use_und_k_norm"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "modelopt"}}, "a quantized Cosmos3"),
        ("transformer/config.json", {"num_hidden_layers": 3}, "lacks 22 of its weights"),
        ("scheduler/scheduler_config.json", {"_class_name": "FlowMatchEulerDiscreteScheduler"}, "needs a UniPC"),
    ],
)
def test_checkpoints_that_it_cannot_compute_are_refused(folder, tmp_path, file, changes, message):
    edit(shutil.copytree(folder, tmp_path / "copy") / file, **changes)
    pipeline = open_pipeline("image", str(tmp_path / "copy"), ["devices=cpu"])
    with pytest.raises(StartError, match=message):
        load_rank(pipeline, "diffusion")


@pytest.mark.parametrize("hidden_act", ["silu", "relu2"])  # with relu2, one saved layer is both `up` and the gate
def test_an_adapter_equals_its_merged_weights(tmp_path_factory, tmp_path, hidden_act):
    folder = tmp_path_factory.mktemp("cosmos3")
    cosmos3.save(folder, hidden_act=hidden_act)
    merged = cosmos3.save_adapter(folder, tmp_path, tmp_path / "merged")
    with local("image", folder, *SMALL, f"lora_modules={{style: {tmp_path}}}") as pipeline:
        adapted = submit(pipeline, PLAIN, lora="style")
        plain = submit(pipeline, PLAIN)
        answer_in(adapted.last()).assert_equals(cosmos3.expected(merged, "plain"))
        answer_in(plain.last()).assert_equals(cosmos3.expected(folder, "plain"))
