"""Small random models with sliding windows, and the number of pages that each should hold."""

import torch

from omni_backend.kv.pool import PagePool
from tests.support.local import greedy, local, tokens
from tests.support.text import Reference, save_random_model

BLOCK_SIZE = 4
STEP_TOKENS = 8
SMALL_PAGES = (f"block_size={BLOCK_SIZE}", f"max_num_batched_tokens={STEP_TOKENS}")
LAYER_BYTES = 2 * BLOCK_SIZE * 2 * 16 * 4  # keys and values, of two heads with 16 channels in float32
WINDOW = 10
WINDOW_PAGES = 3 + 5  # for the window, and for two steps of a prompt that start inside a page

SLIDING = "sliding_attention"
FULL = "full_attention"
QWEN2 = {"use_sliding_window": True, "sliding_window": WINDOW}
ARCHITECTURES = {
    "all layers": ("mistral", {"sliding_window": WINDOW}),
    "two layers of three": ("qwen2", QWEN2 | {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}),
    # Its pages have room for two layers, and one of its groups has only one.
    "uneven groups": ("qwen2", QWEN2 | {"num_hidden_layers": 9, "layer_types": [SLIDING] * 6 + [FULL, SLIDING, FULL]}),
}
LAYERS_IN_PAGE = {"all layers": 2, "two layers of three": 1, "uneven groups": 2}
FULL_GROUPS = {"all layers": 0, "two layers of three": 1, "uneven groups": 1}
WINDOW_GROUPS = {"all layers": 1, "two layers of three": 2, "uneven groups": 4}


class Checkpoint:
    def __init__(self, name, folder, vocabulary):
        model_type, options = ARCHITECTURES[name]
        self.name = name
        self.folder = save_random_model(folder, model_type, vocabulary, **options)
        self.reference = Reference(self.folder)

    def serve(self, kind, *settings):
        pipeline = local(kind, self.folder, *SMALL_PAGES, *settings)
        for stage in pipeline.stages.values():  # a slot that was not written must not be read
            stage.parts.worker.cache.tensor[:1024] = torch.nan
        return pipeline

    def pages(self, length, window_pages):
        return FULL_GROUPS[self.name] * length // BLOCK_SIZE + WINDOW_GROUPS[self.name] * window_pages

    def pool(self, pages):
        return f"kv_cache_memory_bytes={pages * LAYERS_IN_PAGE[self.name] * LAYER_BYTES}"

    def assert_equal(self, pipeline, prompts, count, **options):
        asked = [greedy(pipeline, prompt, count, **options) for prompt in prompts]
        assert list(map(tokens, asked)) == [self.reference.greedy(prompt, count) for prompt in prompts]


def watch_pages_in_use(monkeypatch):
    """Returns a list that gets the number of pages in use, whenever a request asks for more."""
    in_use = []
    grow = PagePool.grow

    def watched(pool, reservation, sizes):
        grew = grow(pool, reservation, sizes)
        in_use.append(pool.size - pool.available)
        return grew

    monkeypatch.setattr(PagePool, "grow", watched)
    return in_use
