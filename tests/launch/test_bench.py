import json

import pytest

from omni_backend.bench.cli import table
from omni_backend.bench.contest import Disagreement, contest
from tests.support.server import omni


def test_the_image_suite_reports_both_sides_and_their_agreement(omnigen_folder):
    done = omni("bench", "image", "--model", omnigen_folder, "--rounds=1", "--clients=2", "--size=32", "--steps=2")
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])["figures"]
    assert [list(figure["rates"]) for figure in figures] == [["omni", "diffusers"]] * 2
    assert all("largest pixel error" in figure["agreement"] for figure in figures)


def test_a_missing_peer_is_reported_as_missing():
    assert "| peer | missing |" in table([contest("suite", "work", "1/s", 1, {"omni": str, "peer": None}, max, 1)])


def test_outputs_that_differ_stop_the_benchmark():
    from omni_backend.bench import image
    from omni_backend.bench.options import Options

    class Black:
        images = [[0]]

        def image(self, *arguments, **options):
            return self

    with pytest.raises(Disagreement, match="differs by 3 of 255"):
        image._contest("work", [1], False, Black(), lambda *_, **__: [[3]], Options(None, "float32", 1, 1, 16, 1))
