"""Qwen3-TTS's speech tokenizer and speaker encoder, against `qwen-tts`. Qwen3-Omni's codec shares their code."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from omni_backend.bench.published_tts import FRAME_SAMPLES, SAMPLE_RATE, qwen3_tts
from omni_backend.config.settings import StageConfig
from omni_backend.errors import RequestError, StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import at_speed
from omni_backend.models.qwen3_omni import codec as omni_codec
from omni_backend.models.qwen3_tts import codec
from omni_backend.models.qwen3_tts.voice_encoder import VoiceEncoder
from omni_backend.models.registry import open_pipeline
from omni_backend.runners.codec import runner as codec_runner
from omni_backend.runners.codec.decoder import Chunk, ChunkDecoder
from tests.support.codec import Caller, assert_same_sound, joined, load_codec, random_codes, run_steps
from tests.support.kernels import NATIVE, PLAIN
from tests.support.qwen3_tts import recording

CHUNKINGS = [(1,), (1, 1, 2, 4, 8, 16, 25), (3, 7), (1, 1, 2, 4, 8, 16, 25), (60,)]


@pytest.fixture(scope="module")
def folder(tts_folders):
    return tts_folders["base"]


@pytest.fixture(scope="module")
def stock(stock_tts, folder):
    def decode(caller):
        context = caller.codes[:0] if caller.context is None else caller.context
        return stock_tts.call("decode", folder, np.concatenate([context, caller.codes]))[len(context) * FRAME_SAMPLES :]

    return decode


@pytest.fixture
def runner(folder):
    return load_codec(folder, PLAIN)


@pytest.fixture
def decoded_contexts(monkeypatch):
    contexts = []
    state_after = ChunkDecoder.state_after

    def counted(decoder, codes, state):
        contexts.append(codes)
        return state_after(decoder, codes, state)

    monkeypatch.setattr(ChunkDecoder, "state_after", counted)
    return contexts


@pytest.mark.parametrize("placement", [PLAIN, replace(NATIVE, threads=1)], ids=["torch", "native"])
def test_a_mixed_batch_gives_the_references_samples_however_it_is_chunked(folder, stock, placement):
    callers = [Caller(random_codes(20 + 9 * seed, seed), lengths) for seed, lengths in enumerate(CHUNKINGS)]
    callers += [Caller(random_codes(9), (1, 4), random_codes(frames, 9), ends_apart=True) for frames in (1, 12, 230)]
    for caller, outputs in zip(callers, run_steps(load_codec(folder, placement), placement, callers), strict=True):
        assert_same_sound(outputs, stock(caller))
        assert b"".join(output.codes for output in outputs) == caller.codes.tobytes()


def test_qwen3_omnis_first_chunk_may_be_one_frame(qwen_folder, stock_qwen):
    config = stock_qwen.model.code2wav.config
    codes = random_codes(30, groups=config.num_quantizers, size=config.codebook_size)
    with torch.no_grad():
        expected = stock_qwen.model.code2wav(torch.from_numpy(codes.T[None]))[0, 0].numpy()
    callers = [Caller(codes, lengths) for lengths in CHUNKINGS[1:]]
    for outputs in run_steps(load_codec(qwen_folder, PLAIN, omni_codec), PLAIN, callers):
        assert_same_sound(outputs, expected)


def test_after_300_frames_it_goes_on_where_the_reference_starts_again(runner, stock):
    """The small model reaches back fewer frames than the 25 from which the reference starts, so the two agree."""
    caller = Caller(random_codes(320), (25,))
    assert_same_sound(run_steps(runner, PLAIN, [caller])[0], stock(caller))


def test_the_state_after_a_context_is_that_after_decoding_all_of_it(folder):
    decoder = ChunkDecoder(codec.load_model(Checkpoint(folder), PLAIN))
    codes = random_codes(40)
    (whole,) = decoder.decode([Chunk(codes, decoder.first_state)])
    state = decoder.state_after(codes, decoder.first_state)
    torch.testing.assert_close(state.values, whole.state.values, atol=2e-5, rtol=1e-5)


def test_a_voices_context_is_decoded_once_for_each_salt(runner, stock, decoded_contexts):
    caller = Caller(random_codes(5), (2,), context=random_codes(15, 1))
    other_text = replace(caller, codes=random_codes(5, 2))
    other_voice = replace(caller, context=random_codes(15, 3))
    other_salt = replace(caller, params={"cache_salt": "other"})
    for each, decoded in [(caller, 1), (other_text, 1), (other_voice, 2), (other_salt, 3), (caller, 3)]:
        assert_same_sound(run_steps(runner, PLAIN, [each])[0], stock(each))
        assert len(decoded_contexts) == decoded


@pytest.mark.parametrize(("caches", "decoded"), [(True, 4), (False, 5)])
def test_the_least_recently_used_voice_leaves_the_cache(folder, monkeypatch, decoded_contexts, caches, decoded):
    monkeypatch.setattr(codec_runner, "CACHED_VOICES", 2)
    runner = load_codec(folder, PLAIN, enable_prefix_caching=caches)
    for voice in (0, 1, 0, 2, 1):
        run_steps(runner, PLAIN, [Caller(random_codes(1), (1,), context=random_codes(2, voice))])
    assert len(decoded_contexts) == decoded


@pytest.mark.parametrize("speed", [1, 1.5])
def test_a_new_attempt_sends_only_what_the_client_lacks(runner, speed):
    caller = Caller(random_codes(20), (1, 1, 2, 4), context=random_codes(6, 1), params={"speed": speed})
    (outputs,) = run_steps(runner, PLAIN, [caller])
    retried = replace(caller, spoken=tuple(output.codes for output in outputs[:3]))
    assert run_steps(runner, PLAIN, [retried]) == [outputs[3:]]


@pytest.mark.parametrize("ends_apart", [False, True])
@pytest.mark.parametrize("speed", [0.25, 1.3, 4])
def test_speed_changes_the_stream_as_it_would_the_whole_sound(runner, speed, ends_apart):
    caller = Caller(random_codes(30), (1, 1, 2, 4), ends_apart=ends_apart)
    normal, changed = run_steps(runner, PLAIN, [caller, replace(caller, params={"speed": speed})])
    assert len(joined(changed)) == round(30 * FRAME_SAMPLES / speed)
    assert any(output.samples for output in changed[:4])
    assert_same_sound(changed, at_speed(joined(normal), SAMPLE_RATE, speed), tolerance=1e-3)


def test_a_step_that_is_repeated_gives_the_same(runner, stock, monkeypatch):
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda batch, cache: forward(batch, cache) and forward(batch, cache))
    caller = Caller(random_codes(9), (2,), context=random_codes(3, 1))
    assert_same_sound(run_steps(runner, PLAIN, [caller])[0], stock(caller))


@pytest.mark.parametrize(
    "codes", [[[0, 0, 0, 64]], [[-1, 0, 0, 0]], [[0, 0, 0]], [[0.5, 0, 0, 0]], [0, 0, 0, 0]], ids=str
)
def test_codes_that_the_codebooks_lack_are_refused(runner, codes):
    with pytest.raises(RequestError, match=r"codes: must be int64 of shape \[frames, 4\], from 0 to 63"):
        run_steps(runner, PLAIN, [Caller(np.array(codes), (4,))])


def test_a_pipelines_settings_for_kernels_and_caching_reach_the_codec(folder):
    settings = ["kernels=torch", "enforce_eager=true", "enable_prefix_caching=false"]
    stage = open_pipeline("speech", str(folder), settings).stages["code2wav"]
    assert (stage.kernels, stage.enforce_eager, stage.enable_prefix_caching) == ("torch", True, False)


def test_another_speech_tokenizer_is_refused(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "other") / "speech_tokenizer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "qwen3_tts_tokenizer_25hz"}))
    with pytest.raises(StartError, match="not that of the 12 Hz speech tokenizer"):
        load_codec(tmp_path / "other", PLAIN)


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.long)])
def test_with_dummy_weights_the_kernels_equal_the_plain_ops(tmp_path, small):
    checkpoint = Checkpoint(qwen3_tts(tmp_path, small), dummy=True)
    caller = Caller(random_codes(9, groups=4 if small else 16), (1, 8))
    sounds = []
    for placement in (PLAIN, replace(NATIVE, threads=1)):
        runner = codec.load(checkpoint, None, placement, StageConfig())
        sounds.append(joined(run_steps(runner, placement, [caller])[0]))
    assert len(sounds[0]) == 9 * FRAME_SAMPLES and np.std(sounds[0]) > 0.02
    np.testing.assert_allclose(*sounds, atol=1e-2)


@pytest.mark.parametrize("seconds", [0.48, 1.37, 3.0001])
def test_a_recording_gets_the_references_codes_and_embedding(folder, stock_tts, seconds):
    samples = recording(seconds)
    codes, embedding = stock_tts.call("encode", folder, samples, SAMPLE_RATE)
    encoder = VoiceEncoder(Checkpoint(folder), replace(PLAIN, dtype=torch.bfloat16))
    assert encoder.sample_rate == SAMPLE_RATE and len(np.unique(codes)) > 8
    np.testing.assert_array_equal(encoder.codes(samples), codes)
    np.testing.assert_allclose(encoder.embedding(samples), embedding, atol=1e-4)
