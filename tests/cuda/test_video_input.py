"""A chat about a video on the GPU, against the CPU."""

from tests.cuda.on_gpu import on_gpu
from tests.models.test_video_input import CHATS, ask, save_qwen3_vl_for_video
from tests.support.local import local, tokens

SETTINGS = ["max_model_len=256", "max_num_seqs=2", "max_num_batched_tokens=64", "kv_cache_memory_bytes=1MiB"]


def test_qwen3_vl_gives_the_cpus_tokens(tmp_path, vocabulary):
    folder = save_qwen3_vl_for_video(tmp_path, vocabulary)
    with local("text", folder, *SETTINGS) as pipeline:
        expected = tokens(ask(pipeline, *CHATS[0], max_tokens=4))
    with on_gpu("text", folder, *SETTINGS) as pipeline:
        assert tokens(ask(pipeline, *CHATS[0], max_tokens=4)) == expected
