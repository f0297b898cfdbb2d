import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_backend.errors import RequestError, StartError
from tests.support.local import assert_nothing_leaks, cached_tokens, greedy, local, tokens
from tests.support.server import ROOT
from tests.support.text import PROMPTS, Reference, save_random_model, words

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2, some layers sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "mistral, sliding": ("mistral", {"sliding_window": 20}),
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe, a dense layer": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0], "moe_intermediate_size": 20}),
    "mixtral, sliding": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "phi3, partial rope": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 30}),
    "phi3, longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def text(folder):
    with local("text", folder) as pipeline:
        yield pipeline


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_tokens_equal_transformers_in_a_chunked_batch(tmp_path, small_vocabulary, name):
    model_type, options = ARCHITECTURES[name]
    reference = Reference(save_random_model(tmp_path, model_type, small_vocabulary, **options))
    with local("text", tmp_path, "max_num_batched_tokens=24") as pipeline:
        asked = [greedy(pipeline, prompt, 24) for prompt in PROMPTS[4:13]]
        assert list(map(tokens, asked)) == [reference.greedy(prompt, 24) for prompt in PROMPTS[4:13]]
        assert_nothing_leaks(pipeline)


def test_the_gpus_kernels_run_on_a_cpu_in_their_interpreter(folder, reference):
    """In a process of its own, since Triton reads the variable as it is imported."""
    program = f"""
from tests.support.local import greedy, local, tokens
with local("text", "{folder}", "kernels=triton") as pipeline:
    print(pipeline.stages["ar"].parts.worker.runner.spec.kernels.name, tokens(greedy(pipeline, "Once upon a time", 3)))
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=ROOT, text=True)
    assert printed.splitlines()[-1] == f"triton {reference.greedy('Once upon a time', 3)}"


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "bloom", "mamba"])
def test_no_native_model_takes_an_architecture_that_it_would_get_wrong(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(StartError, match=f"cannot serve the architecture '{model_type}'"):
        local("text", tmp_path, "model_impl=native")


def test_an_unknown_activation_is_refused_by_its_field(tmp_path):
    path = save_random_model(tmp_path, "llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "SILU"}))
    with pytest.raises(StartError, match="hidden_act, 'SILU'"):
        local("text", tmp_path)


def test_a_length_at_which_rope_would_change_is_refused(tmp_path):
    save_random_model(tmp_path, "phi3", **ARCHITECTURES["phi3, longrope"][1])
    with pytest.raises(StartError, match="max_model_len: 129 is more than the 128"):
        local("text", tmp_path, "max_model_len=129")


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    path = save_random_model(tmp_path, "llama") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items() if "1.mlp.up_proj" not in name}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(StartError, match="lacks 1 of its weights, such as model.layers.1.mlp.up_proj"):
        local("text", tmp_path)


def test_a_prefill_whose_last_chunk_is_one_token_is_not_taken_for_a_decode(folder, reference):
    with local("text", folder, "max_num_batched_tokens=16") as pipeline:
        for length in (17, 33):
            prompt = words(length)
            assert len(reference.tokenizer.encode(prompt)) == length
            assert tokens(greedy(pipeline, prompt, 8, cache_salt=str(length))) == reference.greedy(prompt, 8)


@pytest.mark.parametrize("connector", ["nixl", "inline"])
def test_prompts_around_a_page_boundary_give_the_same_tokens_after_a_handoff(folder, reference, connector):
    with local("text-split", folder, f"kv_transfer_config.kv_connector={connector}") as pipeline:
        for stage in pipeline.stages.values():  # what lies past a row's tokens must not be trusted
            stage.parts.worker.cache.tensor[:64] = torch.nan
        for length in (1, 15, 16, 17, 32, 33):
            for _ in ("cold", "cached"):
                prompt = words(length)
                assert tokens(greedy(pipeline, prompt, 20, cache_salt=str(length))) == reference.greedy(prompt, 20)
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_preempted_requests_resume_to_the_same_output(folder, reference, text, kind):
    pool = "kv_cache_memory_bytes=81920"  # 10 pages: two requests of 80 tokens
    sampled = {"max_tokens": 60, "temperature": 1, "logprobs": 0, "frequency_penalty": 0.5}
    with local(kind, folder, pool, "max_model_len=80") as pipeline:
        asked = [greedy(pipeline, prompt, 60) for prompt in PROMPTS[:5]]
        drawn = [pipeline.submit(prompt, seed=seed, **sampled) for seed, prompt in enumerate(PROMPTS[:5])]
        assert list(map(tokens, asked)) == [reference.greedy(prompt, 60) for prompt in PROMPTS[:5]]
        for seed, (prompt, responses) in enumerate(zip(PROMPTS, drawn, strict=False)):
            ours, undisturbed = responses.last(), text.submit(prompt, seed=seed, **sampled).last()
            assert ours["text_output"] == undisturbed["text_output"]
        assert list(pipeline.stages.values())[-1].totals["omni_preemptions_total"] > 0
        assert_nothing_leaks(pipeline)


def test_a_repeated_prompt_hits_the_cache_unless_its_salt_differs(text):
    hits = [cached_tokens(greedy(text, words(40), 1, cache_salt=salt).last(), "ar") for salt in "aab"]
    assert hits == [0, 32, 0]


def test_repetition_penalty_equals_transformers(text, reference):
    ours = tokens(greedy(text, PROMPTS[12], 30, repetition_penalty=0.3))
    assert ours == reference.greedy(PROMPTS[12], 30, repetition_penalty=0.3) != reference.greedy(PROMPTS[12], 30)


def test_logprobs_equal_transformers(text, reference):
    inputs = reference.tokenizer(PROMPTS[0], return_tensors="pt")
    expected = reference.model(**inputs).logits[0, -1].log_softmax(0).topk(3)
    (found,) = json.loads(text.submit(PROMPTS[0], max_tokens=1, temperature=0, logprobs=3).last()["logprobs"][0])
    assert list(map(int, found)) == expected.indices.tolist()
    assert [entry["logprob"] for entry in found.values()] == pytest.approx(expected.values.tolist(), abs=1e-4)
    assert [entry["rank"] for entry in found.values()] == [1, 2, 3]


def test_a_seed_repeats_and_n_outputs_differ(text):
    first, second = (list(text.submit("Once", seed=7, n=3).last()["text_output"]) for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


def test_end_of_text_stops_unless_it_is_ignored_or_too_early(tmp_path, reference):
    expected = reference.greedy(PROMPTS[0], 8)
    save_random_model(tmp_path, "llama", eos_token_id=expected[3])
    with local("text", tmp_path) as pipeline:
        stopped = greedy(pipeline, PROMPTS[0], 8).last()
        assert (stopped["finish_reason"][0], stopped["num_output_tokens"][0]) == (b"stop", 4)
        assert stopped["text_output"][0].decode() == reference.tokenizer.decode(expected[:3])
        assert tokens(greedy(pipeline, PROMPTS[0], 8, ignore_eos=True)) == expected
        later = Reference(tmp_path).greedy(PROMPTS[0], 8, min_new_tokens=6)
        assert tokens(greedy(pipeline, PROMPTS[0], 8, min_tokens=6)) == later


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "text_input: is empty"),
        (words(513), {}, "text_input: has 513 tokens, and max_model_len is 512"),
        (words(500), {"max_tokens": 13}, "max_tokens: 13 and the prompt's 500 exceed"),
        ("hi", {"images": [b"aGk="]}, "image: this model reads only text"),
    ],
    ids=["empty", "long", "max_tokens", "image"],
)
def test_what_cannot_run_is_refused(text, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        text.submit(prompt, **options).last()
    assert_nothing_leaks(text)
