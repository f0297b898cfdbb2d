"""What a request, or its checkpoint, may ask of the prompt, the sampling and the text."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omni_backend.errors import RequestError
from omni_backend.local_pipeline import LocalPipeline
from omni_backend.models.registry import open_pipeline
from tests.support.local import assert_nothing_leaks, chat, greedy, local, result, tokens
from tests.support.text import PROMPTS, Reference, save_random_model, words


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("text", folder, "max_model_len=128") as pipeline:
        yield pipeline


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_the_prompts_scores_are_transformers_in_chunks_and_after_a_cache_hit(folder, reference, kind):
    ids = reference.tokenizer.encode(PROMPTS[12])
    with torch.no_grad():
        expected = reference.model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    with local(kind, folder, "max_num_batched_tokens=50") as pipeline:
        greedy(pipeline, PROMPTS[12], 1).last()
        asked = [greedy(pipeline, "", 3, prompt_token_ids=ids, prompt_logprobs=2, n=2) for _ in range(2)]
        for answer in map(result, asked):
            assert answer.prompt_logprobs[0] is None and answer.texts == [reference.text(PROMPTS[12], 3)] * 2
            for found, token, seq in zip(answer.prompt_logprobs[1:], ids[1:], expected, strict=True):
                wanted = {str(each): float(seq[each]) for each in (token, *seq.topk(2).indices.tolist())}
                assert {at: each["logprob"] for at, each in found.items()} == pytest.approx(wanted, abs=1e-3)
        assert_nothing_leaks(pipeline)


def test_a_bias_is_transformers(pipeline, reference):
    plain = reference.greedy("Once", 6)
    biases = {plain[0]: -100.0, 500: 4.0, 600: 4.5}
    expected = reference.model.generate(
        torch.tensor([reference.tokenizer.encode("Once")]),
        max_new_tokens=6,
        do_sample=False,
        sequence_bias=[[[token], bias] for token, bias in biases.items()],
    )[0, -6:].tolist()
    biased, neighbour = greedy(pipeline, "Once", 6, logit_bias=biases), greedy(pipeline, "Once", 6)
    assert (tokens(biased), tokens(neighbour)) == (expected, plain) and expected != plain


def test_where_it_stops(pipeline, reference):
    plain, decode = reference.greedy("Once", 6), reference.tokenizer.decode
    answer = result(greedy(pipeline, "Once", 6, stop_token_ids=[plain[3]], ignore_eos=True))
    assert (answer.text, answer.finish_reasons) == (decode(plain[:3]), ["stop"])
    kept = {"include_stop_str_in_output": True}
    assert result(greedy(pipeline, "Once", 6, stop=decode(plain[2]), **kept)).text == decode(plain[:3])
    special = {"logit_bias": {1: 100}}  # <|im_start|>
    assert result(greedy(pipeline, "Once", 3, **special)).text == ""
    assert result(greedy(pipeline, "Once", 3, skip_special_tokens=False, **special)).text == "<|im_start|>" * 3
    answer = result(greedy(pipeline, "Once", 3, stop="<|im_start|>", **special))
    assert (answer.num_output_tokens, answer.finish_reasons) == ([1], ["stop"])


def test_what_is_too_long_is_cut_if_that_is_asked_for(pipeline, reference):
    answer = result(greedy(pipeline, words(200), 8, truncate_prompt_tokens=-1))
    last = reference.tokenizer.decode(reference.tokenizer.encode(words(200))[-120:])
    assert answer.text == reference.text(last, 8) and "first 80 tokens" in answer.stats["warnings"][0]
    turns = [{"role": role, "content": f"{at}{words(10)}"} for at in range(10) for role in ("user", "assistant")]
    messages = [{"role": "system", "content": "Be kind"}, *turns, {"role": "user", "content": "Now?"}]
    stats = result(chat(pipeline, messages, truncation="auto", max_tokens=30, tokenize=True)).stats
    kept = reference.tokenizer.apply_chat_template(
        [messages[0], *messages[-5:]], add_generation_prompt=True, tokenize=False
    )
    assert stats["prompt"] == kept and stats["warnings"] == [
        "messages: the oldest 16 were left out, to fit in max_model_len"
    ]


@pytest.mark.parametrize("field", ["prompt_token_ids", "stop_token_ids", "logit_bias"])
def test_a_token_beyond_the_vocabulary_is_refused(pipeline, field):
    with pytest.raises(RequestError, match=f"^{field}: has the token 49152"):
        pipeline.submit(
            "Hi" * (field != "prompt_token_ids"), **{field: {49152: 1} if "bias" in field else [49152]}
        ).last()


def spelled(answer):
    chosen = [next(iter(each.values())) for each in answer.logprobs[0][:-1]]
    return b"".join(bytes(each["bytes"]) if "bytes" in each else each["decoded_token"].encode() for each in chosen)


def test_tokens_that_are_parts_of_a_character_have_their_bytes(pipeline):
    assert spelled(result(greedy(pipeline, "Hi", 20, structured_outputs={"choice": ["😊 ü😊"]}))) == "😊 ü😊".encode()


def test_a_sentencepiece_token_keeps_its_space_and_an_answer_does_not_start_with_one(tmp_path):
    names = ["<unk>", "<s>", "</s>", "▁", "a", "▁yes", "yes", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(
        models.BPE({name: at for at, name in enumerate(names)}, [], unk_token="<unk>", byte_fallback=True)
    )
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    save_random_model(tmp_path, "llama", vocab_size=len(names))
    for file in [*tmp_path.glob("*token*"), *tmp_path.glob("*.jinja")]:
        file.unlink()
    PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template="{{ messages[0].content }}"
    ).save_pretrained(tmp_path)
    with local("text", tmp_path) as pipeline:
        options = {"max_tokens": 2, "logit_bias": {5: 100}, "logprobs": 0}
        answer = result(chat(pipeline, "a", **options))
        assert (answer.text, answer.logprobs[0][1]["5"]["decoded_token"]) == ("yes yes", " yes")
        assert result(pipeline.submit("a", **options)).text == " yes yes"
        assert result(greedy(pipeline, "a", 1, logit_bias={6: 100})).logprobs[0][0]["6"]["decoded_token"] == "yes"
        assert spelled(result(greedy(pipeline, "a", 9, structured_outputs={"choice": ["😊"]}))) == "😊".encode()


@pytest.mark.parametrize(
    ("content", "applies"),
    [(None, True), ("version: 2", True), ("version: 1", False), ("", True), ("generation_config: false", False)],
)
def test_the_checkpoints_sampling_defaults_apply_but_not_in_a_file_of_version_1(tmp_path, reference, content, applies):
    save_random_model(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "eos_token_id": 2}))
    (tmp_path / "p.yaml").write_text(f"name: text\n{content}")
    source = "text" if content is None else str(tmp_path / "p.yaml")
    with LocalPipeline(open_pipeline(source, str(tmp_path), ["dtype=float32", "devices=cpu"])) as pipeline:
        assert (result(pipeline.submit("Once", max_tokens=6)).text == reference.text("Once", 6)) == applies
        assert result(pipeline.submit("Once", max_tokens=6, top_k=0, seed=1)).text != reference.text("Once", 6)


def test_yarn_lengthens_the_limit(tmp_path):
    save_random_model(tmp_path, "qwen2", max_position_embeddings=256)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with local("text", tmp_path) as pipeline:
        assert result(pipeline.submit("A", tokenize=True)).stats["max_model_len"] == 1024
        assert tokens(greedy(pipeline, words(600), 5)) == Reference(tmp_path).greedy(words(600), 5)
