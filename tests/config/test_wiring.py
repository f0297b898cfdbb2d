"""Pipelines that are graphs: where inputs come from, what is refused at start, and who gets a request's parameters."""

import json

import pytest

from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import RequestError, StartError
from tests.support.queries import parser_of

UPSCALE = "function: m.f, signature: {inputs: {image: image}, outputs: {image: image}, parameters: {scale: integer}}"
NSFW = "triton_model: nsfw, signature: {inputs: {IMAGE: 'UINT8[-1,-1,3]'}, outputs: {SCORE: 'FP32[1]'}}"
VERDICT = "function: m.f, signature: {inputs: {text: text}, outputs: {passed: json}, parameters: {limit: number}}"
POSTER = f"""name: poster
stages:
  rewrite: {{role: generate, prompt: "Describe: {{text}}", default_sampling_params: {{max_tokens: 60}}}}
  ar: {{role: prefill}}
  diffusion: {{role: denoise}}
  upscale: {{{UPSCALE}}}
  check: {{{NSFW}, inputs: {{IMAGE: diffusion.image}}, gate: true}}
outputs: {{image_output: upscale.image, rewritten: rewrite.text, score: check.SCORE}}
"""
JUDGED = f"""stages:
  answer: {{role: generate}}
  judge: {{role: generate, prompt: "Is this polite? {{text}}"}}
  verdict: {{{VERDICT}, gate: true}}
outputs: {{text_output: answer.text}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "p.yaml").write_text(text)
        return load_pipeline(str(tmp_path / "p.yaml"), None, overrides)

    return load


def sources(pipeline):
    nodes = graph_of(pipeline).nodes
    return {f"{stage}.{name}": str(source) for stage in nodes for name, source in nodes[stage].sources.items()}


def ask(pipeline, **parameters):
    return parser_of(pipeline).parse({"text_input": [b"hi"]}, json.dumps(parameters))


def test_an_input_takes_the_nearest_earlier_output_of_its_name_or_else_the_requests(load):
    pipeline = load(POSTER)
    found = sources(pipeline)
    assert found["rewrite.text"] == "request.text"
    assert found["ar.text"] == "rewrite.text"
    assert found["ar.image"] == "request.image"
    assert found["upscale.image"] == found["check.IMAGE"] == "diffusion.image"
    assert [pipeline.kind_of(stage) for stage in pipeline.model_stages] == ["text", "image", "image"]
    assert load(dump_pipeline(pipeline)) == pipeline


def test_a_chains_stages_are_put_together_and_keep_their_sources(load):
    pipeline = load(
        """stages:
          first: {role: prefill}
          other: {role: generate}
          second: {role: decode}
          last: {role: generate, prompt: "{text} {aside}", inputs: {aside: other.text}}
        """
    )
    assert list(pipeline.stages) == ["first", "second", "other", "last"]
    assert sources(pipeline)["other.text"] == "request.text"
    assert sources(pipeline)["last.text"] == "second.text"
    assert sources(load(dump_pipeline(pipeline))) == sources(pipeline)


def test_the_pipelines_model_and_adapters_go_only_to_the_stages_of_its_kind(load):
    pipeline = load(POSTER, "model=a/b", "revision=v1", "lora_modules={x: c/d}")
    assert [pipeline.model_of(stage) for stage in pipeline.model_stages] == [DEFAULT_MODEL, "a/b@v1", "a/b@v1"]
    assert [bool(stage.lora_modules) for stage in pipeline.model_stages.values()] == [False, True, True]


def test_a_stage_can_say_that_it_makes_video(load):
    pipeline = load("stages: {still: {role: draw}, moving: {role: draw, kind: video, model: a/b}}")
    assert pipeline.kind == "video"
    assert sources(pipeline)["moving.image"] == "still.image"
    assert (pipeline.kind_of("still"), pipeline.kind_of("moving")) == ("image", "video")
    assert load(dump_pipeline(pipeline)) == pipeline


def test_a_triton_models_bytes_become_what_their_taker_wants(load):
    model = "triton_model: m, signature: {inputs: {IN: 'BYTES[1]'}, outputs: {OUT: 'BYTES[1]'}}"
    text = f"stages: {{a: {{role: draw}}, b: {{{model}, inputs: {{IN: a.image}}}}}}\noutputs: {{image_output: b.OUT}}"
    assert graph_of(load(text)).nodes["b"].outputs["OUT"].type_name == "image"


def test_without_outputs_what_no_stage_takes_reaches_the_client(load):
    count = "function: m.f, signature: {inputs: {line: text}, outputs: {words: json}}"
    graph = graph_of(load(f"stages: {{a: {{role: generate}}, count: {{{count}}}}}"))
    assert {name: str(source) for name, source in graph.outputs.items()} == {
        "text_output": "a.text",
        "words": "count.words",
    }
    assert str(graph.nodes["count"].sources["line"]) == "a.text"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "IMAGE: diffusion.image",
            "IMAGE: rewrite.text",
            r"takes UINT8\[-1,-1,3\], and rewrite.text is text; .*line 7",
        ),
        ("{inputs: {image: image}", "{inputs: {image: audio}", "takes audio, and diffusion.image is image .*line 6"),
        ("image_output: upscale.image", "image_output: check.SCORE", r"takes image, and .* is FP32\[1\] .*line 8"),
        ("diffusion.image", "diffusion.picture", "diffusion has no output picture; it gives image .*line 7"),
        ("diffusion.image", "difusion.image", "did you mean diffusion.*line 7"),
        ("IMAGE: diffusion", "PICTURE: diffusion", "inputs.PICTURE: unknown name.*line 7"),
        ("  ar: {role: prefill}\n", "", "denoise takes kv or embeddings, and rewrite gives text.*line 4"),
        ("  upscale:", "  again: {role: denoise}\n  upscale:", "ar.kv goes to another stage already.*line 6"),
        ("{role: generate,", "{role: generate, inputs: {image: upscale.image},", "cycle.*line 3"),
        ("rewritten: rewrite.text", "rewritten: ar.kv", "ar.kv is kv, which only a stage can take .*line 8"),
        ("rewritten:", "stats:", "outputs.stats: .*choose another"),
        (", inputs: {IMAGE: diffusion.image}", "", "a client could steer a gate.*line 7"),
        ("{role: denoise}", "{role: denoise, gate: true}", "only a function or a Triton model can be a gate"),
        ("{role: denoise}", "{role: denoise, prompt: x}", "prompt: has no effect on this denoise stage"),
        ("{text}", "{text.__class__}", "prompt: has the field 'text.__class__'"),
        ("{text}", "{", "a brace by itself is written twice"),
        ("function: m.f", "function: m.f, block_size: 8", "block_size: has no effect on this function stage"),
        ("function: m.f", "function: m.f, role: draw", "give it or role, not both"),
        ("max_tokens: 60", "height: 64", "default_sampling_params.height: unknown name"),
    ],
)
def test_a_wrong_graph_is_refused_with_its_line(load, old, new, message):
    assert old in POSTER
    with pytest.raises(StartError, match=message):
        load(POSTER.replace(old, new))


def test_a_check_that_is_no_gate_and_has_no_output_is_refused(load):
    with pytest.raises(StartError, match=r"stages.check: would never run.*gate: true.*line 7"):
        load(POSTER.replace(", gate: true", "").replace(", score: check.SCORE", ""))


def test_parameters_go_to_the_stages_that_take_them(load):
    query = ask(load(POSTER), height=64, temperature=0.5, scale="3", seed=7, n=2)
    stages = query.for_graph.stages
    assert (query.params.height, query.params.temperature) == (64, None)
    rewrite = stages["rewrite"].params
    assert (rewrite.temperature, rewrite.max_tokens, rewrite.seed, rewrite.n) == (0.5, 60, 7, 2)
    assert stages["upscale"].arguments == {"scale": 3}


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_stages_addresses_one_stage(load, encode):
    query = ask(load(POSTER), max_tokens=5, stages=encode({"rewrite": {"max_tokens": 9}, "diffusion": {"width": 32}}))
    assert query.for_graph.stages["rewrite"].params.max_tokens == 9
    assert query.params.width == 32


def test_only_the_last_language_model_gets_what_shapes_the_answer(load):
    pipeline = load("stages: {draft: {role: generate}, polish: {role: generate}}")
    query = ask(pipeline, stop=".", temperature=0)
    draft = query.for_graph.stages["draft"].params
    assert (query.params.stop, query.params.temperature, query.params.max_tokens) == ((".",), 0, 16)
    assert (draft.stop, draft.temperature, draft.max_tokens, draft.separate_reasoning) == ((), 0, 512, True)


def test_a_request_cannot_steer_a_gate_or_the_model_that_serves_it(load):
    stages = ask(load(JUDGED), max_tokens=1, logit_bias={"5": 100}, seed=3).for_graph.stages
    judge = stages["judge"].params
    assert (judge.max_tokens, judge.logit_bias, judge.seed) == (512, (), 0)
    for parameters in ({"limit": 1}, {"stages": {"verdict": {"limit": 1}}}, {"stages": {"judge": {"top_k": 1}}}):
        with pytest.raises(RequestError, match=r"limit: unknown name|is a gate or serves one"):
            ask(load(JUDGED), **parameters)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"scal": 2}, "scal: unknown name; did you mean scale"),
        ({"scale": "big"}, r"scale: must be an integer.*in stage upscale"),
        ({"stages": {"rewite": {}}}, "stages: unknown name 'rewite'; did you mean rewrite"),
        ({"stages": {"rewrite": {"height": 64}}}, "stages.rewrite: unknown name 'height'"),
        ({"stages": {"rewrite": {"n": 2}}}, "stages.rewrite.n: is for the whole request"),
        ({"stages": {"rewrite": 3}}, "stages.rewrite: must map parameters"),
        ({"stages": "rewrite"}, "stages: is not valid JSON"),
        ({"outputs": ["scores"]}, "outputs: unknown name 'scores'; did you mean score"),
        ({"outputs": []}, "outputs: must be a list"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(load, parameters, message):
    with pytest.raises(RequestError, match=message):
        ask(load(POSTER), **parameters)


def test_the_files_kind_makes_only_the_last_diffusion_model_a_video_model(load):
    pipeline = load("kind: video\nstages: {still: {role: draw}, moving: {role: draw, model: a/b}}")
    assert (pipeline.kind_of("still"), pipeline.kind_of("moving")) == ("image", "video")


@pytest.mark.parametrize(
    ("outputs", "kind", "main", "further"),
    [
        ("{text_output: a.text, image_output: b.image}", "image", {"image_output", "text_output"}, set()),
        ("{audio_output: c.audio, image_output: b.image}", "image", {"image_output"}, {"audio_output"}),
        ("{picture: b.image, audio_output: c.audio}", "speech", {"audio_output", "text_output"}, {"picture"}),
    ],
)
def test_the_first_main_output_in_a_fixed_order_decides_the_kind(load, outputs, kind, main, further):
    voice = ", c: {role: speak}" if "c.audio" in outputs else ""
    graph = graph_of(load(f"stages: {{a: {{role: generate}}, b: {{role: draw}}{voice}}}\noutputs: {outputs}"))
    assert (graph.kind, set(graph.main_outputs), set(graph.further_outputs)) == (kind, main, further)


def test_without_outputs_the_answer_is_the_last_text_that_is_not_a_gates(load):
    text = JUDGED.partition("outputs: {text_output")[0].replace("{passed: json}", "{passed: json, text: text}")
    assert str(graph_of(load(text)).outputs["text_output"]) == "judge.text"


def test_the_outputs_that_a_triton_request_asks_for_count_only_beside_further_outputs(load):
    tensors = {"text_input": [b"hi"]}
    assert parser_of(load(POSTER)).parse(tensors, "{}", ["rewritten", "stats"]).for_graph.outputs == ("rewritten",)
    speech = load("stages: {a: {role: generate}, b: {role: speak}}")
    assert parser_of(speech).parse(tensors, "{}", ["text_output"]).for_graph is None


def test_top_level_defaults_go_to_the_stages_that_take_them_and_a_stages_own_win(load):
    query = ask(load(POSTER + "default_sampling_params: {height: 64, max_tokens: 9, top_k: 5, scale: 3}"))
    rewrite = query.for_graph.stages["rewrite"].params
    assert (query.params.height, rewrite.max_tokens, rewrite.top_k) == (64, 60, 5)
    assert query.for_graph.stages["upscale"].arguments == {"scale": 3}


def test_only_their_own_defaults_reach_a_gate_and_the_model_that_serves_it(load):
    text = JUDGED.replace("gate: true", "gate: true, default_sampling_params: {limit: 2}")
    query = ask(load(text + "default_sampling_params: {max_tokens: 9}"))
    stages = query.for_graph.stages
    assert (query.params.max_tokens, stages["judge"].params.max_tokens) == (9, 512)
    assert stages["verdict"].arguments == {"limit": 2}


def test_what_shapes_the_answer_goes_to_the_main_model_although_another_follows_it(load):
    pipeline = load("stages: {a: {role: generate}, b: {role: generate}}\noutputs: {text_output: a.text, title: b.text}")
    query = ask(pipeline, stop=".")
    assert (query.params.stop, query.for_graph.stages["b"].params.stop) == ((".",), ())


def test_some_parameters_hold_for_every_model(load):
    given = {"priority": 3, "timeout": 9, "cache_salt": "mine"}
    query = ask(load(POSTER), **given)
    for params in (query.params, query.for_graph.stages["rewrite"].params):
        assert {name: getattr(params, name) for name in given} == given


@pytest.mark.parametrize(
    ("lora", "for_rewrite", "for_image"),
    [("words", "words", None), ("style", None, "style"), ("loaded-later", None, "loaded-later")],
)
def test_an_adapter_goes_to_the_stages_that_have_it_or_else_to_the_main_model(load, lora, for_rewrite, for_image):
    query = ask(load(POSTER, "lora_modules={style: a/b}", "stages.rewrite.lora_modules={words: c/d}"), lora=lora)
    assert (query.for_graph.stages["rewrite"].params.lora, query.params.lora) == (for_rewrite, for_image)
