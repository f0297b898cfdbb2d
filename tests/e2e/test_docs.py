"""The manual's examples. Those that call a server run against one; those that start one are taken as far as that."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module

import pytest

from omni_backend.bench.cli import _parse as parse_bench
from omni_backend.bench.published_tts import qwen3_tts
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.launch import cli
from omni_backend.models.registry import open_pipeline
from tests.support.server import BIN, ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, text)
        for page in PAGES
        for text in re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    ]
    return [pytest.param(text, id=f"{page.stem}-{number}") for number, (page, text) in enumerate(found)]


def run(server, folder, *command):
    """With the server's ports in place of the default ones."""
    ports = dict(zip(("8000", "8001", "8002", "9000"), list(vars(server.addresses).values())[1:], strict=True))
    text = re.sub(r"localhost:(800[012]|9000)", lambda found: f"127.0.0.1:{ports[found[1]]}", command[-1])
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "no_proxy": "*"}
    done = subprocess.run(
        [*command[:-1], text], cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("code", blocks("python"))
def test_python(request, tmp_path, code):
    server = request.getfixturevalue("embedding_server" if ".embed" in code else "server")
    run(server, tmp_path, sys.executable, "-c", code)


@pytest.mark.parametrize("content", blocks("yaml"))
def test_pipeline_files(tmp_path, content):
    """Beside the file are the poster example, and each of the manual's modules, which start with `# NAME.py`."""
    shutil.copytree(ROOT / "examples/poster", tmp_path, dirs_exist_ok=True)
    for block in blocks("python"):
        if module := re.match(r"# (\w+\.py)", block.values[0]):
            (tmp_path / module[1]).write_text(block.values[0])
    (tmp_path / "p.yaml").write_text(content)
    pipeline = open_pipeline(str(tmp_path / "p.yaml"), repositories=[tmp_path / "models"])
    assert f"name: {pipeline.name}\n" in content


def test_the_manual_has_the_poster_example_as_it_is():
    assert (ROOT / "examples/poster/poster.yaml").read_text() in (ROOT / "docs/pipelines.md").read_text()


def test_the_public_names_exist_and_include_all_that_the_manual_imports():
    listed = set()
    for module, names in re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (ROOT / "docs/interface.md").read_text(), re.M):
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(import_module(module), name), f"{module}.{name}"
            listed.add((module, name))
    for page in [*PAGES, *(ROOT / "examples").rglob("*.py")]:
        for module, names in re.findall(r"^from (omni_[\w.]+) import (.*)", page.read_text(), re.M):
            assert {(module, name) for name in names.split(", ")} <= listed, page


@pytest.mark.parametrize("script", blocks("sh"))
def test_commands(server, tmp_path, monkeypatch, omnigen_folder, qwen_folder, script):
    script = script.replace("Shitao/OmniGen-v1-diffusers", str(omnigen_folder))
    script = script.replace("Qwen/Qwen3-Omni-30B-A3B-Instruct", str(qwen_folder))
    script = script.replace("Qwen/Qwen3-8B", DEFAULT_MODEL)
    script = re.sub(r"Qwen/Qwen3-TTS\S+", lambda _: str(qwen3_tts(tmp_path / "tts", small=True)), script)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipeline.yaml").write_text("name: image")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in filter(None, script.replace("\\\n", " ").replace("|\n", "|").splitlines()):
        match words := shlex.split(line, comments=True):
            case ["omni", "serve", *_]:
                arguments = cli._parser().parse_args(words[1:])
                assert cli._pipelines(arguments, arguments.pipelines)
            case ["omni", "doctor" | "generate", *_] if "examples/" in line:  # other tests serve these pipelines
                arguments = cli._parser().parse_args(words[1:])
                assert cli._pipelines(arguments, getattr(arguments, "pipelines", None) or [arguments.pipeline])
            case ["omni", "gateway" | "replicas", *_] | [
                "omni",
                "generate",
                _,
                _,
                "--image",
                *_,
            ]:  # not for this server
                cli._parser().parse_args(words[1:])
            case ["omni", "generate", *_] if "--url" not in words:
                run(server, tmp_path, "sh", "-c", f"{line} --url grpc://localhost:8001 -p max_tokens=4")
            case ["omni", "batch", requests, *_] if "--url" in words:
                page = (ROOT / "docs/batch.md").read_text()
                (tmp_path / requests).write_text(re.search(r"```json\n(.*?)```", page, re.S)[1])
                run(server, tmp_path, "sh", "-c", line)
                assert (tmp_path / words[4]).read_text().count('"error":null}\n') == 2
            case ["omni", "batch", *_]:
                cli._parser().parse_args(words[1:])
            case ["omni", "bench", *options]:
                parse_bench(options)
            case ["omni" | "curl", *_]:
                run(server, tmp_path, "bash", "-o", "pipefail", "-c", line)
            case ["make", target]:
                run(server, ROOT, "make", "--dry-run", target)
            case ["pip", "install", what]:
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert set(re.findall(r"\w+", what)) <= set(extras)
            case ["tritonserver", *_]:
                flags = subprocess.run([BIN / "tritonserver", "--help"], capture_output=True, text=True).stderr
                assert all(f"{word.partition('=')[0]}" in flags for word in words if word.startswith("--"))
            case ["ray", "start", *_]:
                flags = subprocess.run([BIN / "ray", "start", "--help"], capture_output=True, text=True).stdout.split()
                assert all(word.partition("=")[0] in flags for word in words if word.startswith("--"))
            case ["locust" | "docker" | "python", *_]:
                assert all(
                    (ROOT / word).exists() for word in words if word.startswith(("load_tests/", "deploy/", "tests/"))
                )
            case _:
                assert re.match("[A-Z]+=", words[0]), f"no way to check {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
