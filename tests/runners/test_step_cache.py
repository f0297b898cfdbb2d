import pytest
import torch

from omni_backend.errors import RequestError
from omni_backend.runners.step_cache import StepCache, run_or_reuse
from tests.support.local import local, picture
from tests.support.pictures import largest_error

SIZE = {"height": 32, "width": 48, "num_inference_steps": 30}


def test_a_request_reuses_while_it_stays_near_its_last_full_step_and_its_neighbour_never_does():
    caches = [StepCache(0.25), StepCache(0)]
    computed = []
    outputs = []

    def run(hidden, chosen, layers):  # each block doubles
        if layers.start > 0:
            computed.append(list(chosen))
        return hidden * 2 ** len(layers)

    for value in (10.0, 12.0, 13.0, 14.0):
        output, caches = run_or_reuse(torch.full((3, 1), value), [1, 2], caches, 3, run)
        outputs.append(output.flatten().tolist())
    assert computed == [[0, 1], [1], [0, 1], [1]]
    assert outputs == [[80, 80, 80], [24 + 60, 96, 96], [104, 104, 104], [28 + 78, 112, 112]]


def test_in_a_mixed_batch_each_request_gets_the_image_that_it_gets_alone(omnigen_folder, stock_omnigen):
    thresholds = (0, 1e-9, 0.2, 1)
    with local("image", omnigen_folder, "admission_wait_ms=200") as pipeline:
        alone = [picture(pipeline.submit("a cat", seed=1, step_cache_threshold=each, **SIZE)) for each in thresholds]
        asked = [pipeline.submit("a cat", seed=1, step_cache_threshold=each, **SIZE) for each in thresholds]
        assert max(map(largest_error, alone, map(picture, asked))) <= 1
    errors = [largest_error(each, stock_omnigen("a cat", seed=1, **SIZE)[0]) for each in alone]
    assert max(errors[:2]) <= 2 < errors[2] < errors[3]


def test_the_sketch_model_refuses_it():
    with local("image") as pipeline, pytest.raises(RequestError, match="step_cache_threshold: the sketch"):
        pipeline.submit("a square", step_cache_threshold=0.1).last()
