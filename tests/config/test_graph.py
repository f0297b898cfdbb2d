import pytest

from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.errors import StartError
from omni_backend.models import qwen3_omni

STAGES = "stages:\n  mouth: {role: speak}\n  brain: {role: generate}\n  ears: {role: transcribe}\nedges:\n"
CHAIN = "  - {from: ears, to: brain}\n  - {from: brain, to: mouth, type: chunks, processor: a.b}\n"


def load(tmp_path, text, *overrides):
    (tmp_path / "p.yaml").write_text(text)
    return load_pipeline(str(tmp_path / "p.yaml"), None, overrides)


def test_stages_follow_their_edges_and_survive_an_export(tmp_path):
    pipeline = load(tmp_path, STAGES + CHAIN, "quantization=int8")
    assert (pipeline.kind, list(pipeline.stages)) == ("speech", ["ears", "brain", "mouth"])
    assert [edge.type for edge in pipeline.edges] == ["text", "chunks"]
    assert pipeline.outlet("brain").processor == "a.b"
    assert [stage.quantization for stage in pipeline.stages.values()] == [None, "int8", None]
    assert load(tmp_path, dump_pipeline(pipeline)) == pipeline


def test_without_edges_neighbours_are_joined(tmp_path):
    pipeline = load(tmp_path, "stages: {a: {role: prefill}, b: {role: decode}, c: {role: speak}}")
    assert [(edge.source, edge.type) for edge in pipeline.edges] == [("a", "kv"), ("b", "chunks")]


def test_the_checkpoint_chooses_a_speech_pipelines_stages_and_an_export_remembers_them(tmp_path):
    pipeline = load_pipeline(
        "speech", "some/omni", ["stages.talker.chunk_size=9"], lambda model, kind: qwen3_omni.FAMILY.stages
    )
    assert list(pipeline.stages) == ["thinker", "talker", "code2wav"]
    assert load(tmp_path, dump_pipeline(pipeline)) == pipeline


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STAGES + CHAIN + "  - {from: mouth, to: ears}", r"edges: there is a cycle: \w+ -> .*line 5"),
        (STAGES + "  - {from: brain, to: brain}", "edges: there is a cycle: brain -> brain"),
        (
            STAGES + CHAIN.replace("to: mouth", "to: moth"),
            r"edges.1.to: the edge dangles: .*did you mean mouth.*line 7",
        ),
        (STAGES + "  - {from: ears}", "edges.0: the edge dangles"),
        (STAGES + CHAIN + "  - {from: ears, to: mouth}", "edges.2: mouth.text comes from brain.text already"),
        (STAGES + CHAIN.replace("chunks", "kv"), "edges.1.type: from generate to speak it is chunks"),
        (STAGES + CHAIN.replace("brain}", "brain, processor: a.b}"), "edges.0.processor: only chunks"),
        (STAGES + "  - {from: ears, too: brain}", "edges.0.too: unknown name; did you mean to"),
        (STAGES + "  - ears", "edges.0: must be a mapping"),
        ("stages: {a: {role: speak}, b: {role: generate}}", "stages.a: would never run"),
        (STAGES + "  - {from: mouth, to: brain}", "edges.0: brain cannot follow mouth: .* mouth gives audio"),
        ("stages: {a: {role: prefill}}", "stages.a.role: a pipeline cannot end with prefill"),
        ("stages: {a: {role: generate}, b: {}}", "stages.b: needs a role"),
        ("stages: {../a: {role: generate}}", "stages: a stage's name must be"),
        ("kind: image\nstages: {a: {role: generate}}", "kind: these stages make a pipeline of the kind text"),
        ("name: speech\nstages: {tts: {block_size: 8}}", "stages.tts.block_size: has no effect"),
        ("name: image\nstages: {ar: {model: a/b}}", "model: pages move between the stages"),
        ("name: text\nchunk_size: 8", "chunk_size: has no effect on any stage"),
        ("name: image\nsession_timeout: 8", "session_timeout: "),
        ("name: speech\nkv_transfer_config: {kv_connector: inline}", "kv_transfer_config: the inline connector"),
        ("name: speech\nkv_transfer_config: {transfer_timeout: 9}", "kv_transfer_config: this pipeline moves no pages"),
        ("model: a/b\nstages: {a: {role: generate, model: c/d}}", "model: no stage takes it"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(tmp_path, text, message):
    with pytest.raises(StartError, match=f"^{message}"):
        load(tmp_path, text)


TENSORS = "kind: video\nstages: {a: {role: encode}, b: {role: diffuse}, c: {role: render}}"


def test_a_setting_at_the_top_goes_to_those_of_a_diffusion_model_s_stages_that_have_it(tmp_path):
    pipeline = load(tmp_path, TENSORS, "tensor_parallel_size=2", "cpu_offload=true", "enable_prefix_caching=false")
    assert [edge.type for edge in pipeline.edges] == ["tensors"] * 2 and pipeline.uses_nixl
    found = [(each.parallel.ranks, each.cpu_offload, each.enable_prefix_caching) for each in pipeline.stages.values()]
    assert found == [(1, True, False), (2, True, True), (1, None, True)]
    assert load(tmp_path, dump_pipeline(pipeline)) == pipeline


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: {a: {role: encode}, b: {role: diffuse}}", "cannot end with diffuse"),
        ("stages: {a: {role: encode}, b: {role: render}}", "render takes latents, and a gives embeddings"),
        (TENSORS + "\nblock_size: 8", "block_size.*has no effect"),
        ("stages: {a: {role: speak, cpu_offload: true}}", "cpu_offload.*has no effect"),
    ],
)
def test_what_a_diffusion_model_s_stages_cannot_do_is_refused(tmp_path, text, message):
    with pytest.raises(StartError, match=message):
        load(tmp_path, text)


def test_a_file_that_is_only_named_video_stays_of_the_kind_image(tmp_path):
    assert load(tmp_path, "name: video").kind == "image"


def test_a_pipelines_only_stage_takes_its_model_whatever_its_role(tmp_path):
    pipeline = load(tmp_path, "model: a/b\nrevision: v1\nstages: {asr: {role: transcribe}}")
    assert pipeline.model_of("asr") == "a/b@v1"
    assert load(tmp_path, dump_pipeline(pipeline)) == pipeline
