"""A small checkpoint of every family, with a few requests whose results the CPU and the GPU must agree on."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from omni_backend.bench.reference import save_random_omnigen
from tests.families import bagel, cosmos3, dit, hunyuan_image3, sensenova, whole
from tests.models import test_lora, test_vision_lm
from tests.models.test_causal_lm import ARCHITECTURES
from tests.models.test_qwen3_omni import Ask
from tests.support import qwen3_5
from tests.support.families import answer_in, submit
from tests.support.fp8 import FORMATS, save_fp8
from tests.support.gemma3 import save_random_gemma3, save_random_gemma3_text
from tests.support.gpt_oss import save_random_gpt_oss, save_random_mxfp4_gpt_oss
from tests.support.local import greedy, picture, result, tokens
from tests.support.pictures import noise_png
from tests.support.quantized import WRITTEN_NAMES, save_written
from tests.support.qwen import save_random_qwen
from tests.support.schemas import closed_form
from tests.support.sound import samples_of, sounds_in
from tests.support.text import PROMPTS, Reference, save_random_model, tokens_in, words


@dataclass(frozen=True)
class Scenario:
    kind: str
    save: Callable  # writes the checkpoint, given a folder and the vocabulary
    ask: Callable  # returns its results: lists of tokens, integer arrays of pixels, and arrays of scores or samples
    settings: tuple = ()  # in which {} stands for the checkpoint's folder
    graphs: tuple = ()  # the stages that replay steps from graphs


def pixels(image):
    return np.asarray(image).astype(int)


# Language models

PAGED = ("kv_cache_memory_bytes=2MiB", "max_model_len=128", "max_num_seqs=4", "max_num_batched_tokens=24")


def generate(pipeline):
    """The requests leave one after another, and the longest prompt takes two chunks."""
    prompts = [PROMPTS[0], words(40), "A"]
    asked = [greedy(pipeline, prompt, 4 + index, ignore_eos=True) for index, prompt in enumerate(prompts)]
    scored = result(greedy(pipeline, PROMPTS[6], 1, prompt_logprobs=0))
    scores = np.array([score["logprob"] for entry in scored.prompt_logprobs[1:] for score in entry.values()])
    return [scores, *map(tokens, asked)]


def sample(pipeline):
    options = [
        {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"min_p": 0.05, "min_tokens": 4, "logit_bias": {"5": 3.0}, "presence_penalty": 1.0, "prompt_logprobs": 2},
        closed_form(1)[0],
        closed_form(2)[0],
    ]
    asked = [
        pipeline.submit(PROMPTS[seed], seed=seed, max_tokens=6, logprobs=seed, **each)
        for seed, each in enumerate(options)
    ]
    return [tokens(responses) for responses in asked]


def language_model(architecture, ask=generate):
    model_type, options = ARCHITECTURES[architecture]

    def save(folder, vocabulary):
        save_random_model(folder, model_type, vocabulary, **options)

    return Scenario("text", save, ask, PAGED, ("ar",))


def fp8_model(name, **options):
    return Scenario(
        "text", lambda folder, vocabulary: save_fp8(folder, name, vocabulary, **options), generate, PAGED, ("ar",)
    )


def save_with_adapters(folder, vocabulary):
    model = Reference(save_random_model(folder, "qwen2", vocabulary)).model
    for name, options in test_lora.OPTIONS.items():
        test_lora.adapted(model, folder / "adapters" / name, **options)


def generate_with_adapters(pipeline):
    """Two adapters are loaded into one slot in turn, beside one from the settings and a request without any."""
    results = []
    for name in ("narrow", "wide"):
        pipeline.submit("A", max_tokens=1, lora="loaded", load_lora=name).last()
        asked = [greedy(pipeline, words(6), 4, lora=lora) for lora in ("loaded", "fixed", None)]
        results += [tokens(responses) for responses in asked]
    assert len({tuple(each) for each in results}) == 3
    return results


def generate_with_a_fixed_adapter(pipeline):
    asked = [greedy(pipeline, words(6), 4, lora=lora) for lora in ("fixed", None)]
    return [tokens(responses) for responses in asked]


def ask_about_images(pipeline, chats):
    asked = [test_vision_lm.ask(pipeline, *test_vision_lm.CHATS[index], max_tokens=4) for index in chats]
    return [tokens(responses) for responses in asked]


FIXED_ADAPTER = "lora_modules.fixed={}/adapters/wide"
SCENARIOS = {name: language_model(name) for name in ARCHITECTURES}
SCENARIOS |= {f"fp8 {name}": fp8_model(name) for name in FORMATS}
SCENARIOS |= {name: Scenario("text", partial(save_written, name), generate, PAGED, ("ar",)) for name in WRITTEN_NAMES}
SCENARIOS |= {
    "mxfp4": Scenario("text", save_random_mxfp4_gpt_oss, generate, PAGED, ("ar",)),
    "fp8 blocks that ranks cut": fp8_model("block-wise experts", moe_intermediate_size=48),
    "sampling": language_model("llama", sample),
    "text-split": Scenario("text-split", SCENARIOS["qwen3"].save, generate, PAGED, ("decode",)),
    "adapters": Scenario(
        "text",
        save_with_adapters,
        generate_with_adapters,
        (*PAGED, FIXED_ADAPTER, "lora_folder={}/adapters", "max_loras=1"),
        ("ar",),
    ),
    "a fixed adapter": Scenario(
        "text", save_with_adapters, generate_with_a_fixed_adapter, (*PAGED, FIXED_ADAPTER), ("ar",)
    ),
    "qwen3-vl": Scenario(
        "text", test_vision_lm.save_random_qwen3_vl, partial(ask_about_images, chats=(0, 2)), PAGED, ("ar",)
    ),
    "gemma3 text": Scenario("text", save_random_gemma3_text, generate, PAGED, ("ar",)),
    "gemma3": Scenario("text", save_random_gemma3, partial(ask_about_images, chats=(0, 2)), PAGED, ("ar",)),
    "qwen3.5": Scenario(
        "text",
        partial(qwen3_5.save_with_vision, **qwen3_5.ON_GPU),
        partial(ask_about_images, chats=(0,)),
        PAGED,
        ("ar",),
    ),
    "qwen3.5 experts": Scenario(
        "text", partial(qwen3_5.save_text_only, experts=True, **qwen3_5.ON_GPU), generate, PAGED, ("ar",)
    ),
    "gpt-oss": Scenario("text", save_random_gpt_oss, generate, PAGED, ("ar",)),
}


# Image models with a handoff

HANDOFF = ("kv_cache_memory_bytes=8MiB", "max_model_len=1024", "max_num_seqs=2", "max_num_batched_tokens=400")


def fewer_steps(case):
    return {} if "modalities" in case.params else {"num_inference_steps": 2}


def draw_cases(cases, pipeline):
    results = []
    for responses in [submit(pipeline, case, **fewer_steps(case)) for case in cases]:
        answer = answer_in(responses.last())
        results += [*map(pixels, answer.pictures), answer.tokens]
    return results


def save_family(module, folder, vocabulary):
    """Only Cosmos3 has no tokenizer of its own. BAGEL gets a small largest image, which its start encodes."""
    options = {cosmos3: {"vocabulary": vocabulary}, bagel: {"side": 8}}
    module.save(folder, **options.get(module, {}))


def handoff_family(module, *cases):
    ask = partial(draw_cases, [module.CASES[name] for name in cases])
    return Scenario("image", partial(save_family, module), ask, HANDOFF, ("diffusion",))


def save_omnigen(folder, vocabulary):
    save_random_omnigen(folder, width=64, layers=2, heads=4, short_rope_limit=200, vocabulary=vocabulary)


def draw_with_omnigen(pipeline):
    size = {"height": 32, "width": 48, "num_inference_steps": 3, "seed": 1}
    photo = base64.b64encode(noise_png(32, 32, 1))
    asked = [pipeline.submit("a cat", **size), pipeline.submit("like <img><|image_1|></img>", [photo], **size)]
    return [pixels(picture(responses)) for responses in asked]


def film_with_cosmos3(pipeline):
    return [dit.drawn(submit(pipeline, cosmos3.VIDEOS["plain"], output_format="apng"))]


SCENARIOS |= {
    "omnigen": Scenario("image", save_omnigen, draw_with_omnigen, HANDOFF, ("diffusion",)),
    "bagel": handoff_family(bagel, "think"),
    "bagel edit": handoff_family(bagel, "think_and_edit", "answer"),
    "hunyuan_image3": handoff_family(hunyuan_image3, "plain"),
    "hunyuan_image3 edit": handoff_family(hunyuan_image3, "think_image", "recaption"),
    "sensenova": handoff_family(sensenova, "unguided"),
    "sensenova edit": handoff_family(sensenova, "edit", "answer"),
    "cosmos3": handoff_family(cosmos3, "half patches"),
    "cosmos3 video": Scenario("video", partial(save_family, cosmos3), film_with_cosmos3, HANDOFF, ("diffusion",)),
}


# Diffusion transformers without pages, and whole diffusers pipelines


def diffusion_transformer(name):
    def save(folder, vocabulary):
        dit.save(folder, name)
        dit.save_adapter(folder / "adapter" / "own.safetensors", folder)

    def ask(pipeline):
        """Its first case with an adapter shares steps with its last, which is an edit where it has one."""
        cases = list(dit.CASES[name].values())
        plain = cases[0].but(lora="own", lora_scale=0.5)
        reusing_steps = cases[-1].but(step_cache_threshold=0.3)
        asked = [case.submit(pipeline) for case in (plain, reusing_steps)]
        return [dit.drawn(responses) for responses in asked]

    return Scenario(dit.kind_of(name), save, ask, ("lora_modules.own={}/adapter/own.safetensors",))


def whole_pipeline(name):
    def ask(pipeline):
        size = {"height": 32, "width": 48, "num_inference_steps": 2}
        asked = [pipeline.submit("a cat", seed=1, **size)]
        if name in ("sd", "sdxl", "sd3"):
            asked.append(
                pipeline.submit("a dog", [base64.b64encode(noise_png(48, 32, 1))], seed=2, strength=0.8, **size)
            )
        return [pixels(picture(responses)) for responses in asked]

    return Scenario("image", lambda folder, vocabulary: whole.save(folder, name), ask)


SCENARIOS |= {name: diffusion_transformer(name) for name in dit.BUILDERS}
SCENARIOS |= {f"whole {name}": whole_pipeline(name) for name in ("sd", "sdxl", "sd3", "lcm", "pixart", "flux", "qwen")}


# Speech


def talk(pipeline):
    # The first prompt's best token leads by 0.9 in log probability, so rounding to bfloat16 cannot change it.
    asks = [Ask("a cat", frames=4, max_tokens=4), Ask("what is it?", "chelsie", 3, 3, (1, 48, 80), 0.5)]
    results = []
    for responses in [asks[0].submit(pipeline), asks[1].submit(pipeline, temperature=0.9, seed=1)]:
        responses = list(responses)
        written = [json.loads(each["logprobs"][0]) for each in responses if "logprobs" in each]
        results += [[token for part in written for token in tokens_in(part)], samples_of(*sounds_in(responses))]
    return results


SPEECH = tuple(f"stages.{stage}.{setting}" for stage in ("thinker", "talker") for setting in PAGED[:3])
SCENARIOS["qwen3-omni"] = Scenario(
    "speech", save_random_qwen, talk, (*SPEECH, "max_num_batched_tokens=64"), ("thinker", "talker")
)
