"""A chat about a video on a real server, which has no torchvision."""

import base64

import openai
import pytest
import transformers

from omni_client import Client
from tests.models.test_video_input import CHATS, expected_answers, save_qwen3_vl_for_video
from tests.support.server import Served, omni
from tests.support.text import tokens_in


def test_the_clients_and_the_gateway_give_transformers_answer(tmp_path, small_vocabulary):
    folder = save_qwen3_vl_for_video(tmp_path / "model", small_vocabulary)
    ((prompt, answer),) = expected_answers(folder, CHATS[:1])
    answer_text = transformers.AutoTokenizer.from_pretrained(folder).decode(answer, skip_special_tokens=True)
    messages, _, (video,) = CHATS[0]
    _, question = messages[0]["content"]
    path = tmp_path / "clip.mp4"
    path.write_bytes(video)
    greedy = {"temperature": 0, "max_tokens": 8}

    def ask(api, url):
        content = [{"type": "video_url", "video_url": {"url": url}}, question]
        return api.chat.completions.create(model="text", messages=[{"role": "user", "content": content}], **greedy)

    with Served(folder, "--dtype=float32", name="text", openai=True) as server:
        assert tokens_in(server.client.text(messages, videos=path, logprobs=0, **greedy).logprobs[0]) == answer
        with Client(server.http) as client:  # A video that no part places goes before the text.
            events = client.stream("text", [{"role": "user", "content": question["text"]}], videos=[video], **greedy)
            assert "".join(event.text for event in events) == answer_text
        options = [
            "--pipeline=text",
            "--url",
            server.grpc,
            "--video",
            path,
            "-p",
            "temperature=0",
            "-p",
            "max_tokens=8",
        ]
        assert omni("generate", question["text"], *options).stdout.strip() == answer_text.strip()
        with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused") as api:
            completion = ask(api, f"data:video/mp4;base64,{base64.b64encode(video).decode()}")
            assert completion.choices[0].message.content == answer_text
            assert completion.usage.prompt_tokens == len(prompt)
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                ask(api, f"{server.gateway}/clip.mp4")
        server.assert_nothing_leaks()
