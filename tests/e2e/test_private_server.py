"""`Omni` in a script of its own, which ends in each way that a script can."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from omni_backend import Omni, StartError
from omni_backend.launch.private_server import PrivateServer
from omni_backend.launch.server import Addresses
from tests.support.recovery import is_running, shared_memory
from tests.support.server import eventually

START = """
import os, signal, sys
from omni_backend import Omni

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job, as CI may be, ignores Ctrl-C.

def start():
    return Omni(model=sys.argv[1], max_model_len=64)

def ask_and_wait(omni):
    assert omni.text("Once", max_tokens=3, ignore_eos=True).num_output_tokens == [3]
    print("answered", flush=True)
    input()
"""
ENDINGS = {
    "without close": "ask_and_wait(omni := start())",
    "with": "with start() as omni:\n    ask_and_wait(omni)",
    "exception": "with start() as omni:\n    ask_and_wait(omni)\n    raise SystemExit(3)",
    "fork": "omni = start()\nif not os.fork():\n    sys.exit()\nos.wait()\nask_and_wait(omni)",
}


def processes_with(variable):
    """Finds a script's descendants by their environment, since an orphan is nobody's child."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if variable in process.environ().items() and is_running(process):
                found.append(process)
    return found


@contextmanager
def script_that_leaves_nothing(folder, model, code, seconds=0):
    """Checks that `seconds` after the script's end, no process, shared memory or temporary file is left."""
    before = shared_memory()
    environment = os.environ | {"TMPDIR": str(folder), "http_proxy": f"http://127.0.0.1:{Addresses.unused().http}"}
    environment.pop("no_proxy", None)
    command = [sys.executable, "-c", START + code, model]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        script.descendants = lambda: processes_with(("TMPDIR", str(folder)))
        try:
            yield script
            script.wait(60)
        finally:
            script.kill()
    eventually(lambda: not script.descendants(), seconds)
    assert shared_memory() <= before
    assert not [path for path in folder.iterdir() if not path.name.startswith("torchinductor_")]  # torch's cache


def wait_for_process(script, word):
    def started():
        for process in script.descendants():
            with suppress(psutil.Error):
                if any(each.endswith(word) for each in process.cmdline()):
                    return True
        return False

    eventually(started, 60)


@pytest.mark.parametrize(
    "ending", ["fork", *(pytest.param(name, marks=pytest.mark.long) for name in ENDINGS if name != "fork")]
)
def test_a_script_that_ends_leaves_nothing(tmp_path, small_model, ending):
    with script_that_leaves_nothing(tmp_path, small_model, ENDINGS[ending]) as script:
        assert script.stdout.readline() == "answered\n"
        assert len(script.descendants()) > 4
        print(file=script.stdin, flush=True)
    assert script.returncode == (3 if ending == "exception" else 0)


def test_a_script_that_is_killed_leaves_nothing(tmp_path, small_model):
    with script_that_leaves_nothing(tmp_path, small_model, ENDINGS["with"], seconds=15) as script:
        assert script.stdout.readline() == "answered\n"
        script.kill()


@pytest.mark.parametrize(
    ("number", "process"),
    [
        (signal.SIGINT, "omni_backend.worker.main"),
        pytest.param(signal.SIGINT, "omni_backend.launch", marks=pytest.mark.long),
        pytest.param(signal.SIGINT, "tritonserver", marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, "omni_backend.launch", marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, "tritonserver", marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, "omni_backend.worker.main", marks=pytest.mark.long),
    ],
)
def test_a_signal_during_the_start_leaves_nothing(tmp_path, small_model, number, process):
    seconds = 15 if number == signal.SIGKILL else 0
    with script_that_leaves_nothing(tmp_path, small_model, "start()", seconds) as script:
        wait_for_process(script, process)
        script.send_signal(number)
    assert script.returncode == -number


def test_ctrl_c_before_tritons_models_have_processes_leaves_none_of_their_shared_memory(tmp_path, small_model):
    before = shared_memory()
    with script_that_leaves_nothing(tmp_path, small_model, "start()") as script:
        deadline = time.monotonic() + 60
        while not any(path.name.startswith("triton_python") for path in shared_memory() - before):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        script.send_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_le": 64}, r"^max_model_le: unknown name; did you mean max_model_len\?$"),
        ({"stages": {"ar": {"max_num_seqs": 0}}}, "^stages.ar.max_num_seqs: must be an integer"),
        ({"dtype": object()}, "^dtype: must be made of strings"),
        ({"trace_rate": "often"}, "^argument --trace-rate: invalid int value"),
        pytest.param({"kv_cache_memory_bytes": 1000}, "^kv_cache_memory_bytes: a pool of", marks=pytest.mark.long),
    ],
)
def test_a_wrong_setting_raises_with_its_name(small_model, settings, message):
    with pytest.raises(StartError, match=message):
        Omni(model=small_model, **settings)


def test_if_triton_exits_as_it_starts_the_error_has_the_end_of_its_log(tmp_path, monkeypatch, small_model):
    (tmp_path / "tritonserver").symlink_to("/bin/ls")  # which refuses Triton's flags
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(StartError, match=r"(?s)unrecognized option.*tritonserver exited with status 2"):
        Omni(model=small_model)


def test_two_servers_that_start_at_once_do_not_take_the_same_free_ports(monkeypatch):
    first, second = Addresses.unused(), Addresses.unused()
    choices = iter([first, first, second])
    monkeypatch.setattr(Addresses, "unused", lambda openai: next(choices))
    popen = subprocess.Popen
    never_listens = ["sh", "-c", "echo 'omni: serving text at http://'; exec sleep 60"]
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen(never_listens, **options))
    with PrivateServer([]) as one, PrivateServer([]) as other:
        assert (one.addresses, other.addresses) == (first, second)


def test_the_package_imports_no_client_until_omni_is_used_and_never_torch():
    code = """
import sys, omni_backend
assert not {"grpc", "numpy"} & sys.modules.keys()
assert issubclass(omni_backend.InvalidRequest, Exception)
from omni_backend import Audio, Message, Omni, Video
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
