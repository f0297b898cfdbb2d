"""Cloned and stored voices as users meet them, with a small random Base checkpoint of Qwen3-TTS."""

import asyncio
import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import openai
import pytest
import soundfile
import websockets.sync.client
from httpx2 import Client as Http
from playwright.sync_api import expect

from omni_client import AsyncClient, Client, OmniError
from tests.e2e import test_docs
from tests.e2e.test_clients import FOLDER, QUIET, replay_session
from tests.support.browser import add_file, assert_fits, choose, chromium, opened, run, saved
from tests.support.qwen3_tts import recording
from tests.support.recording import recording_gateway
from tests.support.server import ROOT, Served, omni
from tests.support.sound import audio_file

TEXT = "Good morning."
SAID = "These are my private words."
ADA = audio_file(recording(2, seed=1), 24_000)
NOVA = audio_file(recording(1.5, seed=2), 24_000, "FLAC")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tts_folders, small_model):
    """Has two pipelines that share `voices/`: the model alone, and the model after a language model."""
    folder = tmp_path_factory.mktemp("cloning")
    base = tts_folders["base"]
    common = "dtype: float32\nvoice_folder: voices\nmax_model_len: 512\n"
    greedy = "voice_temperature: 0, max_audio_tokens: 8"
    (folder / "speech.yaml").write_text(f"{common}kind: speech\nmodel: {base}\ndefault_sampling_params: {{{greedy}}}")
    (folder / "agent.yaml").write_text(f"""{common}name: agent
default_sampling_params: {{{greedy}, temperature: 0, max_tokens: 6}}
stages:
  ar: {{role: generate, model: {small_model}}}
  talker: {{role: synthesize, model: {base}}}
  code2wav: {{role: vocode, model: {base}}}
""")
    return folder


@contextmanager
def checked_server(*pipelines, name):
    with Served(*pipelines, name=name, openai=True) as server:
        yield server
        server.assert_nothing_leaks()
        assert SAID not in server.log and base64.b64encode(ADA[:60]).decode() not in server.log
        assert "RIFF" not in server.log and "Traceback" not in server.log


@pytest.fixture(scope="module")
def agent(folder):
    """The first server, which stores the voices. `server` stops it, so the tests that use it must come first."""
    with ExitStack() as running:
        agent = running.enter_context(checked_server(folder / "agent.yaml", name="agent"))
        agent.stop = running.close
        agent.client.store_voice("ada", ADA, SAID, model="agent")
        agent.client.store_voice("nova", NOVA, model="agent")
        yield agent


@pytest.fixture(scope="module")
def before_restart(agent):
    """Returns what the first server said in each voice that it stored."""
    return {name: speak(agent.client, model="agent", voice=name) for name in ("ada", "nova")}


@pytest.fixture(scope="module")
def server(folder, agent, before_restart):
    agent.stop()
    with checked_server(folder / "speech.yaml", name="speech") as server:
        yield server


@pytest.fixture(scope="module")
def http(server):
    with Http(base_url=server.gateway, timeout=120, trust_env=False) as http:
        yield http


def speak(client, **parameters):
    return client.speech(TEXT, verbatim=True, **parameters).samples.tobytes()


def post_speech(http, **fields):
    return http.post("/v1/audio/speech", json={"model": "speech", "input": TEXT, "response_format": "pcm"} | fields)


def store(http, name, file, **fields):
    return http.post("/v1/audio/voices", data={"name": name, **fields}, files={"audio_sample": ("sample", file)})


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def sent_by(client):
    """Returns the requests that Pipecat or LiveKit has sent: those for speech, and then a realtime session."""
    return [json.loads(line) for line in (FOLDER / f"{client}_voices.jsonl").read_text().splitlines()]


def test_a_chat_a_conversation_and_a_realtime_session_speak_in_a_stored_voice(agent):
    def answer(**parameters):
        return agent.client.speech(TEXT, model="agent", **parameters).samples.tobytes()

    expected = answer(ref_audio=ADA, ref_text=SAID)
    assert expected and expected == answer(voice="ada") != answer(voice="nova")
    with agent.client.conversation("agent", voice="ada") as talk:
        for letter in TEXT[:-1]:
            talk.send(letter, end=False)
        talk.send(TEXT[-1])
        assert b"".join(event.samples.tobytes() for event in talk.answer()) == expected

    api = openai.OpenAI(base_url=f"{agent.gateway}/v1", api_key="unused", _strict_response_validation=True)
    audio = {"voice": {"id": "ada"}, "format": "pcm16"}
    chat = api.chat.completions.create(model="agent", messages=[{"role": "user", "content": TEXT}], audio=audio)
    assert base64.b64decode(chat.choices[0].message.audio.data) == expected

    base_url = agent.gateway.replace("http", "ws") + "/v1"
    realtime = api.with_options(websocket_base_url=base_url).realtime
    with api, realtime.connect(model="agent", websocket_connection_options={"proxy": None}) as line:
        line.session.update(session={"type": "realtime", "audio": {"output": {"voice": "ada"}}})
        content = [{"type": "input_text", "text": TEXT}]
        line.conversation.item.create(item={"type": "message", "role": "user", "content": content})
        line.response.create()
        heard = b""
        while (event := line.recv()).type != "response.done":
            assert event.type != "error", event
            if event.type == "response.output_audio.delta":
                heard += base64.b64decode(event.delta)
    assert heard == expected


@pytest.mark.parametrize("name", ["pipecat", "livekit"])
def test_a_stock_clients_realtime_session_speaks_in_the_stored_voice(agent, name):
    realtime = sent_by(name)[-1]
    types = replay_session(agent.gateway.replace("http", "ws") + realtime["path"], realtime["events"])
    assert "response.output_audio.delta" in types


# The tests from here on use the second server.


def test_a_stored_voice_speaks_the_same_after_a_restart(server, before_restart):
    assert before_restart["ada"] and before_restart["ada"] != before_restart["nova"]
    assert {name: speak(server.client, voice=name) for name in before_restart} == before_restart


def test_every_interface_gives_a_recording_the_same_voice(server, http, api, before_restart, tmp_path):
    expected = before_restart["ada"]
    (tmp_path / "ada.wav").write_bytes(ADA)
    for given in (ADA, tmp_path / "ada.wav", soundfile.read(io.BytesIO(ADA))):
        assert speak(server.client, ref_audio=given, ref_text=SAID) == expected
    with Client(server.http) as client:
        events = client.stream("speech", TEXT, verbatim=True, ref_audio=ADA, ref_text=SAID)
        assert b"".join(event.samples.tobytes() for event in events) == expected

    fields = {"ref_audio": f"data:audio/wav;base64,{base64.b64encode(ADA).decode()}", "ref_text": SAID}
    fields |= {"task_type": "Base", "language": "Auto", "x_vector_only_mode": False}
    answer = api.audio.speech.create(model="speech", input=TEXT, voice="any", response_format="pcm", extra_body=fields)
    assert answer.content == expected
    by_embedding = post_speech(http, ref_audio=base64.b64encode(NOVA).decode(), x_vector_only_mode=True)
    assert by_embedding.content == before_restart["nova"]

    options = ["--url", server.grpc, "--pipeline", "speech", "-p", "verbatim=true", "-p", f"ref_text={SAID}"]
    done = omni("generate", TEXT, "--ref-audio", tmp_path / "ada.wav", "-o", tmp_path / "out.wav", *options)
    assert done.returncode == 0, done.stderr
    assert soundfile.read(tmp_path / "out.wav", dtype="int16")[0].tobytes() == expected


def test_vllm_omnis_other_fields_have_their_effect(http, before_restart):
    lines = post_speech(http, speaker="ADA", stream=True).text.splitlines()
    *deltas, done = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == before_restart["ada"]
    assert done["type"] == "speech.audio.done"
    short = post_speech(http, voice="ada", max_new_tokens=2, stream=False, instructions="Shout.")
    assert len(short.content) == 2 * 1920 * 2 and "instructions: has no effect" in short.headers["x-warnings"]
    assert post_speech(http, voice="ada", language="French").content != before_restart["ada"]
    assert refusal(post_speech(http, voice="ada", max_new_tokens=0)).startswith("max_new_tokens: must be")
    assert refusal(post_speech(http, speaker_embedding=[0.5])).startswith("speaker_embedding: is not supported")


def test_text_that_is_streamed_in_is_spoken_in_a_stored_voice(server, before_restart):
    with server.client.conversation(verbatim=True, voice="ada") as talk:
        for letter in TEXT[:-1]:
            talk.send(letter, end=False)
        talk.send(TEXT[-1])
        assert b"".join(event.samples.tobytes() for event in talk.answer()) == before_restart["ada"]

    config = {"type": "session.config", "model": "speech", "voice": "nova", "response_format": "pcm"}
    url = server.gateway.replace("http", "ws") + "/v1/audio/speech/stream"
    with websockets.sync.client.connect(url, proxy=None) as line:
        for message in (config, *({"type": "input.text", "text": letter} for letter in TEXT), {"type": "input.done"}):
            line.send(json.dumps(message))
        heard = b""
        while isinstance(message := line.recv(60), bytes) or json.loads(message)["type"].startswith("audio."):
            heard += message if isinstance(message, bytes) else b""
    assert heard == before_restart["nova"], message


def test_storing_replacing_and_deleting_take_effect_at_once(server, http, api, before_restart):
    name = "Zoë 100%?"
    texts = {"consent": "cons_1", "ref_text": SAID, "speaker_description": "warm"}
    assert refusal(store(http, name, ADA, model="agent"), 404).startswith("model: there is none named")
    stored = store(http, name, ADA, model="speech", **texts).json()
    described = {"name": name, "mime_type": "audio/wav", "file_size": len(ADA), "created_at": stored["created_at"]}
    assert stored["success"] and stored["voice"] == described | texts
    listed = http.get("/v1/audio/voices").json()
    assert name in listed["voices"] and stored["voice"] in listed["uploaded_voices"]
    # The gateway calls `speech_stream`, and this client calls `speech`, which is another process.
    assert speak(server.client, voice=name.upper()) == before_restart["ada"]

    created = api.audio.voices.create(name=name, consent="cons_2", audio_sample=NOVA, type="audio_sample")
    assert post_speech(http, voice={"id": created.id}).content == before_restart["nova"]
    assert speak(server.client, voice=name) == before_restart["nova"]

    path = "/v1/audio/voices/Zo%C3%AB%20100%25%3F"
    assert http.delete(path).json()["success"]
    assert refusal(post_speech(http, voice=name)).startswith(f"voice: no voice '{name}' is stored")
    with pytest.raises(OmniError, match="^voice: no voice"):
        speak(server.client, voice=name)
    assert refusal(http.delete(path), 404) == f"name: no voice '{name}' is stored"


def test_the_async_client_stores_lists_and_deletes(server):
    async def use():
        async with AsyncClient(server.http) as client:
            assert (await client.store_voice("eve", NOVA))["mime_type"] == "audio/flac"
            assert "eve" in await client.voices()
            await client.delete_voice("eve")
            assert "eve" not in await client.voices()
            with pytest.raises(OmniError) as error:
                await client.delete_voice("eve")
            assert error.value.reason == "voice_not_found"

    asyncio.run(use())


BAD_RECORDINGS = {
    "is silent": audio_file(np.zeros(48_000)),
    "is longer than the limit of 30 s": audio_file(np.tile(recording(1)[:8000], 31), 8000),
    "is too short": audio_file(recording(0.5), 24_000),
    "is cut off": ADA[:60_000],
    "is not a sound or video file": b"my voice" * 100,
    "is an empty file": b"",
}


@pytest.mark.parametrize("cause", BAD_RECORDINGS)
def test_a_bad_recording_is_refused_with_its_cause_and_replaces_nothing(server, http, before_restart, cause):
    assert refusal(store(http, "ada", BAD_RECORDINGS[cause])).startswith(f"audio_sample: {cause}")
    with pytest.raises(OmniError, match=f"^ref_audio: {cause}"):
        speak(server.client, ref_audio=BAD_RECORDINGS[cause])
    assert speak(server.client, voice="ada") == before_restart["ada"]


def test_no_name_or_reference_is_followed_as_a_path_or_a_url(http, folder):
    outside = folder / "outside.voice"
    outside.write_bytes((folder / "voices/ada.voice").read_bytes())
    (folder / "ada.wav").write_bytes(ADA)
    before = set(folder.rglob("*"))
    assert refusal(store(http, "../new", ADA)).startswith("name: must be printable, without a slash")
    assert "is stored" in refusal(post_speech(http, voice="../outside"))
    assert "is stored" in refusal(http.delete("/v1/audio/voices/..%2Foutside"), 404)
    assert set(folder.rglob("*")) == before
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/ada.wav"
        for reference in (url, str(folder / "ada.wav"), (folder / "ada.wav").as_uri()):
            assert "fetches no URL and opens no path" in refusal(post_speech(http, ref_audio=reference))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_file_of_a_newer_format_is_reported_and_other_voices_work(http, folder, before_restart):
    (folder / "voices/later.voice").write_bytes(b'{"version": 2}\n')
    cause = "voice: the stored voice 'later' has format version 2, and this release reads version 1"
    listed = http.get("/v1/audio/voices").json()
    assert listed["warnings"] == [cause] and "later" not in listed["voices"]
    assert refusal(post_speech(http, voice="later")) == cause
    assert post_speech(http, voice="ada").content == before_restart["ada"]
    assert http.delete("/v1/audio/voices/later").status_code == 200


def test_the_manuals_examples_run(server, tmp_path):
    """They store `ada` again, so the test puts it back."""
    page = (ROOT / "docs/voices.md").read_text()
    (script,) = re.findall("^```shell\n(curl.*?)^```", page, re.S | re.M)
    (tmp_path / "ada.wav").write_bytes(NOVA)
    try:
        for code in re.findall("^```py\n(.*?)^```", page, re.S | re.M):
            test_docs.run(server, tmp_path, sys.executable, "-c", code)
        test_docs.run(server, tmp_path, "bash", "-e", "-c", script)
    finally:
        server.client.store_voice("ada", ADA, SAID)
    assert len(soundfile.read(tmp_path / "hello.mp3")[0])


def test_the_playground_records_a_voice_stores_it_and_speaks_with_it(server, before_restart, tmp_path):
    def spoken_by_the_page():
        run(page, TEXT)
        return soundfile.read(saved(page).path(), dtype="int16")[0].tobytes()

    def store_as(name):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Name").press("Enter")

    (tmp_path / "ada.wav").write_bytes(ADA)
    (tmp_path / "silence.wav").write_bytes(BAD_RECORDINGS["is silent"])
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    microphone.append(f"--use-file-for-fake-audio-capture={tmp_path / 'ada.wav'}")
    with chromium(*microphone) as browser, opened(browser, server.gateway, "phone") as page:
        page.on("dialog", lambda dialog: dialog.accept())
        choose(page, "speech")
        voices = page.get_by_role("combobox", name="Voice")
        add_file(page, "Choose a file", tmp_path / "silence.wav")
        store_as("Me")
        expect(page.get_by_role("alert")).to_contain_text("The recording is silent")

        page.get_by_role("button", name="Record a voice").click()
        expect(page.get_by_role("button", name="End the recording")).to_be_visible()
        page.wait_for_timeout(2000)
        page.get_by_role("button", name="Store the voice").click()
        expect(voices).to_have_value("Me")
        assert spoken_by_the_page() == speak(server.client, voice="me") != before_restart["ada"]

        add_file(page, "Choose a file", tmp_path / "ada.wav")
        page.get_by_label("What is said").fill(SAID)
        assert_fits(page, tmp_path)
        store_as("me")
        expect(voices).to_have_value("me")
        assert spoken_by_the_page() == before_restart["ada"]

        page.get_by_role("button", name="Delete me").click()
        expect(voices.get_by_role("option")).to_have_text(["ada", "nova"])
        assert server.client.voices() == ["ada", "nova"]

        # The page of a model that follows instructions sends them. This model then warns that it does not.
        capabilities = {"task": "speech", "inputs": [["text_input"]], "sizes": [], "voices": ["ada"]}
        page.route("**/capabilities?*", lambda route: route.fulfill(json=capabilities | {"takes_instructions": True}))
        page.reload()
        choose(page, "speech")
        run(page, TEXT, **{"Speaking style": "Shout."})
        expect(page.locator(".notes")).to_contain_text("The speaking style has no effect")
        expect(page.get_by_role("heading", name="Clone a voice")).to_be_hidden()


# Pipecat and LiveKit. `make clients` runs them and notes their requests, which CI then sends again.


@pytest.mark.long
@pytest.mark.parametrize("name", ["pipecat", "livekit"])
def test_a_stock_client_speaks_with_a_stored_voice(folder, before_restart, tmp_path, name):
    if not (python := ROOT / ".clients/bin/python").exists():
        pytest.skip("run make clients")
    for voice, samples in before_restart.items():
        (tmp_path / f"{voice}.pcm").write_bytes(samples)
    both = checked_server(folder / "speech.yaml", folder / "agent.yaml", name="speech")
    with both as server, recording_gateway(server) as (url, requests):
        own = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused"}
        script = FOLDER / f"use_{name}_voices.py"
        done = subprocess.run([python, script], cwd=tmp_path, env=os.environ | QUIET | own, timeout=280)
    assert done.returncode == 0
    (FOLDER / f"{name}_voices.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))


@pytest.mark.parametrize("name", ["pipecat", "livekit"])
def test_what_a_stock_client_has_sent_gets_the_stored_voice(http, before_restart, name):
    speech = sent_by(name)[:-1]
    assert len(speech) == 2
    for request in speech:
        assert http.post(request["path"], json=request["json"]).status_code == 200
        as_samples = request["json"] | {"response_format": "pcm", "stream_format": "audio"}
        assert http.post(request["path"], json=as_samples).content == before_restart[request["json"]["voice"]]
