"""Qwen3-Omni's three stages on a real server."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.models.test_qwen3_omni import ASKS, png
from tests.support.server import Served
from tests.support.sound import audio_file, samples_of
from tests.support.text import tokens_in


def check_the_gateway(server, answers):
    sound = base64.b64encode(audio_file(ASKS[2].audio()[0], subtype="FLOAT")).decode()
    media = {
        1: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(ASKS[1].images()[0]).decode()}"}},
        2: {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}},
    }
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused") as api:
        for number, part in media.items():
            ask = ASKS[number]
            answer = api.chat.completions.create(
                model="speech",
                messages=[{"role": "user", "content": [part, {"type": "text", "text": ask.text}]}],
                audio={"voice": ask.voice, "format": "wav"},
                temperature=0,
                max_tokens=ask.max_tokens,
                extra_body={"max_audio_tokens": ask.frames},
            )
            ours = samples_of(base64.b64decode(answer.choices[0].message.audio.data))
            assert np.abs(ours - answers[number][2]).max() < 1e-4
        with api.realtime.connect(model="speech") as connection:  # it has no stage that transcribes
            connection.session.update(session={"max_output_tokens": 4, "audio": {"input": {"turn_detection": None}}})
            connection.input_audio_buffer.append(audio=base64.b64encode(bytes(9600)).decode())
            connection.input_audio_buffer.commit()
            connection.response.create(response={"output_modalities": ["text"]})
            done = next(event for event in connection if event.type in ("response.done", "error"))
            assert done.response.usage.output_tokens == 4


@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.long)])
def test_eight_at_once_equal_transformers_also_when_the_talker_is_killed(qwen_folder, stock_qwen, transport):
    def check(ask, expected, kill=False):
        options = {"voice": ask.voice, "max_tokens": ask.max_tokens, "max_audio_tokens": ask.frames}
        options |= {"images": ask.images(), "audio": [audio_file(each, subtype="FLOAT") for each in ask.audio()]}
        events = []
        for event in server.client.stream("speech", ask.text, temperature=0, logprobs=0, **options):
            events.append(event)
            if kill and event.audio_files:
                kill = not server.signal("speech_talker worker")
        assert [token for event in events for each in event.logprobs for token in tokens_in(each)] == expected[0]
        assert np.abs(samples_of(*(file for event in events for file in event.audio_files)) - expected[2]).max() < 1e-4

    answers = [ask.stock(stock_qwen) for ask in ASKS]
    settings = ["--set=dtype=float32", f"--set=kv_transfer_config.kv_connector_extra_config.transport={transport}"]
    with Served("--model", qwen_folder, *settings, name="speech", openai=True) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(check, ASKS, answers))
        check_the_gateway(server, answers)
        if transport == "tcp":
            longest = max(range(len(ASKS)), key=lambda at: len(answers[at][1]))
            check(ASKS[longest], answers[longest], kill=True)
            assert server.metric("omni_stage_restarts_total", stage="talker") == 1
        server.assert_nothing_leaks()
