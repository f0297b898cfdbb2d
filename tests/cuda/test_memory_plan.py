"""The memory plan of the published models, from their configs alone, on GPUs of 80 GB."""

import os
import re
from collections import defaultdict

import pytest

from omni_backend.bench import published, published_dit
from omni_backend.errors import StartError
from omni_backend.host.rundir import RunDir
from omni_backend.launch.export import export
from omni_backend.launch.server import Addresses
from omni_backend.launch.supervisor import Supervisor
from omni_backend.layers.linear import Linear
from omni_backend.layers.quantization.fp8 import ROWS_AT_ONCE
from omni_backend.models.registry import open_pipeline
from omni_backend.worker import estimate, server_plan
from omni_backend.worker.estimate import footprint_of, plan_pipelines
from omni_backend.worker.load import load_rank
from omni_backend.worker.memory_plan import HOST_PROCESS_BYTES, MARGIN_BYTES, bytes_shared_with_others, total_bytes
from tests.cuda.scenarios import save_with_adapters
from tests.simulated_cuda.state import H100_BYTES as H100
from tests.support import published as more
from tests.support.fp8 import QWEN, edit_config
from tests.support.gpt_oss import save_random_gpt_oss

pytestmark = pytest.mark.simulated

GB = 1e9
KINDS = {"qwen3_omni": "speech", "qwen3_8b": "text", "qwen3_30b": "text", "wan_a14b": "video"}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folders = {}
    footprints = {}

    def make(model, *settings):
        if model not in folders:
            folders[model] = (vars(more) | vars(published_dit) | vars(published))[model](tmp_path_factory.mktemp(model))
        return open_pipeline(KINDS.get(model, "image"), str(folders[model]), settings)

    def once(pipeline, stage):
        config = pipeline.stages[stage]
        key = (
            pipeline.model_of(stage),
            stage,
            pipeline.role(stage),
            config.dtype,
            config.quantization,
            config.lora_folder,
        )
        return footprints.get(key) or footprints.setdefault(key, footprint_of(pipeline, stage))

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(estimate, "footprint_of", once)
        yield make


@pytest.fixture
def plan(monkeypatch, set_hardware):
    def plan(pipelines, gpus=1, most=0.9, total=H100, taken=0, host=512 << 30):
        set_hardware(gpus=gpus, memory_bytes=total, used_by_others=taken)
        monkeypatch.setattr(estimate, "available_bytes", lambda: host)
        found = plan_pipelines(pipelines)
        on_gpus = defaultdict(list)
        for ranks in found.values():
            assert len({rank.gpu for rank in ranks}) == len(ranks)
            for rank in ranks:
                on_gpus[rank.gpu].append(rank)
        assert max(map(total_bytes, on_gpus.values())) <= most * total
        return found

    return plan


def weights(ranks):
    return sum(rank.weights for rank in ranks) / GB


def advice(error):
    return re.findall(r"(?:--set |has (?=no ))((?:no )?\S+)", str(error.value))


def test_qwen3_omni_on_one_gpu(pipeline, plan):
    found = plan([pipeline("qwen3_omni")], most=0.95)
    (thinker,), (talker,), (codec,) = found.values()
    parameters = 35_259_818_545
    routers = 128 * (48 * 2048 + 20 * 1024)  # are kept in float32
    audio_positions = 1500 * 1280  # a buffer of the audio encoder, in float32
    expected = 2 * (parameters + routers) + 4 * audio_positions
    assert sum(map(weights, found.values())) == pytest.approx(expected / GB, rel=1e-4)
    assert (round(thinker.weights / GB, 1), round(talker.weights / GB, 1), codec.pool) == (63.5, 6.7, 0)
    assert min(thinker.pool / (2 * 2 * 50 * 4 * 128), talker.pool / (2 * 2 * 20 * 2 * 128)) >= 32_000  # tokens


def test_qwen3_omni_on_eight_gpus_gives_each_stage_its_own(pipeline, plan):
    (thinker,), (talker,), (codec,) = plan([pipeline("qwen3_omni")], 8).values()
    assert (thinker.gpu, talker.gpu, codec.gpu) == (0, 1, 2)
    assert thinker.budget == pytest.approx(0.9 * H100, rel=1e-4) and thinker.pool > 9 * GB


def test_hunyuan_image3_on_eight_gpus_is_refused_with_the_split_that_fits(pipeline, plan):
    with pytest.raises(StartError, match=r"GPU \d has 80.8 GB for us, .* \(16\d.\d GB of weights") as error:
        plan([pipeline("hunyuan_image3")], 8)
    assert advice(error) == ["stages.ar.tensor_parallel_size=4", "stages.diffusion.tensor_parallel_size=4"]
    ar, diffusion = plan([pipeline("hunyuan_image3", *advice(error))], 8).values()
    assert sorted(rank.gpu for rank in ar + diffusion) == list(range(8))
    # The blocks: 32 of attention, a router in float32, and 65 experts.
    blocks = 2 * 32 * 4096 * (4096 + 2 * 1024 + 4096 + 2 * 64 + 65 * 3 * 3072) / GB
    assert [rank.weights / GB for rank in ar[1:] + diffusion[1:]] == pytest.approx([blocks / 4] * 6, rel=1e-4)
    assert blocks + 2 < weights(ar) < blocks + 6 and min(rank.pool for rank in ar + diffusion) > 10 * GB


def test_hunyuan_image3_fits_four_gpus_because_its_stages_share_the_blocks(pipeline, plan):
    with pytest.raises(StartError) as error:
        plan([pipeline("hunyuan_image3")], 4)
    assert advice(error) == ["stages.ar.tensor_parallel_size=4", "stages.diffusion.tensor_parallel_size=4"]
    found = plan([pipeline("hunyuan_image3", *advice(error))], 4, most=0.95)
    ar, diffusion = found.values()
    assert [rank.gpu for rank in ar] == [rank.gpu for rank in diffusion] == [0, 1, 2, 3]
    matrices = 2 * 32 * 4096 * (4096 + 2 * 1024 + 4096 + 65 * 3 * 3072)
    first, *others = (bytes_shared_with_others(rank, found) for rank in diffusion)
    assert others == [matrices // 4] * 3 and first > matrices // 4  # the first ranks share the patch embedding too
    assert min(rank.pool for rank in ar + diffusion) >= 32_768 * (32 * 2 * 2 * 128 * 2)  # tokens, and bytes of each
    with pytest.raises(StartError) as error:
        plan([pipeline("hunyuan_image3", "tensor_parallel_size=4", "share_weights=false")], 4)
    assert advice(error) == ["stages.ar.share_weights=true", "stages.diffusion.share_weights=true"]


def test_stages_that_share_are_put_together_only_if_nothing_else_fits(pipeline, plan):
    def gpus(total):
        found = plan([pipeline("bagel"), pipeline("qwen3_8b", "kv_cache_memory_bytes=8GB")], 2, 0.95, total)
        return [rank.gpu for (rank,) in found.values()]

    assert gpus(H100) == [0, 1, 1]
    assert gpus(50 << 30) == [0, 0, 1]


@pytest.mark.parametrize("setting", ["dtype=float16", "quantization=fp8", "share_weights=false", "cpu_offload=true"])
def test_weights_in_another_form_are_not_counted_as_shared(pipeline, plan, setting):
    def shared(*settings):
        found = plan([pipeline("qwen3_8b"), pipeline("qwen3_8b", "name=other", *settings)])
        return bytes_shared_with_others(found["text_ar"][0], found)

    assert shared() == pytest.approx(2 * 8_190_735_360, rel=1e-4)
    assert shared(setting) < 0.1 * shared()


def test_bagel_on_one_gpu(pipeline, plan):
    (ar,), (diffusion,) = plan([pipeline("bagel")]).values()
    assert ar.weights / GB == pytest.approx(29.21 + 0.07, abs=0.02)  # its file, and the VAE's encoder
    assert diffusion.weights / GB == pytest.approx(26.3, abs=0.1)
    assert ar.pool == diffusion.pool > 4 * GB


def test_three_pipelines_share_one_gpu(pipeline, plan):
    found = plan([pipeline("omnigen"), pipeline("qwen3_8b"), open_pipeline("speech")], most=0.95)
    assert list(found) == ["image_ar", "image_diffusion", "text_ar", "speech_asr", "speech_ar"]  # Piper is on the CPU
    assert weights(found["text_ar"]) == pytest.approx(2 * 8_190_735_360 / GB, rel=1e-6)
    token_bytes = {
        "image_ar": 32 * 32 * 96,
        "image_diffusion": 32 * 32 * 96,
        "text_ar": 36 * 8 * 128,
        "speech_ar": 30 * 3 * 64,
    }
    tokens = [found[model][0].pool / (4 * size) for model, size in token_bytes.items()]
    assert 32_000 < min(tokens) <= max(tokens) < min(tokens) + 5_000, tokens


def test_the_language_model_gets_the_memory_that_whispers_pool_cannot_use(plan):
    (asr,), (ar,) = plan([open_pipeline("speech")]).values()
    assert asr.pool < 2 * GB
    assert asr.budget + ar.budget == pytest.approx(0.9 * H100, rel=1e-4)


def test_the_three_default_pipelines_share_a_small_gpu(plan):
    found = plan([open_pipeline(kind) for kind in ("image", "text", "speech")], total=16 << 30)
    assert [bool(rank.pool) for (rank,) in found.values()] == [True] * 5


def test_replicas_spread_and_named_devices_hold(pipeline, plan):
    found = plan([pipeline("omnigen", "stages.ar.devices=1", "stages.diffusion.num_replicas=2")], 3)
    assert {model: rank.gpu for model, (rank,) in found.items()} == {
        "image_ar": 1,
        "image_diffusion": 0,
        "image_diffusion_1": 2,
    }
    found = plan(
        [pipeline("omnigen", 'stages.diffusion={devices: "3,1,0,2", num_replicas: 3, cfg_parallel_size: 2}')], 5
    )
    assert [[rank.gpu for rank in ranks] for ranks in found.values()] == [[4], [3, 1], [0, 2], [3, 1]]


def test_what_others_use_of_a_gpu_is_left_to_them(pipeline, plan):
    ((alone,),) = plan([pipeline("qwen3_8b")], taken=50 << 30).values()
    assert H100 - (52 << 30) < alone.budget < H100 - (50 << 30)
    ((moved,),) = plan([pipeline("qwen3_8b")], 2, taken=50 << 30).values()
    assert moved.gpu == 1


def test_a_pipelines_share_and_a_pools_size_hold_and_the_others_get_the_rest(pipeline, plan):
    found = plan([pipeline("omnigen", "gpu_memory_utilization=0.4"), pipeline("qwen3_8b", "kv_cache_memory_bytes=1GB")])
    assert total_bytes(found["image_ar"] + found["image_diffusion"]) == pytest.approx(0.4 * H100, rel=1e-4)
    assert found["text_ar"][0].pool == GB


@pytest.mark.parametrize(
    ("model", "settings", "gpus", "gib", "expected"),
    [
        ("bagel", [], 1, 32, ["stages.ar.quantization=fp8", "stages.diffusion.quantization=fp8"]),
        ("bagel", ["devices=0", "share_weights=false"], 2, 48, ["stages.ar.devices=auto"]),
        ("qwen3_8b", ["kv_cache_memory_bytes=70GB"], 1, 80, ["no kv_cache_memory_bytes"]),
        ("qwen3_8b", ["gpu_memory_utilization=0.1"], 1, 80, ["no gpu_memory_utilization"]),
        ("qwen3_8b", ["num_replicas=8"], 1, 20, ["stages.ar.num_replicas=1"]),
        ("qwen3_omni", [], 2, 48, ["stages.thinker.tensor_parallel_size=2"]),
        ("qwen3_omni", [], 1, 24, ["stages.thinker.devices=cpu"]),
    ],
    ids=range(7),
)
def test_a_refusal_names_a_setting_with_which_it_fits(pipeline, plan, model, settings, gpus, gib, expected):
    with pytest.raises(StartError, match="^memory: GPU") as error:
        plan([pipeline(model, *settings)], gpus, total=gib << 30)
    assert advice(error) == expected
    followed = [] if expected[0].startswith("no ") else [*settings, *expected]
    assert plan([pipeline(model, *followed)], gpus, 0.95, total=gib << 30)


@pytest.fixture
def one_gpu(set_hardware):
    set_hardware(gpus=1)


def test_the_stages_of_a_repository_get_one_plan_and_a_later_one_what_is_left(pipeline, one_gpu, tmp_path, monkeypatch):
    text = pipeline("qwen3_8b")
    image = pipeline("bagel", "quantization=fp8")
    broken = open_pipeline("text", str(tmp_path), ["name=broken"])
    export([text, image, broken], tmp_path / "models")
    monkeypatch.setattr("omni_backend.host.rundir.ROOT", tmp_path)
    run = RunDir(os.getpid())
    planned = server_plan._plan_in_child
    plans = []
    monkeypatch.setattr(server_plan, "_plan_in_child", lambda *arguments: plans.append(1) or planned(*arguments))
    asking = [(text, "ar"), (image, "diffusion"), (image, "ar"), (text, "ar")]
    ranks = [server_plan.memory_budgets_in(run, tmp_path / "models", *each, 0)[0] for each in asking]
    assert len(plans) == 1 and ranks[0] == ranks[3]
    assert total_bytes(ranks[:3]) == pytest.approx(0.9 * H100, rel=1e-4)
    with pytest.raises(StartError, match="GPU 0 has 4.3 GB for us, and would need .*: late_ar "):
        server_plan.memory_budgets_in(
            run, tmp_path / "models", pipeline("qwen3_8b", "name=late", "dtype=float16"), "ar", 0
        )

    smaller = pipeline("qwen3_8b", "kv_cache_memory_bytes=8GiB")  # as after a reload
    (rank,) = server_plan.memory_budgets_in(run, tmp_path / "models", smaller, "ar", 0)
    assert rank.pool == pytest.approx(8 << 30, rel=1e-3) and rank.pool != ranks[0].pool


def test_a_later_stage_shares_with_the_planned_ones_unless_the_checkpoint_has_changed(one_gpu, tmp_path, monkeypatch):
    folder = published.qwen3_8b(tmp_path / "model")
    text = open_pipeline("text-split", str(folder), ["kv_cache_memory_bytes=28GB"])
    export([text], tmp_path / "models")
    monkeypatch.setattr("omni_backend.host.rundir.ROOT", tmp_path)
    monkeypatch.setattr(server_plan, "_plan_in_child", server_plan._plan)
    run = RunDir(os.getpid())
    server_plan.memory_budgets_in(run, tmp_path / "models", text, "prefill", 0)
    prefill = run.enter("text_prefill")
    prefill.serve()
    reloaded = open_pipeline("text-split", str(folder), ["kv_cache_memory_bytes=29GB"])
    assert server_plan.memory_budgets_in(run, tmp_path / "models", reloaded, "decode", 0)[0].pool == 29 * GB
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(StartError, match="GPU 0 has .* text_decode"):  # a second copy does not fit
        server_plan.memory_budgets_in(run, tmp_path / "models", reloaded, "decode", 0)
    prefill.close()  # as when it is unloaded
    assert server_plan.memory_budgets_in(run, tmp_path / "models", reloaded, "decode", 0)[0].pool == 29 * GB


@pytest.mark.parametrize(
    ("kind", "settings", "gib"), [("text-split", [], 44), ("text", ["num_replicas=2"], 52), ("text", [], 24)]
)
def test_a_new_checkpoint_rolls_out_where_private_copies_fit(kind, settings, gib, set_hardware, tmp_path, monkeypatch):
    set_hardware(gpus=1, memory_bytes=gib << 30)
    settings = [*settings, "max_model_len=4096"]
    old, new = (open_pipeline(kind, str(published.qwen3_8b(tmp_path / name)), settings) for name in ("old", "new"))
    private = plan_pipelines([estimate.without_sharing(old)])
    export([old], tmp_path / "models")
    monkeypatch.setattr("omni_backend.host.rundir.ROOT", tmp_path)
    monkeypatch.setattr(server_plan, "_plan_in_child", server_plan._plan)
    stopped = []
    monkeypatch.setattr(server_plan, "_stop_workers", lambda run, models: stopped.extend(models))
    run = RunDir(os.getpid())
    replicas = [(stage, number) for stage, config in old.stages.items() for number in range(config.num_replicas)]

    def budget(pipeline, replica):
        return server_plan.memory_budgets_in(run, tmp_path / "models", pipeline, *replica)[0]

    for replica in replicas:
        budget(old, replica)
    instances = [run.enter(old.stage_model(*replica)) for replica in replicas]
    for instance in instances:
        instance.serve()
    first, *others = replicas
    during = [budget(new, first), *(budget(old, replica) for replica in others)]
    assert total_bytes(during) <= 0.95 * (gib << 30)
    assert stopped == [old.stage_model(*replica) for replica in others]
    for replica, rank in zip(replicas, during, strict=True):
        assert rank.pool > 0.5 * private[old.stage_model(*replica)][0].pool
    after = [budget(new, replica) for replica in replicas]
    assert total_bytes(after) <= 0.95 * (gib << 30) and len(stopped) == len(others)
    for instance in instances:
        instance.close()


def test_omni_serve_refuses_what_cannot_fit_before_it_looks_for_weights(pipeline, one_gpu):
    with (
        pytest.raises(StartError, match="^memory: GPU 0"),
        Supervisor([pipeline("hunyuan_image3")], Addresses.unused()),
    ):
        pass


SMALL_GPU = 24_564 << 20  # what CUDA reports of a "24 GB" one


def test_qwen_image_stays_on_a_gpu_of_80_gb_and_is_offloaded_from_one_of_24(pipeline, plan):
    ((whole,),) = plan([pipeline("qwen_image")]).values()
    # The transformer, the language model without its head, and one slice in time of the VAE.
    assert whole.weights / GB == pytest.approx(40.86 + 14.14 + 0.1, abs=0.05) and not whole.offloads
    ((small,),) = plan([pipeline("qwen_image")], total=SMALL_GPU).values()
    assert small.offloads and small.weights < 4 * GB and small.pool > 4 * GB
    with pytest.raises(StartError) as error:
        plan([pipeline("qwen_image", "cpu_offload=false")], total=SMALL_GPU)
    assert advice(error) == ["no cpu_offload"]


def test_only_the_stage_that_does_not_fit_is_offloaded(pipeline, plan):
    stages = "stages.encoder.role=encode", "stages.diffusion.role=denoise"
    (encoder,), (diffusion,) = plan([pipeline("qwen_image", *stages)], 2, total=SMALL_GPU).values()
    assert (encoder.offloads, diffusion.offloads) == (False, True) and encoder.gpu != diffusion.gpu


def test_tensor_ranks_share_out_all_of_flux_s_blocks(pipeline, plan):
    ((_, second),) = plan([pipeline("flux", "tensor_parallel_size=2")], 2).values()
    assert second.weights / GB == pytest.approx(23.67 / 2, abs=0.02)


def test_pipeline_ranks_count_flux_s_two_sizes_of_block(pipeline, plan):
    ((_, second),) = plan([pipeline("flux", "pipeline_parallel_size=2")], 2).values()
    assert 28 * 0.283 < second.weights / GB < 29 * 0.284  # it has only single blocks, which are the smaller ones


DEFAULT_VIDEO_TOKENS = 2 * 21 * 52 * 30  # 81 guided frames of 832x480


def test_wan_is_offloaded_only_to_a_host_that_has_the_room(pipeline, plan):
    ((rank,),) = plan([pipeline("wan_a14b")], host=128 << 30).values()
    assert rank.offloads
    for settings in ([], ["cpu_offload=true"]):
        with pytest.raises(StartError, match=r"the host has 32.2 GB for us, and cpu_offload would keep 67.\d GB"):
            plan([pipeline("wan_a14b", *settings)], host=32 << 30)


@pytest.mark.parametrize(
    ("total", "host", "setting"),
    [(H100, 32 << 30, "quantization=fp8"), (SMALL_GPU, 128 << 30, f"max_num_batched_tokens={DEFAULT_VIDEO_TOKENS}")],
    ids=["80 GB", "24 GB"],
)
def test_wan_s_advice_fits_the_host_and_keeps_the_default_video_possible(pipeline, plan, total, host, setting):
    with pytest.raises(StartError) as error:
        plan([pipeline("wan_a14b")], total=total, host=host)
    assert advice(error) == [f"stages.diffusion.{setting}"]
    assert plan([pipeline("wan_a14b", *advice(error))], most=0.95, total=total, host=host)


def test_no_setting_is_advised_where_only_a_smaller_video_or_a_larger_host_would_fit(pipeline, plan):
    with pytest.raises(StartError, match="No single setting makes it fit"):
        plan([pipeline("wan_a14b")], total=SMALL_GPU, host=32 << 30)


def test_the_adapters_of_a_folder_are_in_the_plan(pipeline, plan, tmp_path):
    ((plain,),) = plan([pipeline("flux")]).values()
    ((adapted,),) = plan([pipeline("flux", f"lora_folder={tmp_path}", "max_loras=8", "max_lora_rank=128")]).values()
    assert 8 * 1.76 * GB < adapted.weights - plain.weights < 8 * 3 * GB  # one on every layer takes 1.76 GB


def bytes_on_gpu(pipeline):
    """Loads the stage `ar`, and returns the bytes of the GPU's tensors that its model and its adapters hold."""
    runner = load_rank(pipeline, "ar", gpu=0).runner.spec.model_runner
    tensors = list(runner.model.buffers())
    for layer in runner.model.modules():
        if isinstance(layer, Linear) and layer.adapters:
            slots = layer.adapters._weights
            tensors += [slots.down, slots.up, slots.owners]
    assert all(tensor.is_cuda for tensor in tensors)
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("settings", [[], ["quantization=fp8"], ["quantization=fp8", "cpu_offload=true"]], ids=str)
def test_the_estimate_of_experts_is_what_they_take(tmp_path, small_vocabulary, one_gpu, settings):
    folder = save_random_gpt_oss(tmp_path, small_vocabulary, num_hidden_layers=6)
    text = open_pipeline("text", str(folder), ["kernels=torch", *settings])
    planned = footprint_of(text, "ar").demand(text.stages["ar"], 0).weights
    assert planned == pytest.approx(bytes_on_gpu(text), rel=0.02)


def test_fp8_halves_the_experts_and_int4_is_suggested_if_the_checkpoint_already_has_it(pipeline, plan, tmp_path):
    with pytest.raises(StartError) as error:
        plan([pipeline("qwen3_30b")], total=48 << 30)
    assert advice(error) == ["stages.ar.quantization=fp8"]
    (ranks,) = plan([pipeline("qwen3_30b", *advice(error))], total=48 << 30).values()
    assert weights(ranks) == pytest.approx(30.5 + 0.4, abs=0.1)  # the embeddings stay in bfloat16

    folder = published.qwen3_30b(tmp_path)
    edit_config(folder, quantization_config=QWEN | {"weight_block_size": [128, 128]})
    with pytest.raises(StartError) as error:
        plan([open_pipeline("text", str(folder))], total=SMALL_GPU)
    assert advice(error) == ["stages.ar.quantization=int4"]
    assert plan([open_pipeline("text", str(folder), advice(error))], most=0.95, total=SMALL_GPU)


def test_int4_is_suggested_only_where_it_fits_with_its_copy_of_a_tied_head(tmp_path, plan):
    folder = published.qwen3_8b(tmp_path)
    edit_config(folder, tie_word_embeddings=True, num_hidden_layers=8, layer_types=None)
    in_int4 = open_pipeline("text", str(folder), ["quantization=int4"])
    gpu, *_ = estimate.visible_gpus()
    unavailable = gpu.total - gpu.free + MARGIN_BYTES
    needed = footprint_of(in_int4, "ar").demand(in_int4.stages["ar"], 0).least
    for share, setting in ((1.01, "quantization=int4"), (0.99, "devices=cpu")):
        with pytest.raises(StartError) as error:
            plan([open_pipeline("text", str(folder))], total=int(share * needed) + unavailable)
        assert advice(error) == [f"stages.ar.{setting}"]


def test_a_checkpoint_in_4_bits_counts_as_small_on_a_cpu_too(tmp_path, plan):
    text = open_pipeline("text", str(published.qwen3_8b_awq(tmp_path)))
    # The blocks take 3.6 GB, and the embedding and the head 5 GB in float32.
    for host_bytes, setting in ((9 * GB, "devices=cpu"), (8 * GB, "cpu_offload=true")):
        with pytest.raises(StartError) as error:
            plan([text], total=6 << 30, host=int(host_bytes) + HOST_PROCESS_BYTES)
        assert advice(error) == [f"stages.ar.{setting}"]


def test_a_language_model_is_offloaded_only_when_asked_for(pipeline, plan):
    hardware = {"total": 8 << 30, "host": 24 << 30}  # it fits neither in fp8 on the GPU, nor in float32 on the CPU
    with pytest.raises(StartError) as error:
        plan([pipeline("qwen3_8b")], **hardware)
    assert advice(error) == ["stages.ar.cpu_offload=true"]
    (ranks,) = plan([pipeline("qwen3_8b", *advice(error))], most=0.95, **hardware).values()
    assert weights(ranks) == pytest.approx(2.49 + 2 * 0.386, abs=0.01)  # the embeddings, the head and two blocks
    with pytest.raises(StartError, match="the host has") as error:
        plan([pipeline("qwen3_8b", "cpu_offload=true")], host=8 << 30)
    assert advice(error) == ["no cpu_offload"]


def test_a_long_request_needs_only_a_windows_pages_in_the_sliding_layers(tmp_path, small_vocabulary):
    folder = save_random_gpt_oss(tmp_path, small_vocabulary, num_hidden_layers=4, max_position_embeddings=4096)
    text = open_pipeline("text", str(folder), ["max_model_len=4096", "max_num_batched_tokens=16"])
    demand = footprint_of(text, "ar").demand(text.stages["ar"], 0)
    assert 0.5 < demand.least_pool / (4096 * demand.token_bytes) < 0.52  # half of the layers have a window


@pytest.mark.parametrize("setting", ["lora_modules.wide={}/adapters/wide", "lora_folder={}/adapters"])
def test_the_estimate_of_adapters_is_no_less_than_they_take(tmp_path, vocabulary, plan, setting):
    save_with_adapters(tmp_path, vocabulary)
    planned = []
    loaded = []
    for settings in ([], [setting.format(tmp_path)]):
        text = open_pipeline("text", str(tmp_path), settings)
        planned.append(footprint_of(text, "ar").demand(text.stages["ar"], 0).weights)
        loaded.append(bytes_on_gpu(text))
    taken = loaded[1] - loaded[0]
    assert 0 < taken <= planned[1] - planned[0] < 2 * taken


def test_a_diffusion_transformers_peak_counts_the_copies_that_fp8_makes_of_a_layers_input(pipeline):
    peaks = []
    for settings in ([], ["quantization=fp8"]):
        video = pipeline("wan_a14b", *settings)
        peaks.append(footprint_of(video, "diffusion").demand(video.stages["diffusion"], 0).peak)
    mlp_width = 13_824
    assert peaks[1] - peaks[0] >= (DEFAULT_VIDEO_TOKENS + 4 * ROWS_AT_ONCE) * mlp_width
