"""For `make conda`, whose Python is 3.12 and has no pidfd_open, and whose torch has another protobuf than NIXL."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.pictures import judge
from tests.support.server import Served, eventually, omni

pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="run `make conda`")]


def test_it_serves_also_over_ranks_and_no_model_outlives_its_server(tmp_path):
    assert omni("export", "--set=stages.ar.pipeline_parallel_size=2", "--output", tmp_path).returncode == 0
    with Served("--model-repository", tmp_path, plain=True) as server:
        assert judge(server.client.image("a blue square at the top", seed=1).images[0]) == ("blue", "square", "top")
        models = psutil.Process(server.process.pid).children(recursive=True)
        assert len(models) == 7
        server.signal("image_diffusion", signal.SIGSTOP)  # like one whose call to the dead server holds the GIL
        os.kill(server.process.pid, signal.SIGKILL)
        eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in models))
        assert "Traceback" not in server.log


def test_the_doctor_measures_nixl():
    done = omni("doctor")
    assert done.returncode == 0 and "nixl from cpu to cpu" in done.stdout, done.stdout + done.stderr
