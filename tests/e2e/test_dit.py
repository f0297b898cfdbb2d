"""FLUX, Qwen-Image, Z-Image and Wan through Triton, against diffusers' pipelines."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import yaml
from PIL import Image, ImageOps

from tests.families import dit
from tests.support.pictures import file_of
from tests.support.server import Served, eventually

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")

VIDEO = dit.CASES["wan22-image"]["edit"]


@pytest.fixture(scope="module")
def server(dit_folder, dit_adapter, tmp_path_factory):
    """FLUX in one stage, and Wan in three."""
    roles = {"encoder": "encode", "diffusion": "diffuse", "vae": "render"}
    pipelines = {
        "image": {"model": str(dit_folder("flux")), "lora_modules": {"own": str(dit_adapter("flux"))}},
        "video": {"model": str(dit_folder("wan22-image")), "stages": {k: {"role": v} for k, v in roles.items()}},
    }
    folder = tmp_path_factory.mktemp("pipelines")
    for kind, settings in pipelines.items():
        (folder / f"{kind}.yaml").write_text(yaml.safe_dump({"version": 2, "kind": kind, **settings}, sort_keys=False))
    with Served(*sorted(folder.iterdir()), "--set=dtype=float32", openai=True) as server:
        yield server
        server.assert_nothing_leaks()


@pytest.fixture(scope="module")
def api(server):
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0, timeout=120) as client:
        yield client


def at_once(server, kind, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: case.ask(server.client, kind), cases))


def test_flux_equals_its_pipelines(server, dit_folder, dit_adapter):
    cases = [*dit.CASES["flux"].values(), *dit.mixed("flux")]
    for found, case in zip(at_once(server, "image", cases), cases, strict=True):
        dit.check(found, case, dit_folder("flux"), dit_adapter("flux"))


def test_the_openai_package_edits_where_a_mask_is_transparent(api, dit_folder):
    case, mask = dit.CASES["flux"]["masked"], Image.open(io.BytesIO(dit.PHOTO))
    mask.putalpha(ImageOps.invert(Image.open(io.BytesIO(case.mask))))
    more = {name: case.params[name] for name in ("seed", "num_inference_steps", "strength")}
    answer = api.images.edit(image=dit.PHOTO, mask=file_of(mask), prompt=case.prompt, size="64x48", extra_body=more)
    dit.check(dit.frames_of(base64.b64decode(answer.data[0].b64_json)), case, dit_folder("flux"))


def test_the_openai_package_makes_a_video_from_an_image_through_three_stages(server, api, dit_folder):
    more = {name: value for name, value in VIDEO.params.items() if name not in ("width", "height")}
    video = api.videos.create_and_poll(
        prompt=VIDEO.prompt, input_reference=dit.PHOTO, size="48x32", extra_body=more, poll_interval_ms=50
    )
    dit.check(dit.frames_of(api.videos.download_content(video.id).content), VIDEO, dit_folder("wan22-image"))
    for stage in ("diffusion", "vae"):
        assert server.metric("omni_kv_transfer_bytes_total", stage=stage, connector="nixl") > 0


def test_a_cancel_in_mid_video_stops_it_and_leaks_nothing(server):
    def steps():
        return server.metric("omni_batch_size_count", pipeline="video", stage="diffusion")

    before, endless = steps(), VIDEO.params | {"num_inference_steps": 1000, "num_frames": 201, "width": 128}
    with closing(server.client.stream("video", "it moves", images=[dit.PHOTO], **endless)) as stream:
        assert [next(stream).progress.step for _ in range(2)] == [1, 2]
    server.assert_nothing_leaks()
    assert steps() - before < 500


@pytest.mark.parametrize("stage", ["diffusion", *(pytest.param(x, marks=pytest.mark.long) for x in ("encoder", "vae"))])
def test_a_stage_that_is_killed_in_mid_video_loses_no_request(server, dit_folder, stage):
    case = VIDEO.but(num_inference_steps=60)
    with ThreadPoolExecutor(3) as pool:
        asked = [pool.submit(case.ask, server.client, "video")]
        with closing(server.client.stream("video", case.prompt, images=case.images, **case.params)) as stream:
            next(stream)
            server.signal(f"video_{stage} worker")
            asked.append(pool.submit(case.ask, server.client, "video"))
            *_, last = stream
        for found in (dit.frames_of(*last.video_files), *(each.result() for each in asked)):
            dit.check(found, case, dit_folder("wan22-image"))
    eventually(server.healthy)
    server.assert_nothing_leaks()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", dit.SPLITS)
def test_each_model_equals_its_pipelines_alone_and_in_a_mixed_batch(dit_folder, dit_adapter, name, ranks):
    """Over two ranks, the prompt is encoded in a stage of its own."""
    folder, adapter, kind = dit_folder(name), dit_adapter(name), dit.kind_of(name)
    settings = ["dtype=float32", f"lora_modules.own={adapter}", "stages.diffusion.admission_wait_ms=1000"]
    settings[:0] = [*dit.TWO, f"{dit.SPLITS[name]}_parallel_size=2"] if ranks > 1 else []
    with Served(kind, "--model", folder, *(f"--set={each}" for each in settings), name=kind) as server:
        for case in dit.CASES[name].values():
            dit.check(case.ask(server.client, kind), case, folder)
        for found, case in zip(at_once(server, kind, dit.mixed(name)), dit.mixed(name), strict=True):
            dit.check(found, case, folder, adapter)
        alone, steps = (server.metric("omni_batch_size_bucket", stage="diffusion", le=le) for le in ("1", "+Inf"))
        assert alone < steps or name in ("kontext", "qwen-edit", "qwen-edit-plus")  # whose edits each fill a step
        server.assert_nothing_leaks()
