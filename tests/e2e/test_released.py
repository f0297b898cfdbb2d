"""What earlier releases exported still serves. Never write these folders again."""

import shutil
from pathlib import Path

import pytest

from omni_client import OmniError
from tests.families import dit
from tests.support.pictures import judge
from tests.support.server import Served, omni
from tests.support.templates import TOOLS

EXPORTS = Path(__file__).with_name("released")


@pytest.mark.long
def test_an_earlier_export_draws():
    with Served("--model-repository", EXPORTS / "export_without_text_outputs", plain=True) as server:
        *_, last = server.client.stream("image", "a red circle on the left", seed=1)
        for picture in (last.images[0], server.client.image("a red circle on the left", seed=1).images[0]):
            assert judge(picture) == ("red", "circle", "left")
        refusal = omni("replicas", "add", "ar", "--http-port", server.addresses.http).stderr
        assert "start it with --model-control-mode=explicit" in refusal


def test_an_export_of_version_1_chats_and_says_what_needs_a_new_one():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with Served("--model-repository", EXPORTS / "text_version_1", plain=True, name="text") as server:
        assert "Paris" in server.client.text(chat, temperature=0, separate_reasoning=True).text
        assert server.client.text(chat, structured_outputs={"choice": ["Paris"]}).text == "Paris"
        with pytest.raises(OmniError, match="tools: .* write it again with omni export"):
            server.client.text(chat, tools=TOOLS)


def test_an_export_of_version_2_serves_with_its_settings_and_tools():
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in ("text", "text_stream", "text_ar"))]
    with Served("--model-repository", EXPORTS / "version_2", *flags, plain=True, name="text") as server:
        assert "Paris" in "".join(event.text for event in server.client.stream("text", chat, temperature=0))
        with pytest.raises(OmniError, match="max_model_len.* 2000"):
            server.client.text("red " * 2000)
        answer = server.client.text(chat, tools=TOOLS, tool_choice="required", temperature=0, max_tokens=80)
        assert answer.tool_calls[0]


@pytest.mark.long
def test_an_export_of_version_2_draws_speaks_and_hears():
    with Served("--model-repository", EXPORTS / "version_2", plain=True) as server:
        assert judge(server.client.image("a red circle on the left", seed=1).images[0]) == ("red", "circle", "left")
        spoken = server.client.speech("What is the capital of France?", verbatim=True)
        assert "France" in server.client.speech(audio=spoken.audio_files[0], transcribe=True).transcript
        # This export has no output `transcript_delta`.
        (event,) = server.client.stream("speech", audio=spoken.audio_files * 25, transcribe=True)
        assert "France" in event.transcript


@pytest.mark.long
def test_an_export_from_when_flux_ran_whole_draws_the_same(dit_folder, tmp_path):
    repository, case = shutil.copytree(EXPORTS / "flux_version_1", tmp_path / "models"), dit.CASES["flux"]["plain"]
    file = repository / "image/pipeline.yaml"
    file.write_text(file.read_text().replace("/models/flux", str(dit_folder("flux"))))
    with Served("--model-repository", repository, plain=True) as server:
        dit.check(case.ask(server.client, "image"), case, dit_folder("flux"))
