"""Every causal and image-text architecture of transformers equals the library or is refused, as the manual says."""

import re

import pytest

from tests.support.architectures import CAUSAL, IMAGE_TEXT
from tests.support.server import ROOT
from tests.support.sweep import EQUAL, EQUAL_CAUSAL, EQUAL_IMAGE_TEXT, REFUSED, verdict

IN_CI = {
    *("gpt2", "granite", "smollm3", "ministral3"),
    "gpt_neox",  # a fused projection of queries, keys and values, and a head whose saved name is older
    "opt",  # its head calls the decoder inside its base model
    "cohere2",  # interleaved RoPE, and scaled logits
    "gemma2",  # soft caps
    "gpt_oss",  # sinks, and experts that stay the library's
    "phimoe",  # only its mask has the sliding window
    "deepseek_v3",  # latent attention, and a grouped router
    "hrm_text",  # it runs its layers several times
    *("mistral3", "llava", "qwen2_vl", "internvl", "gemma4", "ovis2"),
    *("jamba", "deepseek_v32", "paligemma", "blip-2"),
}


def listed():
    """Returns the model types in each row of the manual's table of architectures."""
    rows = re.findall(
        r"^\| ((?:Equal|Refused).*?) \| (\d+) \| (.*) \|$", (ROOT / "docs/transformers.md").read_text(), re.M
    )
    by_group = {group: re.findall("`(.+?)`", names) for group, _, names in rows}
    assert [len(names) for names in by_group.values()] == [int(count) for _, count, _ in rows]
    return by_group


def test_the_manual_lists_every_architecture_once():
    rows = listed()
    assert sorted(name for names in rows.values() for name in names) == sorted(CAUSAL + IMAGE_TEXT)
    assert len(rows[EQUAL_CAUSAL]) >= 100
    assert len(rows[EQUAL_IMAGE_TEXT]) >= 30


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.long) for name in CAUSAL + IMAGE_TEXT]
)
def test_an_architecture_equals_the_library_or_is_refused(tmp_path, small_vocabulary, model_type):
    rows = listed()
    outcome, reason = verdict(model_type, tmp_path, small_vocabulary)
    assert outcome == (EQUAL if model_type in rows[EQUAL_CAUSAL] + rows[EQUAL_IMAGE_TEXT] else REFUSED), reason
