"""Compares Qwen3-TTS with `qwen-tts`."""

import base64
import json
import shutil
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain
from unittest import mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from omni_backend.bench.published_tts import qwen3_tts
from omni_backend.engine import text_inbox
from omni_backend.errors import RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.qwen3_tts import talker
from omni_backend.models.qwen3_tts.prompt import AnswerPrompt, Prompt, Voice
from omni_backend.models.qwen3_tts.talker_config import read_config
from omni_backend.models.qwen3_tts.tokenizer import TurnTokenizer
from omni_backend.models.qwen3_tts.voice_encoder import VoiceEncoder
from omni_backend.runners.codec import runner as codec_runner
from omni_backend.runners.codec.decoder import ChunkDecoder
from omni_backend.runners.talker.frame import FrameSampler
from omni_backend.worker.local_executor import DECODE_THREADS
from tests.support.hub import MockHub
from tests.support.local import assert_nothing_leaks, cached_tokens, local, result
from tests.support.qwen3_tts import ASKS, CHECKPOINTS, LONG, SAID, Ask, assert_same_samples
from tests.support.server import eventually
from tests.support.sound import audio_file, samples_of, sounds_in
from tests.support.text import save_random_model

CODES_SEEN = []
SMALL = ("max_model_len=512", "kv_cache_memory_bytes=4MiB", "block_size=4", "max_num_batched_tokens=24")
EDGES = f"edges=[{{from: talker, to: code2wav, processor: {__name__}.keep_codes}}]"


def keep_codes(chunk):
    CODES_SEEN.append(chunk["codes"].tolist())
    return chunk


@pytest.fixture(scope="module")
def stock(stock_tts, tts_folders):
    return lambda ask: ask.stock(stock_tts, tts_folders)


@pytest.fixture(scope="module")
def expected(stock):
    answers = {name: stock(ask) for name, ask in ASKS.items()}
    assert all(np.std(samples) > 0.02 and np.mean(np.abs(samples) == 1) < 0.1 for _, samples in answers.values())
    assert any(len(answers[name][0]) < ask.frames for name, ask in ASKS.items()), "none ends by itself"
    return answers


@pytest.fixture(scope="module")
def serve(tts_folders):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(local("speech", tts_folders[name], EDGES, *SMALL)))


def check(responses, answer):
    responses = list(responses)
    assert_same_samples(samples_of(*sounds_in(responses)), answer[1])
    return responses[-1]


def warnings_of(responses):
    """Leaves out the one that a test's small `max_audio_tokens` brings about."""
    return [each for each in result(responses).stats.get("warnings", []) if not each.startswith("max_audio_tokens")]


def sound(responses):
    return samples_of(*sounds_in(responses)).tobytes()


@pytest.mark.parametrize("name", ASKS)
def test_alone_the_codes_and_the_samples_are_the_references(serve, expected, name):
    pipeline = serve(ASKS[name].checkpoint)
    CODES_SEEN.clear()
    check(ASKS[name].submit(pipeline), expected[name])
    assert [*chain(*CODES_SEEN)] == expected[name][0]
    assert len(CODES_SEEN[0]) == 1
    assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_in_a_mixed_batch_each_gets_its_own(serve, expected, checkpoint):
    pipeline = serve(checkpoint)
    names = [name for name, ask in ASKS.items() if ask.checkpoint == checkpoint] * 2
    for name, responses in zip(names, [ASKS[name].submit(pipeline) for name in names], strict=True):
        check(responses, expected[name])
    assert_nothing_leaks(pipeline)


def test_the_audio_does_not_end_before_its_second_frame(tts_folders, stock_tts, tmp_path):
    folder = shutil.copytree(tts_folders["custom_voice"], tmp_path / "ends")
    weights = load_file(folder / "model.safetensors")
    head = weights["talker.codec_head.weight"]
    ask = replace(ASKS["speaker"], checkpoint="ends")
    first_code = ASKS["speaker"].stock(stock_tts, tts_folders)[0][0][0]
    end_code = json.loads((folder / "config.json").read_text())["talker_config"]["codec_eos_token_id"]
    head[end_code] = 2 * head[first_code]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with local("speech", folder, *SMALL) as pipeline:
        check(ask.submit(pipeline), ask.stock(stock_tts, {"ends": folder}))


@pytest.mark.long
@pytest.mark.parametrize("setting", ["tensor_parallel_size=2", "kv_cache_memory_bytes=0.08MB"])
def test_over_ranks_and_with_preemption_it_gives_the_same(tts_folders, expected, setting):
    names = [name for name, ask in ASKS.items() if ask.checkpoint == "base"] * 2
    with local("speech", tts_folders["base"], "max_model_len=128", f"stages.talker.{setting}") as pipeline:
        for name, responses in zip(names, [ASKS[name].submit(pipeline) for name in names], strict=True):
            check(responses, expected[name])
        assert "memory" not in setting or pipeline.stages["talker"].totals["omni_preemptions_total"]


# Cloning


def test_a_voice_is_encoded_once_for_each_salt_and_its_prompt_is_a_prefix_hit(serve, stock, tts_folders, monkeypatch):
    encoded = []
    codes = VoiceEncoder.codes
    monkeypatch.setattr(VoiceEncoder, "codes", lambda self, samples: encoded.append(1) or codes(self, samples))
    pipeline = serve("base")
    first = Ask("base", "a green house", {"ref_text": SAID}, (2.5, 7), frames=6)
    second = replace(first, text="the old dog")
    answer = stock(first)
    for responses in [first.submit(pipeline) for _ in range(4)]:
        check(responses, answer)
    shared = 8 + len(AutoTokenizer.from_pretrained(tts_folders["base"]).encode(SAID))
    assert cached_tokens(check(second.submit(pipeline), stock(second)), "talker") == shared // 4 * 4
    assert len(encoded) == 1
    assert cached_tokens(check(first.submit(pipeline, cache_salt="other"), answer), "talker") == 0
    assert len(encoded) == 2


def test_a_cached_voice_does_not_wait_for_new_recordings(serve, monkeypatch):
    pipeline = serve("base")
    cached = replace(ASKS["x-vector"], frames=1)
    cached.submit(pipeline).last()
    has_spoken = threading.Event()
    waits = []
    codes = VoiceEncoder.codes

    def slow_codes(self, samples):
        waits.append(has_spoken.wait(20))
        return codes(self, samples)

    monkeypatch.setattr(VoiceEncoder, "codes", slow_codes)
    new = [replace(cached, clone=(1, 20 + seed)).submit(pipeline) for seed in range(DECODE_THREADS)]
    cached.submit(pipeline).last()
    has_spoken.set()
    assert all(sounds_in(responses) for responses in new)
    assert waits == [True] * len(new)


def test_another_recording_with_the_same_transcript_shares_no_page_from_its_embedding_on(serve, stock):
    for options in ({"ref_text": SAID}, {"x_vector_only_mode": True}):
        for seed in (11, 12):
            ask = Ask("base", "a red cat by the tree", options | {"non_streaming_mode": True}, (1.5, seed), frames=6)
            last = check(ask.submit(serve("base"), cache_salt=str(options)), stock(ask))
        assert cached_tokens(last, "talker") == 4


def test_without_a_transcript_a_voice_is_cloned_from_its_embedding(serve, expected):
    ask = ASKS["x-vector"].but(x_vector_only_mode=False, ref_text="")
    stats = json.loads(check(ask.submit(serve("base")), expected["x-vector"])["stats"][0])
    assert stats["warnings"][0].startswith("ref_text: is missing")


def test_a_silent_recording_is_refused(serve):
    tensors = {"ref_audio": [base64.b64encode(audio_file(np.zeros(32000)))]}
    with pytest.raises(RequestError, match=r"^ref_audio: is silent"):
        serve("base").submit("a cat", tensors=tensors, verbatim=True, ref_text="a").last()


# Text that is streamed in


def send_segment(pipeline, ask, session, index, text, last):
    tensors = {"session_id": [session.encode()], "end_of_segment": [last]}
    return replace(ask, text=text).submit(pipeline, tensors, segment_index=index)


@pytest.mark.parametrize(
    ("name", "size"),
    [("streaming", 7), ("design, streaming", 7), ("clone, long text", 1), ("x-vector", 7), ("language", 1)],
)
def test_streamed_text_gives_the_whole_texts_audio(serve, expected, name, size):
    ask = ASKS[name].but(non_streaming_mode=True if name == "language" else None)
    pipeline = serve(ask.checkpoint)
    session = f"{name} {size}"
    segments = [ask.text[start : start + size] for start in range(0, len(ask.text), size)]
    responses = send_segment(pipeline, ask, session, 0, segments[0], last=False)
    for index in range(1, len(segments)):
        send_segment(pipeline, ask, session, index, segments[index], last=False).last()
    send_segment(pipeline, ask, session, len(segments), "", last=True).last()
    check(responses, expected[name])
    assert_nothing_leaks(pipeline)


def test_audio_starts_after_the_first_word(serve, expected):
    ask = ASKS["streaming"].but(non_streaming_mode=None)
    pipeline = serve(ask.checkpoint)
    responses = iter(send_segment(pipeline, ask, "early", 0, LONG[:4], last=False))
    first = next(response for response in responses if "audio_output" in response)
    send_segment(pipeline, ask, "early", 1, LONG[4:], last=True).last()
    check([first, *responses], expected["streaming"])


@pytest.mark.parametrize(("name", "speed"), [("streaming", 1), ("clone, long text", 1), ("streaming", 1.5)])
def test_after_a_pause_the_played_frames_are_a_prefill_and_the_audio_is_the_same(serve, monkeypatch, name, speed):
    monkeypatch.setattr(text_inbox, "STARVED_SECONDS", 0.05)
    monkeypatch.setattr(codec_runner, "SKIPPED_FRAMES_PER_STEP", 32)
    ask = replace(ASKS[name], text=LONG * 2, frames=80).but(
        non_streaming_mode=False, temperature=1, seed=1, speed=speed
    )
    pipeline = serve(ask.checkpoint)
    CODES_SEEN.clear()
    unbroken = samples_of(*sounds_in(ask.submit(pipeline)))
    frames = len([*chain(*CODES_SEEN)])
    session = f"pause {name} {speed}"

    def speak_until_withdrawn(index, text):
        CODES_SEEN.clear()
        responses = send_segment(pipeline, ask, session, index, text, last=False)
        eventually(lambda: CODES_SEEN)
        assert_nothing_leaks(pipeline)
        return responses

    responses = speak_until_withdrawn(0, LONG)
    speak_until_withdrawn(1, LONG[:1])  # This allows no new frame.
    speak_until_withdrawn(2, LONG[1:52])
    played = len([*chain(*CODES_SEEN)])
    assert codec_runner.SKIPPED_FRAMES_PER_STEP < played < frames
    with (
        mock.patch.object(FrameSampler, "sample", autospec=True, side_effect=FrameSampler.sample) as sample,
        mock.patch.object(ChunkDecoder, "decode", autospec=True, side_effect=ChunkDecoder.decode) as decode,
    ):
        send_segment(pipeline, ask, session, 3, LONG[52:], last=True).last()
        last = check(responses, (None, unbroken))
    assert sample.call_count <= frames - played + 3  # also the prefill, the end code, and a step planned behind it
    assert cached_tokens(last, "talker") > 30
    decoded = sum(len(chunk.codes) for call in decode.call_args_list for chunk in call.args[1])
    assert decoded < frames if speed == 1 else decoded == frames


def test_after_a_language_model_it_speaks_the_answer(tts_folders, stock, small_vocabulary, tmp_path):
    language_model = save_random_model(tmp_path / "lm", "llama", small_vocabulary)
    voice = tts_folders["custom_voice"]
    stages = {
        "ar": {"role": "generate", "model": str(language_model), "first_chunk_size": 2},
        "talker": {"role": "synthesize", "model": str(voice)},
        "code2wav": {"role": "vocode", "model": str(voice)},
    }
    (tmp_path / "p.yaml").write_text(json.dumps({"name": "speech", "stages": stages}))
    text = "a red cat, on the old tree. The dog is by the house"
    ask = Ask("custom_voice", text, {"voice": "ryan", "non_streaming_mode": False}, frames=40)
    with local(str(tmp_path / "p.yaml"), None, "max_model_len=128", "kv_cache_memory_bytes=4MiB") as pipeline:
        options = {"temperature": 0, "voice": "ryan", "max_audio_tokens": 40, "max_tokens": 80}
        answer = stock(ask)
        check(pipeline.submit("hi", stream=True, structured_outputs={"choice": [text]}, **options), answer)
        check(ask.submit(pipeline), answer)
        assert not sounds_in(pipeline.submit("hi", stream=True, structured_outputs={"choice": ["***"]}, **options))
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    "text",
    ["a cat,| a dog", "你好。|世界", "“你好。|”12", "你好。|OK", "你好| OK", "안녕| 하세요", "a cat|"],
    ids=ascii,
)
def test_an_answers_clauses_are_joined_as_they_were_written(tts_folders, text):
    folder = tts_folders["custom_voice"]
    voice = Voice(instructions=[], language=None)
    parts = read_config(Checkpoint(folder)), TurnTokenizer(folder), voice
    first, second = text.split("|")
    answer = AnswerPrompt(*parts, streams=False)
    answer.feed(first.encode(), last=False)
    whole = Prompt(*parts, streams=False).feed(f"{first}{second}".encode(), last=True)
    assert answer.feed(second.strip().encode(), last=True) == whole


# Parameters


def test_sampling_repeats_with_its_seed(serve):
    def sampled(seed):
        return sound(ASKS["speaker"].submit(serve("custom_voice"), temperature=1, seed=seed, max_audio_tokens=6))

    assert sampled(1) == sampled(1) != sampled(2)


def test_sampling_follows_the_generation_config(tts_folders, stock_tts, tmp_path):
    folder = shutil.copytree(tts_folders["custom_voice"], tmp_path / "top 1")
    (folder / "generation_config.json").write_text('{"top_k": 1, "subtalker_top_k": 1, "repetition_penalty": 3.0}')
    ask = replace(ASKS["speaker"], checkpoint="top 1")
    with local("speech", folder, *SMALL) as pipeline:
        check(ask.submit(pipeline, temperature=1), ask.stock(stock_tts, {"top 1": folder}))


@pytest.mark.long
def test_sampled_codes_have_the_references_distribution(tts_folders, stock_tts, tmp_path):
    count = 1000
    ask = Ask("sampled", "a cat", {"voice": "ryan"}, frames=1)
    folder = shutil.copytree(tts_folders["custom_voice"], tmp_path / "sampled")
    first = {"temperature": 2.0, "top_k": 5, "top_p": 0.8}
    others = {"subtalker_temperature": 1.5, "subtalker_top_k": 4, "subtalker_top_p": 0.7}
    (folder / "generation_config.json").write_text(json.dumps(first | others))
    theirs = stock_tts.call("speak", folder, text=[ask.text] * count, speaker="ryan", max_new_tokens=2)["codes"]
    CODES_SEEN.clear()
    with local("speech", folder, EDGES, *SMALL) as pipeline:
        for start in range(0, count, 20):
            for responses in [ask.submit(pipeline, temperature=1, seed=start + index) for index in range(20)]:
                responses.last()
    for groups in (1, 2):
        counts = [Counter(tuple(frames[0][:groups]) for frames in codes) for codes in (CODES_SEEN, theirs)]
        assert counts[0].keys() == counts[1].keys() and len(counts[0]) > groups
        assert max(abs(counts[0][codes] - counts[1][codes]) for codes in counts[0]) < 0.1 * count


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("language", {"language": "en"}),
        ("language", {"language": "en-GB", "voice": "nova", "task_type": "CustomVoice"}),
        ("speaker", {"language": "Auto", "voice": "echo"}),
        ("dialect", {"language": "zh_CN"}),
    ],
)
def test_openais_voices_and_language_codes_are_understood(serve, expected, name, options):
    check(ASKS[name].submit(serve("custom_voice"), **options), expected[name])


def test_speed_changes_the_length(serve, expected):
    faster = samples_of(*sounds_in(ASKS["speaker"].submit(serve("custom_voice"), speed=2)))
    assert len(faster) == pytest.approx(len(expected["speaker"][1]) / 2, rel=0.02)


@pytest.mark.parametrize(
    ("name", "options", "fields"),
    [
        ("instructed", {}, []),
        ("0.6B", {}, ["instructions"]),
        ("clone", {"instructions": "old"}, ["instructions"]),
        ("design", {"voice": "alloy"}, ["voice"]),
        ("speaker", {"ref_text": "a", "top_k": 3, "temperature": 0.5}, ["ref_text", "top_k", "temperature"]),
    ],
)
def test_what_has_no_effect_gets_a_warning(serve, name, options, fields):
    warnings = warnings_of(ASKS[name].submit(serve(ASKS[name].checkpoint), max_audio_tokens=2, **options))
    assert [warning.partition(": has no effect")[0] for warning in warnings] == fields


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (Ask("custom_voice", "a", {"task_type": "VoiceDesign"}), "task_type: VoiceDesign needs .* this is CustomVoice"),
        (Ask("custom_voice", "a", {"voice": "bob"}), "voice: .*vivian, ryan"),
        (Ask("custom_voice", "a", {"language": "nl"}), "language: .*english"),
        (Ask("custom_voice", " \n"), "text_input: "),
        (Ask("custom_voice", "a cat " * 60, frames=None), "text_input: is too long to be spoken whole"),
        (Ask("voice_design", "a", clone=(1,)), "ref_audio: "),
        (Ask("base", "a"), "ref_audio: is missing"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_the_checkpoint_cannot_do_is_refused(serve, ask, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        ask.submit(serve(ask.checkpoint)).last()
    assert_nothing_leaks(serve(ask.checkpoint))


def test_audio_that_ends_before_its_text_gets_a_warning(serve):
    pipeline = serve("custom_voice_0b6")
    ask = Ask("custom_voice_0b6", "a red cat " * 100, {"non_streaming_mode": False}, frames=250)
    stats = result(ask.submit(pipeline)).stats
    assert stats["warnings"] == ["text_input: the model ended the audio before it had read all the text"]
    assert stats["incomplete_audio"] == stats["warnings"][0]


def test_audio_that_does_not_end_is_cut_by_the_texts_length(serve, monkeypatch):
    monkeypatch.setattr(talker, "RUNAWAY_FRAMES", 1)
    monkeypatch.setattr(talker, "RUNAWAY_FRAMES_PER_TOKEN", 1)
    pipeline = serve("custom_voice")
    ask = replace(ASKS["one token"], frames=None)
    for responses in (ask.submit(pipeline), send_segment(pipeline, ask, "runaway", 0, ask.text, last=True)):
        assert result(responses).stats["incomplete_audio"] == "max_audio_tokens: the audio was cut after 2 frames"
    stats = result(ask.submit(pipeline, max_audio_tokens=3)).stats
    assert stats["warnings"] == ["max_audio_tokens: the audio was cut after 3 frames"]
    assert "incomplete_audio" not in stats


# Loading


@pytest.mark.parametrize("setting", ["dtype=bfloat16", "quantization=int8", "load_format=dummy"])
def test_it_clones_at_a_lower_precision_and_without_weights(tts_folders, tmp_path, setting):
    folder = qwen3_tts(tmp_path, small=True, kind="base") if "dummy" in setting else tts_folders["base"]
    with local("speech", folder, *SMALL, setting) as pipeline:
        samples = samples_of(*sounds_in(ASKS["clone"].submit(pipeline, max_audio_tokens=2)))
    assert len(samples) == 2 * 1920 and np.std(samples) > 0


def test_from_the_hub_the_codecs_folder_is_fetched_too(tts_folders, expected, tmp_path, monkeypatch):
    with MockHub(tmp_path) as hub:
        hub.use(monkeypatch)
        hub.repositories["Qwen/TTS"] = tts_folders["custom_voice"]
        with local("speech", "Qwen/TTS", *SMALL) as pipeline:
            check(ASKS["one token"].submit(pipeline), expected["one token"])


def test_the_25_hz_models_are_refused(tmp_path):
    path = qwen3_tts(tmp_path, small=True) / "config.json"
    path.write_text(path.read_text().replace("tokenizer_12hz", "tokenizer_25hz"))
    with pytest.raises(StartError, match="only qwen3_tts_tokenizer_12hz is served"):
        local("speech", tmp_path, "load_format=dummy")
