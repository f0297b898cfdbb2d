"""`Omni` in a script of its own, which ends in each way that a script can."""

import os
import signal
import subprocess
import sys
import tempfile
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
        ({"stages": {"ar": {"function": print}}}, "^stages.ar.function: a worker process imports the function"),
        ({"trace_rate": "often"}, "^argument --trace-rate: invalid int value"),
        pytest.param({"kv_cache_memory_bytes": 1000}, "^kv_cache_memory_bytes: a pool of", marks=pytest.mark.long),
    ],
)
def test_a_wrong_setting_raises_with_its_name(small_model, settings, message):
    with pytest.raises(StartError, match=message):
        Omni(model=small_model, **settings)


OWN_STAGE = """
import os, subprocess, sys
from omni_backend import Omni

depth = int(os.environ.get("DEPTH", 0))
assert depth < 2, "servers start each other without end"

def shout(text: str) -> str:
    subprocess.Popen(["sleep", "600"])
    return text.upper()

if {condition}:
    os.environ["DEPTH"] = str(depth + 1)
    omni = Omni("{pipeline}", stages={{"shout": {{"function": "{module}.shout"}}}})
    print(*(result.text for result in omni.map("text", ["a", "b"])))
"""


@pytest.mark.parametrize(
    ("condition", "module", "expected"),
    [
        ("True", "own_stage", 'starts a server; put that code under `if __name__ == "__main__":`'),
        ("True", "__main__", "cannot import __main__; name the function's file"),
        ("__name__ == '__main__'", "own_stage", "A B\n"),
    ],
    ids=["no guard", "__main__", "guard"],
)
def test_a_stage_may_be_a_function_of_a_script_with_a_main_guard(tmp_path, condition, module, expected):
    pipeline = tmp_path / "elsewhere" / "loud.yaml"
    pipeline.parent.mkdir()
    pipeline.write_text("name: loud\nstages: {shout: {function: is_replaced.shout}}")
    file = tmp_path / "own_stage.py"
    file.write_text(OWN_STAGE.format(condition=condition, module=module, pipeline=pipeline))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, file], env=environment, capture_output=True, text=True, timeout=120)
    assert expected in done.stdout + done.stderr
    assert not processes_with(("TMPDIR", str(tmp_path)))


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


def test_close_waits_for_an_orphan_such_as_the_weight_holder_and_cleans_up_after_a_killed_server(monkeypatch, tmp_path):
    code = f"""
import os, subprocess, time
from omni_backend.launch.owner import owned_by
with owned_by(os.getppid()):  # SIGTERM ends this program without any clean-up.
    subprocess.run("(sleep 1; touch {tmp_path}/ended) &", shell=True)
    print("omni: serving text at http://", flush=True)
    time.sleep(60)
"""
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen([sys.executable, "-c", code], **options))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    PrivateServer([]).close()
    assert [path.name for path in tmp_path.iterdir()] == ["ended"]


def test_the_package_imports_no_client_until_omni_is_used_and_never_torch():
    code = """
import sys, omni_backend
assert not {"grpc", "numpy"} & sys.modules.keys()
assert issubclass(omni_backend.InvalidRequest, Exception)
from omni_backend import Audio, Message, Omni, Video
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
