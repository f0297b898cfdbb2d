"""Which of the top level's settings a `transcribe` stage inherits."""

from omni_backend.config.settings import StageConfig
from tests.config.test_graph import load

SETTINGS = {"max_model_len": 512, "quantization": "int4", "tensor_parallel_size": 2, "kv_cache_memory_bytes": 1 << 20}
TOP_LEVEL = "".join(f"{name}: {value}\n" for name, value in SETTINGS.items())


def settings_of(stage):
    return {name: getattr(stage, name) for name in SETTINGS}


def test_beside_a_language_model_it_keeps_its_own_pool_and_model_runner_settings(tmp_path):
    stages = load(tmp_path, f"kind: speech\ndtype: float32\n{TOP_LEVEL}").stages
    assert settings_of(stages["ar"]) == SETTINGS
    assert settings_of(stages["asr"]) == settings_of(StageConfig())
    assert stages["asr"].dtype == "float32"


def test_alone_it_inherits_them(tmp_path):
    stages = load(tmp_path, TOP_LEVEL + "stages: {asr: {role: transcribe}}").stages
    assert settings_of(stages["asr"]) == SETTINGS
