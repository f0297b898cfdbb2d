import pytest

from omni_backend.config.pipeline_file import dump_pipeline, load_pipeline
from omni_backend.errors import StartError

FILE = """\
version: 1
name: pictures
model: Shitao/OmniGen-v1-diffusers
dtype: bfloat16
max_num_seqs: 8
stages:
  ar: {devices: "0", max_num_seqs: 64}
  diffusion: {devices: 1, kv_cache_memory_bytes: 4GiB}
kv_transfer_config: {kv_connector: nixl, transfer_timeout: 6}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (tmp_path / "p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_pipeline(str(tmp_path / "p.yaml"), None, overrides)

    return load


def test_a_setting_at_the_top_is_each_stages_default(load):
    config = load(FILE, "stages.ar.dtype=bfloat16", "kv_transfer_config.transfer_timeout=7")
    assert [(s.dtype, s.max_num_seqs, s.devices) for s in config.stages.values()] == [
        ("bfloat16", 64, "0"),
        ("bfloat16", 8, "1"),
    ]
    assert config.stages["diffusion"].kv_cache_memory_bytes == 4 << 30
    assert (config.kind, config.public_models) == ("image", ("pictures", "pictures_stream"))
    assert config.kv_transfer_config.transfer_timeout == 7


def test_a_dumped_pipeline_loads_as_itself(load):
    for config in (
        load(FILE),
        load_pipeline("text-split", None, ["max_model_len=auto", "name=123"]),
        load_pipeline("text"),
    ):
        assert load(dump_pipeline(config)) == config


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        FILE.replace("64", '"64"').replace("4GiB", "4.294967296e9").replace("version: 1", "version: '1'"),
        FILE.replace("4GiB", "4096 MiB"),
        FILE.replace("ar: {", "ar: &shared {").replace("diffusion: {", "diffusion: {<<: *shared, max_num_seqs: 8, "),
    ],
    ids=["bom and crlf", "utf-16", "quoted", "unit", "anchor"],
)
def test_files_as_people_save_them_read_as_the_clean_one(load, content):
    assert load(content) == load(FILE)


def test_a_model_folder_is_found_beside_the_file(load, tmp_path):
    (tmp_path / "weights").mkdir()
    assert load("model: weights").model == str(tmp_path / "weights")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            FILE.replace("max_num_seqs: 8", "max_num_seq: 8"),
            r"max_num_seq: unknown name; did you mean max_num_seqs\? .*line 5",
        ),
        (FILE + "data_parallel_size: 2", r"did you mean num_replicas\? .*line 10"),
        (FILE.replace("64", "-3"), r"stages.ar.max_num_seqs: must be an integer from 1 .*line 7"),
        (FILE.replace("  ar:", "  arr:"), "stages.arr: unknown name; did you mean ar"),
        (FILE.replace("4GiB", "lots"), "must be a size such as"),
        (FILE.replace("version: 1", "version: 3"), "reads format versions 1 and 2"),
        (FILE.replace("pictures", "../x"), "name: must be up to 64 letters"),
        (FILE + "dtype: float32", "dtype: is given twice .*line 10"),
        (FILE.replace("devices: 1", "dtype: float32"), "dtype: pages move between the stages"),
        (FILE.replace("devices: 1", "devices: '1;2'"), "devices: must be auto, cpu, or GPUs"),
        (FILE + "tensor_parallel_size: 2", r"stages.ar.devices: names 1 GPU.*each replica takes 2.*line 7"),
        (FILE.replace("nixl", "pigeon"), "kv_connector: must be one of nixl, mooncake, inline"),
        ("name: text\nkv_transfer_config: {transfer_timeout: 1}", "has one stage, and moves no pages"),
        ("stages: 3", "stages: must be a mapping"),
        ("stages: [ar]", "this setting takes no list"),
        ("", "must hold a mapping"),
        ("a: [", "is not valid YAML"),
        ("a: &a {b: *a}", "nested too deeply"),
        ("model: !!python/name:os.system", "is not valid YAML"),
        (b"\xff\x00\xfe", "is not valid YAML"),
    ],
    ids=range(20),
)
def test_a_bad_file_names_key_line_and_cause(load, content, message):
    with pytest.raises(StartError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dtype", "expected dotted.key=value"),
        ("dtype=int4", r"dtype: must be one of .* \(--set\)"),
        ("a.b=1", "a: unknown name"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(StartError, match=message):
        load_pipeline("image", None, [override])
