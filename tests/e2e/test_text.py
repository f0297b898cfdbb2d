"""The text pipeline through Triton, against transformers."""

import asyncio
import json
import queue
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc

from omni_client import AsyncClient, Client, OmniError
from tests.support.server import Served, eventually, omni
from tests.support.text import PROMPTS, tokens_in

LONG = {"max_tokens": 4000, "ignore_eos": True}


def greedy(client, prompt, count=20):
    return tokens_in(client.text(prompt, max_tokens=count, temperature=0, logprobs=0).logprobs[0])


def generate(server, body, route="text/generate"):
    request = urllib.request.Request(f"{server.http}/v2/models/{route}", json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.loads(response.read().removeprefix(b"data:"))


def test_alone_greedy_text_equals_transformers(server, smollm):
    for prompt in PROMPTS[:4]:
        assert greedy(server.client, prompt) == smollm.greedy(prompt, 20)


def test_sixteen_at_a_time_greedy_text_equals_transformers(server, smollm):
    with ThreadPoolExecutor(16) as pool:
        ours = list(pool.map(lambda prompt: greedy(server.client, prompt), PROMPTS))
    assert ours == [smollm.greedy(prompt, 20) for prompt in PROMPTS]
    assert server.metric("omni_batch_size_count") > server.metric("omni_batch_size_bucket", le="8")


@pytest.mark.long
def test_split_into_two_stages_it_gives_the_same_tokens(smollm):
    with Served("text-split", "--set", "dtype=float32", name="text") as split, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda p: greedy(split.client, p), PROMPTS)) == [smollm.greedy(p, 20) for p in PROMPTS]
        split.assert_nothing_leaks()
        assert split.metric("omni_kv_transfer_bytes_total", stage="decode", connector="nixl") > 0


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_stream_has_whole_characters_that_join_to_the_unstreamed_text(server, smollm, protocol):
    prompt, options = "🦜🦜🦜 漢字 🦜🦜🦜 漢字 🦜🦜🦜 漢字 🦜", {"max_tokens": 18, "temperature": 0}
    with Client(getattr(server, protocol)) as client:
        pieces = [event.text for event in client.stream("text", prompt, **options)]
        assert "".join(pieces) == client.text(prompt, **options).text == smollm.text(prompt, 18)
    assert "🦜" in pieces, "no character spanned several tokens"
    assert "\ufffd" not in "".join(pieces[:-1])


def test_a_request_written_for_tritons_vllm_backend_works(server, smollm):
    prompt = PROMPTS[0]
    body = {"text_input": prompt, "parameters": {"stream": False, "temperature": 0}}
    assert generate(server, body)["text_output"] == prompt + smollm.text(prompt, 16)
    assert generate(server, body, "text_stream/generate_stream")["text_output"] == prompt + smollm.text(prompt, 16)

    flags = ["finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens"]
    parameters = json.dumps({"temperature": "0", "max_tokens": "3", "logprobs": 1})
    body = {"text_input": prompt, "sampling_parameters": parameters, "exclude_input_in_output": True}
    answer = generate(server, body | {f"return_{name}": True for name in flags})
    assert answer["text_output"] == smollm.text(prompt, 3)
    assert (answer["finish_reason"], answer["num_input_tokens"], answer["num_output_tokens"]) == ("length", 5, 3)
    total = sum(next(iter(entry.values()))["logprob"] for entry in json.loads(answer["logprobs"]))
    assert answer["cumulative_logprob"] == pytest.approx(total, abs=1e-4)


def test_optional_outputs_without_logprobs_are_still_valid_json(server):
    answer = generate(
        server, {"text_input": "Hi", "max_tokens": 1, "return_cumulative_logprob": True, "return_logprobs": True}
    )
    assert answer["logprobs"] == "null"
    assert answer["cumulative_logprob"] < 0


def test_messages_go_through_the_chat_template(server, smollm):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = smollm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    result = server.client.text(chat, temperature=0, max_tokens=30)
    assert (result.text, result.finish_reasons) == (smollm.text(prompt, 30), ["stop"])


def test_a_stop_string_ends_the_text(server):
    result = server.client.text("1, 2, 3, 4,", temperature=0, max_tokens=40, stop=[" 8"])
    assert (result.text, result.finish_reasons) == (" 5, 6, 7,", ["stop"])


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_leaving_a_stream_stops_the_work(server, protocol, kind):
    async def leave():
        async with AsyncClient(getattr(server, protocol)) as client:
            async for _ in client.stream("text", "Once", **LONG):
                break
            await asyncio.to_thread(server.assert_nothing_leaks, 3)

    aborted = server.metric("omni_requests_total", outcome="aborted")
    server.assert_nothing_leaks()
    steps = server.metric("omni_step_seconds_count")
    if kind == "async":
        asyncio.run(leave())
    else:
        with Client(getattr(server, protocol)) as client:
            for _ in client.stream("text", "Once", **LONG):
                break
            server.assert_nothing_leaks(3)
    eventually(lambda: server.metric("omni_requests_total", outcome="aborted") == aborted + 1)
    print("steps:", server.metric("omni_step_seconds_count") - steps)


def test_a_deadline_ends_the_request_and_its_work(server):
    with pytest.raises(OmniError, match=r"timeout: 0.3 s ran out in stage ar") as error:
        server.client.text("Once", timeout=0.3, **LONG)
    assert error.value.code == "UNAVAILABLE"
    assert error.value.reason == "timeout"
    server.assert_nothing_leaks(3)


def test_a_stages_refusal_reaches_the_client_with_its_field_and_reason(server):
    limit = server.client.text("Once", tokenize=True).stats["max_model_len"]
    with pytest.raises(OmniError, match="^max_tokens: ") as error:
        server.client.text("Once", max_tokens=limit)
    assert error.value.code == "INVALID_ARG"
    assert error.value.field == "max_tokens"
    assert error.value.reason == "context_length_exceeded"
    assert error.value.max_model_len == limit


def test_code_in_error_puts_the_code_before_the_message(server):
    refusals = queue.SimpleQueue()
    prompt = triton_grpc.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([b"Once"], object))
    with triton_grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: refusals.put(error))
        client.async_stream_infer("text_stream", [prompt], parameters={"code_in_error": True, "n": 0})
        assert refusals.get(timeout=30).message().startswith("INVALID_ARG n: ")


def test_omni_generate_answers_a_question(server):
    question = "What is the capital of France?"
    done = omni("generate", question, "--pipeline=text", "--url", server.http, "-p", "temperature=0")
    assert (done.returncode, done.stdout[:32]) == (0, "The capital of France is Paris.\n"), done.stdout


def test_omni_generate_continues_a_raw_prompt(server, smollm):
    options = ["--pipeline=text", "--url", server.http, "-p", "temperature=0", "-p", "max_tokens=16"]
    done = omni("generate", "--raw", PROMPTS[0], *options)
    assert (done.returncode, done.stdout) == (0, smollm.text(PROMPTS[0], 16) + "\n")
