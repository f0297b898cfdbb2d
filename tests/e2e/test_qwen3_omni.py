"""Qwen3-Omni's three stages on a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models.test_qwen3_omni import ASKS
from tests.support.server import Served
from tests.support.sound import audio_file, samples_of
from tests.support.text import tokens_in


@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.long)])
def test_eight_at_once_equal_transformers_also_when_the_talker_is_killed(qwen_folder, stock_qwen, transport):
    def check(ask, expected, kill=False):
        options = {"voice": ask.voice, "max_tokens": ask.max_tokens, "max_audio_tokens": ask.frames}
        options |= {"images": ask.images(), "audio": [audio_file(each, subtype="FLOAT") for each in ask.audio()]}
        events = []
        for event in server.client.stream("speech", ask.text, temperature=0, logprobs=0, **options):
            events.append(event)
            if kill and event.audio_files:
                kill = not server.signal("speech_talker")
        assert [token for event in events for each in event.logprobs for token in tokens_in(each)] == expected[0]
        assert np.abs(samples_of(*(file for event in events for file in event.audio_files)) - expected[2]).max() < 1e-4

    answers = [ask.stock(stock_qwen) for ask in ASKS]
    settings = ["--set=dtype=float32", f"--set=kv_transfer_config.kv_connector_extra_config.transport={transport}"]
    with Served("--model", qwen_folder, *settings, name="speech") as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(check, ASKS, answers))
        if transport == "tcp":
            longest = max(range(len(ASKS)), key=lambda at: len(answers[at][1]))
            check(ASKS[longest], answers[longest], kill=True)
            assert server.metric("omni_stage_restarts_total", stage="talker") == 1
        server.assert_nothing_leaks()
