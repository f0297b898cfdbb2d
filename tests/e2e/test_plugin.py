"""The manual's plug-ins, each installed in an environment of its own and served by the real server."""

import json
import re
import string
import subprocess
import sys
import tomllib

import numpy as np
import torch
from transformers import VitsConfig, VitsModel, VitsTokenizer

from tests.models.test_lora import OPTIONS, adapted
from tests.support.server import BIN, ROOT, Served
from tests.support.text import PROMPTS, Reference, save_random_model, words


def install_from_the_manual(venv, page):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(
        f"import site; site.addsitedir({str(next(BIN.parent.glob('lib/*/site-packages')))!r})"
    )
    files = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M))
    project = tomllib.loads(files.pop("pyproject.toml"))["project"]
    ((group, points),) = project["entry-points"].items()
    about = f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    files[f"{about}/METADATA"] = f"Name: {project['name']}\nVersion: {project['version']}\n"
    files[f"{about}/entry_points.txt"] = f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items())
    for name, content in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(content)
    return [venv / "bin/python", "-c", "from omni_backend.launch.cli import main; main()", "serve"]


def save_random_vits(folder):
    torch.manual_seed(0)
    letters = "_ " + string.ascii_lowercase
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "ffn_dim": 16, "flow_size": 16, "upsample_initial_channel": 32}
    model = VitsModel(VitsConfig(vocab_size=len(letters), noise_scale=0.0, noise_scale_duration=0.0, **sizes)).eval()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()  # so that the server's dtype does not matter
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    tokenizer = VitsTokenizer(str(folder / "vocab.json"), pad_token="_", phonemize=False)
    tokenizer.save_pretrained(folder)
    return lambda text, speed: (
        model(**tokenizer(text, return_tensors="pt"), speaking_rate=speed).waveform[0].detach().numpy()
    )


def test_it_speaks_as_transformers_does_alone_and_after_a_language_model(tmp_path):
    program = install_from_the_manual(tmp_path / "venv", "docs/families.md")
    stock = save_random_vits(tmp_path / "vits")
    (tmp_path / "p.yaml").write_text("name: speech\nstages: {ar: {role: generate}, tts: {role: speak, model: vits}}")
    with Served(tmp_path / "p.yaml", name="speech", program=program) as server:
        for speed in (1, 0.5):
            ours, theirs = server.client.speech("a red cat", verbatim=True, speed=speed), stock("a red cat", speed)
            assert ours.sample_rate == 16000 and theirs.std() > 1e-3
            np.testing.assert_allclose(ours.samples / 32768, theirs, atol=1e-4)
        options = {"min_tokens": 24, "max_tokens": 24, "temperature": 0}
        answer = list(server.client.stream("speech", "What is the capital of France?", **options))
        assert "Paris" in "".join(event.text for event in answer)
        assert sum(bool(event.audio_files) for event in answer) > 1
        server.assert_nothing_leaks()
        server.process.terminate()
        assert server.process.wait(30) == 0 and "Fatal Python error" not in server.log, "a model crashed as it exited"


def test_its_language_model_equals_transformers_over_ranks_and_with_an_adapter(tmp_path, small_vocabulary):
    program = install_from_the_manual(tmp_path / "venv", "docs/families.md")
    scales = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2}
    folder = save_random_model(tmp_path / "granite", "granite", small_vocabulary, **scales)
    base = Reference(folder)
    tuned = Reference(folder)
    tuned.model = adapted(tuned.model, tmp_path / "adapter", **OPTIONS["wide"])
    prompt = words(20)
    assert base.text(prompt, 12) != tuned.text(prompt, 12)
    settings = ["dtype=float32", "tensor_parallel_size=2", f"lora_modules.own={tmp_path}/adapter"]
    with Served(folder, *(f"--set={each}" for each in settings), name="text", program=program) as server:
        assert server.client.text(prompt, max_tokens=12, temperature=0).text == base.text(prompt, 12)
        assert server.client.text(prompt, max_tokens=12, temperature=0, lora="own").text == tuned.text(prompt, 12)
        server.assert_nothing_leaks()


def test_a_connector_of_another_package_moves_the_pages(tmp_path, small_model):
    program = install_from_the_manual(tmp_path / "venv", "docs/settings.md")
    settings = ["--set=dtype=float32", "--set=kv_transfer_config.kv_connector=procfs"]
    with Served("text-split", "--model", small_model, *settings, name="text", program=program) as server:
        ours = server.client.text(PROMPTS[12], max_tokens=8, temperature=0).text
        assert ours == Reference(small_model).text(PROMPTS[12], 8)
        server.assert_nothing_leaks()
        assert server.metric("omni_kv_transfer_bytes_total", connector="procfs")
