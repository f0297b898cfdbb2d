"""What earlier releases exported still serves. Never write these folders again."""

from pathlib import Path

import pytest

from tests.support.pictures import judge
from tests.support.server import Served, omni

EXPORTS = sorted(Path(__file__).with_name("released").iterdir())


@pytest.mark.long
@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_an_earlier_export_draws(folder):
    with Served("--model-repository", folder, plain=True) as server:
        *_, last = server.client.stream("image", "a red circle on the left", seed=1)
        for picture in (last.images[0], server.client.image("a red circle on the left", seed=1).images[0]):
            assert judge(picture) == ("red", "circle", "left")
        refusal = omni("replicas", "add", "ar", "--http-port", server.addresses.http).stderr
        assert "start it with --model-control-mode=explicit" in refusal
