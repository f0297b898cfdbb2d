import pytest

from omni_backend.kv.groups import MAX_GROUPS, group_layers
from omni_backend.kv.layout import Layout


def every_nth_is_full(layers, period, window=128):
    return {layer: None if (layer + 1) % period == 0 else window for layer in range(layers)}


@pytest.mark.parametrize(
    ("windows", "groups", "page_layers"),
    [
        pytest.param(every_nth_is_full(32, 99), 1, 32, id="Mistral"),
        pytest.param(every_nth_is_full(24, 2), 2, 12, id="gpt-oss 20B"),
        pytest.param(every_nth_is_full(26, 6), 7, 4, id="Gemma 3 1B"),
        pytest.param(every_nth_is_full(34, 6), 7, 5, id="Gemma 3 4B"),
        pytest.param(every_nth_is_full(48, 6), 6, 8, id="Gemma 3 12B"),
        pytest.param(every_nth_is_full(62, 6), 7, 10, id="Gemma 3 27B"),
        pytest.param(every_nth_is_full(28, 28), MAX_GROUPS, 4, id="one full layer"),
    ],
)
def test_every_layer_is_in_one_group_that_has_its_window(windows, groups, page_layers):
    layout = Layout(tuple(windows), 1, 1, 16, "float32", groups=group_layers(windows))
    assert (len(layout.groups), layout.page_layers) == (groups, page_layers)
    assert sorted((layer, group.window) for group in layout.groups for layer in group.layers) == list(windows.items())


@pytest.mark.parametrize("windows", [{}, dict.fromkeys(range(4)), dict.fromkeys(range(27)) | {27: 128}])
def test_there_are_no_groups_where_they_would_save_nothing(windows):
    assert group_layers(windows) == ()


def test_pipeline_ranks_share_each_group_evenly():
    groups = group_layers(every_nth_is_full(48, 6))
    for layers in (range(24), range(24, 48)):
        assert Layout(tuple(layers), 1, 1, 16, "float32", groups=groups).page_layers == 4
