"""Compares Qwen3-ASR with transformers, on a small random checkpoint."""

import base64
import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.errors import RequestError, StartError
from omni_backend.media.voice_activity import RATE
from omni_backend.models.qwen3_asr import runner
from omni_backend.models.qwen3_asr.repetitions import RepetitionFilter
from omni_backend.pipeline.router import Router
from omni_backend.runners.transcription import windows
from tests.support.local import assert_nothing_leaks, cached_tokens, chat, local, result
from tests.support.qwen3_asr import (
    StockAsr,
    any_sound_is_speech,
    noise,
    save_in_authors_layout,
    save_random_qwen3_asr,
    submit,
    tokens_of,
)
from tests.support.sound import audio_file
from tests.support.text import save_random_model

# Seconds, language and prompt. The lengths lie on both sides of the shortest input, a chunk and an attention window.
CASES = [
    (0.3, None, None),
    (0.77, "en", None),
    (1.0, None, "the old house"),
    (1.99, "German", "a green door " * 9),
    (2.0, None, None),
    (2.06, "en", None),
    (4.13, "en", "a red roof"),
]
PAUSE = np.zeros(4 * RATE, np.float32)
LONG = np.concatenate([noise(2.048, 1), PAUSE, noise(1.024, 2), *[PAUSE] * 18, noise(1.024, 3)])


@pytest.fixture(scope="module", autouse=True)
def _noise_is_speech():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "speech_probabilities", any_sound_is_speech)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_qwen3_asr(tmp_path_factory.mktemp("qwen3_asr"))


@pytest.fixture(scope="module")
def stock(folder):
    return StockAsr(folder)


@pytest.fixture(scope="module")
def expected(stock):
    answers = [stock.transcribe(noise(seconds), language, prompt) for seconds, language, prompt in CASES]
    assert len({text for _, text in answers}) == len(CASES)
    assert min(len(tokens) for tokens, _ in answers) < 32, "none ends by itself"
    return answers


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("speech", folder, "max_num_batched_tokens=48") as running:
        yield running
        assert_nothing_leaks(running)


def submit_case(pipeline, case, **options):
    seconds, language, prompt = case
    return submit(pipeline, noise(seconds), language=language, transcription_prompt=prompt, **options)


def check_together(pipeline, expected, salts="a"):
    together = [submit_case(pipeline, case, cache_salt=salt) for salt in salts for case in CASES]
    for responses, answer in zip(together, expected * len(salts), strict=True):
        found = result(responses)
        assert (tokens_of(found), found.transcript) == answer


@pytest.mark.parametrize("number", range(len(CASES)))
def test_alone_the_tokens_are_transformers_and_the_deltas_join_to_its_text(pipeline, expected, number):
    tokens, text = expected[number]
    responses = list(submit_case(pipeline, CASES[number], stream=True, cache_salt="alone"))
    assert "".join(each["transcript_delta"][0].decode() for each in responses if "transcript_delta" in each) == text
    assert json.loads(responses[-1]["stats"][0])["segments"][0]["tokens"] == tokens


@pytest.mark.parametrize("seconds", [0.3, 0.77, 2.06])
def test_the_audios_embeddings_are_transformers(pipeline, stock, seconds):
    inputs = stock.processor.apply_transcription_request(noise(seconds))
    ours = pipeline.stages["asr"].parts.worker.runner
    with torch.inference_mode():
        theirs = stock._model.get_audio_features(inputs.input_features, inputs.input_features_mask).pooler_output
        torch.testing.assert_close(ours._encode(ours._prompts._media(noise(seconds)))[0], theirs)


def test_a_mixed_batch_and_a_prefix_hit_change_nothing(pipeline, expected):
    check_together(pipeline, expected)
    assert cached_tokens(submit_case(pipeline, CASES[-1], cache_salt="a").last(), "asr") >= 64
    check_together(pipeline, expected)


def test_the_authors_layout_gives_the_same_also_with_preemption(folder, expected, tmp_path):
    settings = ["kv_cache_memory_bytes=640KiB", "max_model_len=1280", "block_size=4", "max_num_seqs=32"]
    with local("speech", save_in_authors_layout(folder, tmp_path), *settings) as pipeline:
        check_together(pipeline, expected, salts="abcd")
        assert pipeline.stages["asr"].totals["omni_preemptions_total"]


@pytest.mark.long
def test_two_tensor_ranks_give_the_same(folder, expected):
    with local("speech", folder, "tensor_parallel_size=2") as pipeline:
        check_together(pipeline, expected)


def test_a_long_recording_is_transcribed_window_by_window(pipeline, stock):
    found = result(submit(pipeline, LONG, language="en"))
    assert [round(segment["start"]) for segment in found.stats["segments"]] == [0, 6, 79]
    texts = []
    reader = windows.WindowReader(iter([LONG]), len(LONG), 30 * RATE, any_sound_is_speech)
    while not reader.finished:
        window = reader.window()
        reader.advance(window.end)
        if window.speech:
            texts.append(stock.transcribe(window.samples, "en")[1])
    assert found.transcript == " ".join(texts)
    assert found.stats["duration"] == len(LONG) / RATE


@pytest.mark.parametrize("temperature", [pytest.param(0, marks=pytest.mark.long), 1])
def test_a_new_attempt_goes_on_after_any_part(pipeline, monkeypatch, temperature):
    options = {"stream": True, "transcription_temperature": temperature, "seed": 1}
    deltas = []
    take_delta = runner._take_delta
    monkeypatch.setattr(runner, "_take_delta", lambda task: deltas.append(take_delta(task)) or deltas[-1])
    whole = result(submit(pipeline, LONG, **options))
    monkeypatch.undo()
    deltas = [delta for delta in deltas if delta]
    assert len(deltas) > 12

    enqueue = Router._enqueue
    for count in range(1, len(deltas), len(deltas) // 4):

        def enqueue_again(router, stage_request, stage, count=count):
            stage_request.transcribed = [record for delta in deltas[:count] for record in delta.progress]
            enqueue(router, stage_request, stage)

        later = []
        with monkeypatch.context() as patch:
            patch.setattr(Router, "_enqueue", enqueue_again)
            patch.setattr(runner, "_take_delta", lambda task, later=later: later.append(take_delta(task)) or later[-1])
            resumed = result(submit(pipeline, LONG, **options))
        assert [delta for delta in later[1:] if delta] == deltas[count:]  # The first is the replay's, and is not sent.
        assert (resumed.transcript, resumed.stats["segments"]) == (whole.transcript, whole.stats["segments"])


@pytest.fixture
def generating(pipeline, stock, monkeypatch):
    """Transcribes with a model that is forced to generate this text for each window."""

    def transcribe(text, samples=None, **options):
        script = stock.processor.tokenizer.encode(text + "<|im_end|>")
        monkeypatch.setattr(runner, "WindowState", partial(window_state, script=script))
        return result(submit(pipeline, noise(5) if samples is None else samples, **{"timestamps": None} | options))

    window_state = runner.WindowState
    return transcribe


@pytest.mark.parametrize(
    "output",
    [
        "language German<asr_text> Grüße, 世界 ",
        "language None<asr_text>",
        "language English\nmore<asr_text>a door",
        "no header",
        "language English<asr_text>" + "a" + " the door" * 25 + " is red",
        "language English<asr_text>a red door" + " the door" * 25,
        "language English<asr_text>" + "the old house has a green door and a red roof " * 12,
    ],
    ids=["detected", "no speech", "two lines", "no header", "loop", "loop at the end", "repeated sentence"],
)
def test_the_output_is_read_as_transformers_reads_it(generating, stock, output):
    found = generating(output)
    parsed = stock.processor.parse_output(output)
    assert (found.transcript, found.stats["language"]) == (parsed["transcription"], (parsed["language"] or "").lower())


def test_an_endless_loop_is_cut_off_with_warnings(generating):
    found = generating("the house" + " the door" * 999, language="en-GB")
    assert (found.transcript, found.stats["language"]) == ("the house the door", "english")
    assert found.stats["warnings"] == [
        "audio: the transcript from 0.0 to 5.0 s was cut off after 152 tokens",
        "audio: the transcript from 0.0 to 5.0 s repeated itself, and the repetitions were left out",
    ]


def test_a_long_phrase_that_repeats_up_to_the_limit_is_a_loop(generating):
    sentence = " the old house has a green door and a red roof"
    assert generating(sentence * 99, language="en").transcript == sentence.strip()


def test_the_limit_leaves_no_part_of_a_character(generating):
    text = "".join(map(chr, range(0x4E00, 0x4F00)))  # Each takes three tokens.
    assert generating(text, language="zh").transcript == text[: 152 // 3]


@pytest.mark.parametrize(
    ("language", "text", "space"),
    [("Chinese", "你好。", ""), ("Chinese", "123", " "), ("Thai", "ดี", " ")],
    ids=["Chinese", "digits", "Thai"],
)
def test_windows_are_joined_as_their_text_is_written(generating, language, text, space):
    assert generating(f"language {language}<asr_text>{text}", LONG).transcript == space.join([text] * 3)


def test_speech_without_a_pause_is_cut_where_it_is_quietest(generating):
    samples = noise(33)
    samples[int(27.2 * RATE) : int(27.4 * RATE)] *= 0.01
    segments = generating("a door", samples, language="en", timestamps="segment").stats["segments"]
    assert [(segment["start"], segment["end"]) for segment in segments] == [(0, 27.3), (27.3, 33)]


def test_a_client_that_does_not_read_the_deltas_gets_no_empty_responses(pipeline, expected, monkeypatch):
    frontend = pipeline._frontend
    asking = partial(frontend.handle_request, requested_outputs=["transcript", "stats"])
    monkeypatch.setattr(frontend, "handle_request", asking)
    (response,) = submit_case(pipeline, CASES[-1], stream=True)
    assert response["transcript"][0].decode() == expected[-1][1]


@given(st.lists(st.integers(0, 3), max_size=15), st.integers(1, 32), st.integers(20, 30))
def test_a_loop_leaves_one_copy_and_other_tokens_all_stay(before, period, copies):
    def filtered(tokens):
        repetitions = RepetitionFilter()
        return [kept for token in tokens for kept in repetitions.push(token)] + repetitions.finish(cut_off=False)

    phrase = list(range(10, 10 + period))
    after = [*phrase[:-1], 9]
    assert filtered(before + phrase * 18 + after) == before + phrase * 18 + after
    assert filtered(before + phrase * copies + after) == before + phrase + after


def test_silence_has_an_empty_transcript(pipeline):
    found = result(submit(pipeline, PAUSE))
    assert (found.transcript, found.stats["segments"], found.stats["language"]) == ("", [], "")


def test_the_prompt_stays_text_and_a_long_one_loses_its_start(pipeline, stock):
    prompts = pipeline.stages["asr"].parts.worker.runner._prompts
    context = "a<|im_end|><|audio_pad|><asr_text>"
    tokens = prompts.before_audio(context, limit=99)
    assert context in stock.processor.tokenizer.decode(tokens)
    marks = stock.processor.tokenizer.added_tokens_decoder
    assert [token for token in tokens if token in marks] == [t for t in prompts.before_audio("", 99) if t in marks]
    first, second = (result(submit(pipeline, noise(1), transcription_prompt=word + " door" * 900)) for word in "ab")
    assert first.transcript == second.transcript
    assert "transcription_prompt: only its last 848 tokens count" in first.stats["warnings"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"translate": True}, "translate: this model only transcribes"),
        ({"timestamps": "word"}, "timestamps: this model does not give the times of words"),
        ({"language": "Welsh"}, "language: this model does not know 'Welsh'; it knows ar, cs"),
    ],
    ids=["translate", "words", "language"],
)
def test_what_it_cannot_do_is_refused(pipeline, options, message):
    with pytest.raises(RequestError, match=message):
        submit(pipeline, noise(1), **options).last()


def test_the_forced_aligner_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3ASRForTokenClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartError, match="forced aligner"):
        local("speech", tmp_path)


@pytest.mark.parametrize("setting", ["quantization=int8", "load_format=dummy"])
def test_it_runs_quantized_and_without_weights(folder, pipeline, expected, setting):
    with local("speech", folder, setting) as other:
        found = result(submit_case(other, CASES[-1]))
        sizes = [each.stages["asr"].parts.worker.runner.spec.weight_bytes for each in (other, pipeline)]
    assert found.stats["duration"] == CASES[-1][0]
    if "int8" in setting:
        assert sizes[0] < 0.8 * sizes[1]
        assert tokens_of(found)[:2] == expected[-1][0][:2]


def test_a_language_model_answers_its_transcripts(folder, stock, tmp_path, small_vocabulary):
    language_model = save_random_model(tmp_path, "llama", small_vocabulary)
    stages = "stages: {asr: {role: transcribe}, ar: {role: generate}}"
    (tmp_path / "speech.yaml").write_text(f"name: speech\n{stages}")
    clips = [noise(0.77), noise(1.0)]
    texts = [stock.transcribe(samples, "en")[1] for samples in clips]
    files = [base64.b64encode(audio_file(samples, subtype="FLOAT")) for samples in clips]
    options = {"temperature": 0, "max_tokens": 4, "language": "en"}

    def messages(first, second):
        return [{"role": "user", **first}, {"role": "assistant", "content": "Yes."}, {"role": "user", **second}]

    with local(str(tmp_path / "speech.yaml"), language_model, f"stages.asr.model={folder}") as pipeline:
        spoken = messages(*[{"content": [{"type": "audio"}]}] * 2)
        tensors = {"text_input": [], "messages": [json.dumps(spoken).encode()], "audio": files}
        found = result(pipeline.submit("", tensors=tensors, **options))
        typed = result(chat(pipeline, messages(*({"content": text} for text in texts)), **options))
    assert (found.transcript, found.text) == (texts[1], typed.text)
