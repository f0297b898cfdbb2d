"""`map` of both clients, on a simulated server whose answers the test decides. tests/e2e has the real one."""

import asyncio
import io
import threading
import time
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
from PIL import Image, ImageSequence

from omni_client import AsyncClient, Client, OmniError, Result, _map, _wire

BATCH = 4
ORIENTATION = 274  # the EXIF tag
DESCRIPTION = {"capacity": 100, "max_num_seqs": {"ar": BATCH}}


def answer(prompt, queue_ms=0, work_ms=1):
    return Result(texts=[prompt], stats={"stages": {"ar": {"queue_ms": queue_ms, "total_ms": queue_ms + work_ms}}})


@pytest.fixture(params=["sync", "async"])
def run_map(request, monkeypatch):
    """Gives `map("text", ...)` as a plain iterator. `serve` answers each request, in a thread."""
    monkeypatch.setattr(_map, "RESTART_POLL_SECONDS", 0.01)

    def run(serve, prompts, check_health=lambda: None, **options):
        def infer(self, model, prompt, images, parameters, has_text_output):
            if "describe" in parameters:
                return Result(stats=DESCRIPTION)
            if images:
                parameters["images"] = [Image.open(io.BytesIO(_wire.content_of(image))) for image in images]
            return check_health() if "health_check" in parameters else serve(prompt, **parameters)

        async def infer_in_thread(*args, **kwargs):
            return await asyncio.to_thread(infer, *args, **kwargs)

        monkeypatch.setattr(Client, "_infer", infer)
        monkeypatch.setattr(AsyncClient, "_infer", infer_in_thread)
        client = Client() if request.param == "sync" else AsyncClient()
        client._has_text_output["text"] = True
        results = client.map("text", prompts, **options)
        if request.param == "sync":
            with client:
                yield from results
            return

        async def next_result():
            return await anext(results, None)

        with asyncio.Runner() as runner:
            while (result := runner.run(next_result())) is not None:
                yield result

    return run


def numbers():
    return map(str, count())


def test_the_others_go_on_behind_a_slow_request_until_their_results_fill_the_memory(run_map, monkeypatch):
    monkeypatch.setattr(_map, "MAX_HELD_BYTES", 200 * _map.RESULT_BYTES)
    served = []
    many_served = threading.Event()

    def serve(prompt):
        if prompt == "0":
            assert many_served.wait(10)
            time.sleep(0.2)
            return answer(str(len(served)))
        served.append(prompt)
        if len(served) >= 195:
            many_served.set()
        return answer(prompt)

    first, *rest = (result.text for result in islice(run_map(serve, numbers()), 300))
    assert 195 <= int(first) <= 200 + 2 * BATCH
    assert rest == [str(number) for number in range(1, 300)]


def test_for_a_slow_reader_few_prompts_are_read_ahead(run_map):
    prompts = numbers()
    for _ in islice(run_map(answer, prompts), 50):
        time.sleep(0.005)
    assert int(next(prompts)) <= 50 + 6 * BATCH


def test_an_items_own_parameters_win_and_a_failure_stays_in_its_place(run_map, capsys):
    def serve(prompt, seed):
        if prompt == "bad":
            raise OmniError("seed: no", "INVALID_ARG")
        return answer(f"{prompt} {seed}")

    items = ["a", "bad", {"prompt": "b", "seed": 2}, {"prompt": "c", "nosuch": 1}]
    first, refused, own, unsendable = run_map(serve, items, seed=1)
    assert (first.text, first.error, own.text) == ("a 1", None, "b 2")
    assert (refused.error.code, unsendable.error.code) == ("INVALID_ARG", "INVALID_ARG")
    for name in ("text", "images", "stats", "outputs"):
        with pytest.raises(OmniError, match="seed: no"):
            getattr(refused, name)
    bar = capsys.readouterr().err
    assert "4/4" in bar and "failed=2" in bar


def test_a_prompt_is_sent_as_it_was_when_the_iterable_gave_it(run_map, tmp_path):
    frames = [Image.new("L", (8, 8), number) for number in range(20)]
    frames[0].save(tmp_path / "pages.tiff", save_all=True, append_images=frames[1:])

    def prompts():
        chat = [{"role": "user"}]
        array = np.zeros(1, int)
        with Image.open(tmp_path / "pages.tiff") as pages:
            for number, page in enumerate(ImageSequence.Iterator(pages)):
                chat[0]["content"] = number
                array[0] = number
                page.save(tmp_path / "page.png")
                yield {"prompt": chat, "images": [page, str(tmp_path / "page.png")], "inputs": {"array": array}}

    def serve(prompt, images, inputs):
        time.sleep(0.01)
        return answer(str({prompt[0]["content"], int(inputs["array"][0]), *(each.getpixel((0, 0)) for each in images)}))

    assert [result.text for result in run_map(serve, prompts())] == [str({number}) for number in range(20)]


def test_all_prompts_may_share_an_image_and_a_prompts_own_keeps_its_orientation(run_map, tmp_path):
    Image.effect_noise((200, 200), 50).save(tmp_path / "noise.png")
    turned = Image.new("L", (8, 4))
    turned.getexif()[ORIENTATION] = 6

    def serve(prompt, images):
        return answer(f"{images[0].width} {images[0].getexif().get(ORIENTATION)}")

    with Image.open(tmp_path / "noise.png") as shared:
        results = run_map(serve, [*"abcdefgh", {"images": [turned]}], images=iter([shared]))
        assert [result.text for result in results] == ["200 None"] * 8 + ["8 6"]


def test_a_slow_iterable_does_not_hold_back_the_results(run_map, monkeypatch):
    monkeypatch.setitem(DESCRIPTION, "max_num_seqs", {"ar": 50})
    read = []

    def prompts():
        for number in numbers():
            time.sleep(0.03)
            read.append(number)
            yield number

    assert next(run_map(answer, prompts())).text == "0"
    assert len(read) < 50


def test_an_asynchronous_iterable_may_wait_for_the_results(monkeypatch):
    async def call(self, prompt="", describe=False, **_):
        return Result(stats=DESCRIPTION) if describe else answer(prompt + "!")

    async def run():
        prompts = asyncio.Queue()
        prompts.put_nowait("")

        async def feedback():
            while (prompt := await prompts.get()) != "!!!":
                yield prompt

        async for result in AsyncClient().map("echo", feedback()):
            prompts.put_nowait(result.text)
        return result.text

    monkeypatch.setattr(AsyncClient, "_call_pipeline", call)
    assert asyncio.run(asyncio.wait_for(run(), 10)) == "!!!"


def test_an_error_of_the_iterable_comes_after_the_results_before_it(run_map):
    results = run_map(answer, (str(1 // number) for number in (1, 1, 0)), progress=False)
    assert [result.text for result in islice(results, 2)] == ["1", "1"]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_restart_of_the_server_loses_no_request(run_map):
    down_for_checks = [0]
    seen = set()

    def fail_if_down():
        if down_for_checks[0]:
            raise OmniError("the server cannot be reached", "UNAVAILABLE")

    def serve(prompt):
        if prompt == "20" and prompt not in seen:
            down_for_checks[0] = 5
        seen.add(prompt)
        fail_if_down()
        return answer(prompt)

    def check_health():
        down_for_checks[0] = max(down_for_checks[0] - 1, 0)
        fail_if_down()

    prompts = list(islice(numbers(), 100))
    assert [result.text for result in run_map(serve, prompts, check_health)] == prompts


def test_a_server_that_stays_away_ends_the_map_and_does_not_use_up_the_prompts(run_map, monkeypatch):
    monkeypatch.setattr(_map, "RESTART_SECONDS", 0.05)

    def fail(*_):
        raise OmniError("the server cannot be reached", "UNAVAILABLE")

    prompts = numbers()
    with pytest.raises(OmniError, match="cannot be reached"):
        next(run_map(fail, prompts, fail))
    assert int(next(prompts)) <= 2 * BATCH


def test_a_request_that_times_out_is_sent_again_unless_the_timeout_is_the_users(run_map):
    attempts = Counter()

    def serve(prompt, **_):
        attempts[prompt] += 1
        raise OmniError("timeout", "UNAVAILABLE", reason="timeout")

    results = run_map(serve, ["default", {"prompt": "own", "timeout": 5}])
    assert [result.error.reason for result in results] == ["timeout"] * 2
    assert attempts == {"default": 3, "own": 1}


@pytest.mark.parametrize(("real_batch", "batch_seconds"), [(1, 60), (8, 100), (64, 100)])
def test_the_window_fills_a_slow_servers_batch_but_not_its_queue(real_batch, batch_seconds):
    window = _map.Window({"capacity": 320, "max_num_seqs": {"ar": 64, "diffusion": 64}})
    for _ in range(1000):
        batches_ahead = (window.size - 1) // real_batch
        window.note_result(answer("", queue_ms=1000 * batch_seconds * batches_ahead, work_ms=1000 * batch_seconds))
    assert 2 * real_batch <= window.size <= 3 * real_batch + 1


def test_one_prompt_is_not_taken_for_its_characters():
    with pytest.raises(TypeError, match="prompts: must be an iterable of prompts, not one str"):
        AsyncClient().map("text", "Once upon a time")
