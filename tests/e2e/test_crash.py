from tests.support.server import Served, omni


def test_a_worker_that_crashes_as_it_starts_logs_its_python_stack_and_its_model_is_refused(tmp_path):
    assert omni("export", "text", "--output", tmp_path).returncode == 0
    (tmp_path / "text_ar/1/sitecustomize.py").write_text("import ctypes, gc; gc.disable = lambda: ctypes.string_at(0)")
    server = Served("--model-repository", tmp_path, plain=True, name="text")
    try:
        assert server.process.wait(120) == 1
        assert "Fatal Python error: Segmentation fault" in server.log and "in string_at" in server.log
        assert "its worker died of SIGSEGV while loading" in server.log
    finally:
        server.__exit__()
