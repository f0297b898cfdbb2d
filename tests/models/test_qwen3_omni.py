"""Compares Qwen3-Omni's three stages with transformers."""

import base64
import io
import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from omni_backend.errors import RequestError
from tests.support.local import assert_nothing_leaks, cached_tokens, chat, local, result
from tests.support.merged_lora import save_and_merge_lora
from tests.support.qwen import VOICES, StockQwen
from tests.support.sound import audio_file, samples_of, sounds_in
from tests.support.text import tokens_in

CODES_SEEN = []
EDGES = f"edges=[{{from: thinker, to: talker}}, {{from: talker, to: code2wav, processor: {__name__}.keep_codes}}]"


def keep_codes(chunk):
    CODES_SEEN.append(chunk["codes"].tolist())
    return chunk


@dataclass
class Ask:
    text: str
    voice: str = "ethan"
    frames: int = 30
    max_tokens: int = 12
    picture: tuple = ()  # seed, height, width
    seconds: float = 0

    def images(self):
        if not self.picture:
            return []
        seed, height, width = self.picture
        return [Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))]

    def audio(self):
        if not self.seconds:
            return []
        return [np.random.default_rng(1).uniform(-0.5, 0.5, int(16000 * self.seconds)).astype("f")]

    def stock(self, qwen):
        parts = [{"type": "image"}] * len(self.images()) + [{"type": "audio"}] * len(self.audio())
        chat = [{"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}]
        return qwen.answer(chat, self.images(), self.audio(), self.voice, self.max_tokens, self.frames)

    def submit(self, pipeline, **options):
        audio = [base64.b64encode(audio_file(samples, subtype="FLOAT")) for samples in self.audio()]
        options = {"voice": self.voice, "max_tokens": self.max_tokens, "max_audio_tokens": self.frames, **options}
        options = {"temperature": 0, "logprobs": 0, **options}
        return pipeline.submit(self.text, [*map(png, self.images())], True, {"audio": audio}, **options)


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue())


ASKS = [
    Ask("a red cat"),
    Ask("what is in this picture?", "chelsie", picture=(1, 48, 80)),
    Ask("what do you hear?", "aiden", frames=45, seconds=1.37),
    Ask("the old tree " * 30, frames=16, max_tokens=40),  # the sound ends long before the text
    Ask("x", "aiden", frames=1, max_tokens=2),
    Ask("what is in this picture?", "chelsie", picture=(2, 48, 80)),
    Ask("on the", "chelsie", frames=57, max_tokens=5),
    Ask("", frames=4, seconds=2),
]


@pytest.fixture(scope="module")
def expected(stock_qwen):
    answers = [ask.stock(stock_qwen) for ask in ASKS]
    assert all(np.std(wave) > 0.02 and np.mean(np.abs(wave) == 1) < 0.1 for _, _, wave in answers)
    assert any(len(codes) < ask.frames for ask, (_, codes, _) in zip(ASKS, answers, strict=True)), "none ends by itself"
    return answers


@pytest.fixture(scope="module")
def pipeline(qwen_folder):
    with local("speech", qwen_folder, EDGES, "stages.thinker.max_num_batched_tokens=24") as running:
        yield running


def check(responses, answer):
    responses = list(responses)
    tokens, _, wave = answer
    logprobs = [json.loads(response["logprobs"][0]) for response in responses if "logprobs" in response]
    assert [token for each in logprobs for token in tokens_in(each)] == tokens
    ours = samples_of(*sounds_in(responses))
    assert len(ours) == len(wave)
    assert np.abs(ours - wave).max() < 1e-4
    return responses


@pytest.mark.parametrize("number", range(len(ASKS)))
def test_alone_the_text_and_codes_are_transformers_and_the_chunks_join_to_its_whole_decode(pipeline, expected, number):
    CODES_SEEN.clear()
    responses = check(ASKS[number].submit(pipeline), expected[number])
    assert [frame for chunk in CODES_SEEN for frame in chunk] == expected[number][1]
    assert len(sounds_in(responses)) == len(CODES_SEEN)
    assert all(len(chunk) == size for chunk, size in zip(CODES_SEEN[:-1], (4, 4, 8, 16, 25), strict=False))
    assert_nothing_leaks(pipeline)


def test_sixteen_at_once_each_get_their_own_voice_to_the_end(pipeline, expected):
    for responses, answer in zip([ask.submit(pipeline) for ask in ASKS * 2], expected * 2, strict=True):
        check(responses, answer)
    assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("number", [1, 2])
def test_a_prefix_hit_on_media_still_gives_the_talker_its_hidden_states(pipeline, expected, number):
    ASKS[number].submit(pipeline, cache_salt="hit").last()
    last = check(ASKS[number].submit(pipeline, cache_salt="hit"), expected[number])[-1]
    assert min(cached_tokens(last, "thinker"), cached_tokens(last, "talker")) >= 32


@pytest.mark.parametrize("window", [0, 2])
def test_eight_at_once_with_preemption_in_both_paged_stages(qwen_folder, expected, window):
    pools = ["stages.thinker.kv_cache_memory_bytes=0.25MB", "stages.talker.kv_cache_memory_bytes=0.09MB"]
    settings = [*pools, "max_model_len=160", "block_size=4", "stages.talker.chunk_size=3"]
    with local("speech", qwen_folder, *settings, f"active_stream_window={window}") as pipeline:
        totals = [pipeline.stages[name].totals for name in ("thinker", "talker")]
        for number in range(4):  # on a busy machine, a round's requests may overlap too little to fill a pool
            asked = [ask.submit(pipeline, cache_salt=f"{number} {at}") for at, ask in enumerate(ASKS * (1 + number))]
            for responses, answer in zip(asked, expected * (1 + number), strict=True):
                check(responses, answer)
            enough = window or all(each["omni_preemptions_total"] for each in totals)
            if enough:
                break
        assert enough
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    "splits",
    [
        ["thinker.expert_parallel_size=2"],
        *(
            pytest.param(splits, marks=pytest.mark.long)
            for splits in (
                ["talker.expert_parallel_size=2"],
                ["talker.tensor_parallel_size=2"],
                ["thinker.pipeline_parallel_size=2"],
                ["thinker.expert_parallel_size=2", "thinker.tensor_parallel_size=2"],
            )
        ),
    ],
    ids=" ".join,
)
def test_split_over_ranks_it_gives_the_same(qwen_folder, expected, splits):
    with local("speech", qwen_folder, *(f"stages.{each}" for each in splits)) as pipeline:
        for _ in ("cold", "cached"):
            for responses, answer in zip([ask.submit(pipeline) for ask in ASKS[:2]], expected, strict=False):
                check(responses, answer)
        assert_nothing_leaks(pipeline)


def test_a_checkpoint_with_the_names_of_transformers_modules_gives_the_same(
    qwen_folder, stock_qwen, expected, tmp_path
):
    folder = shutil.copytree(qwen_folder, tmp_path / "renamed")
    weights = {name: tensor.contiguous() for name, tensor in stock_qwen.model.state_dict().items()}
    assert weights.keys() != load_file(folder / "model.safetensors").keys()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with local("speech", folder) as pipeline:
        for number in (1, 2):
            check(ASKS[number].submit(pipeline), expected[number])


def test_a_chat_of_several_turns_gives_the_talker_only_the_users(pipeline, stock_qwen):
    ask = ASKS[1]
    chat = [
        {"role": "system", "content": "on the tree"},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a cat?"}]},
        {"role": "assistant", "content": "a red cat"},
        {"role": "user", "content": "old?"},
    ]
    tensors = {"text_input": [], "messages": [json.dumps(chat).encode()]}
    options = {"temperature": 0, "logprobs": 0, "max_tokens": 12, "max_audio_tokens": 30}
    check(pipeline.submit("", [png(ask.images()[0])], True, tensors, **options), stock_qwen.answer(chat, ask.images()))


def test_sampling_repeats_with_its_seed_and_voices_differ(pipeline):
    def sound(**options):
        return b"".join(sounds_in(ASKS[0].submit(pipeline, **{"temperature": 1, "seed": 1, **options})))

    assert sound() == sound() != sound(seed=2)
    assert len({sound(voice=voice) for voice in VOICES}) == 3


def test_verbatim_text_alone_and_an_answer_without_words(pipeline):
    responses = list(pipeline.submit("a red <|im_end|>cat", verbatim=True, max_audio_tokens=8, temperature=0))
    assert responses[0]["text_output"][0] == b"a red <|im_end|>cat" and sounds_in(responses)
    silent = [ASKS[0].submit(pipeline, modalities=["text"]), ASKS[0].submit(pipeline, max_tokens=1)]
    assert [sounds_in(responses) for responses in silent] == [[], []]
    assert_nothing_leaks(pipeline)


def test_a_users_placeholder_is_text_and_the_systems_is_refused(pipeline, qwen_folder):
    tokenizer = AutoTokenizer.from_pretrained(qwen_folder)
    stats = result(pipeline.submit("<|image_pad|>", tokenize=True)).stats
    assert "<|image_pad|>" in stats["prompt"]
    assert tokenizer.convert_tokens_to_ids("<|image_pad|>") not in stats["tokens"]
    with pytest.raises(RequestError, match="has one of the model's own marks"):
        chat(pipeline, [{"role": "system", "content": "<|image_pad|>"}]).last()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("hi", {"voice": "bob"}, "voice: .*ethan, "),
        ("hi", {"speed": 2}, "speed: "),
        ("hi", {"language": "en"}, "language: "),
    ],
)
def test_what_the_model_cannot_do_is_refused(pipeline, text, options, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        pipeline.submit(text, **options).last()
    assert_nothing_leaks(pipeline)


def test_an_adapter_on_the_thinker_equals_its_merged_weights_and_shares_no_page(qwen_folder, expected, tmp_path):
    merged = shutil.copytree(qwen_folder, tmp_path / "merged")
    names = load_file(merged / "model.safetensors")
    layers = [name.removesuffix(".weight") for name in names if re.match(r"thinker.*\.0\.self_attn\.o_proj", name)]
    save_and_merge_lora(tmp_path / "style", merged / "model.safetensors", layers)
    ask = ASKS[1]  # the talker reads its image from hidden states, which the adapter changes
    adapted = ask.stock(StockQwen(merged))
    assert adapted[0] != expected[1][0]
    with local(
        "speech", qwen_folder, f"lora_modules.fixed={tmp_path / 'style'}", f"lora_folder={tmp_path}"
    ) as pipeline:
        check(ask.submit(pipeline), expected[1])
        check(ask.submit(pipeline, lora="fixed"), adapted)
        pipeline.submit("hi", max_tokens=1, lora="loaded", load_lora="style").last()
        with_adapter = ask.submit(pipeline, lora="loaded")
        without = ask.submit(pipeline)
        check(with_adapter, adapted)
        check(without, expected[1])
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("setting", ["dtype=bfloat16", "quantization=int8"])
def test_at_a_lower_precision_it_speaks_of_a_picture_and_a_recording(qwen_folder, setting):
    with local("speech", qwen_folder, setting) as pipeline:
        responses = Ask("both", frames=6, picture=(1, 32, 32), seconds=1).submit(pipeline)
        assert 0.02 < np.std(samples_of(*sounds_in(responses))) < 1
