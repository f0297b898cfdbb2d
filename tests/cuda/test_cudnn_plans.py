"""cuDNN builds a plan for each new shape in each thread, which takes long. A request like an earlier one needs none."""

import pytest

from tests.cuda.on_gpu import cudnn_attention_plans, on_gpu
from tests.families import whole
from tests.simulated_cuda.state import record

pytestmark = pytest.mark.simulated


def test_a_second_request_to_sdxl_builds_no_plan(tmp_path):
    size = {"height": 32, "width": 32, "num_inference_steps": 2}
    with on_gpu("image", whole.save(tmp_path, "sdxl")) as pipeline:
        pipeline.submit("a cat", **size).last()
        plans = set(record.cudnn_plans)
        pipeline.submit("a dog", **size).last()
    assert plans and set(record.cudnn_plans) == plans


@pytest.mark.parametrize("name", ["qwen", pytest.param("z-image", marks=pytest.mark.long)])
def test_a_prompt_of_a_new_length_costs_joint_attention_no_plan(dit_folder, name):
    def draw(prompt):
        pipeline.submit(prompt, height=384, width=384, num_inference_steps=1).last()

    with on_gpu("image", dit_folder(name), "dtype=bfloat16") as pipeline:
        record.cudnn_plans.clear()
        draw("a cat")
        plans = cudnn_attention_plans()
        for length in (9, 40, 130):
            draw("a" * length)
    assert plans and cudnn_attention_plans() == plans
