"""Reads the files in which sentence-transformers describes a model. What we would not run exactly is refused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint

# Older releases have a flag for each pooling mode. The modes' results are concatenated in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")  # as sentence_NAME_config.json
_TRANSFORMER_KEYS = {"max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"}
_SPEED_KEYS = {"unpad_inputs"}  # these change no result
# For each task that we run, the output of transformers' model that the next module gets.
_TASK_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
_SENTENCE_EMBEDDING = "sentence_embedding"


@dataclass(frozen=True)
class DenseConfig:
    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str  # the full name of a class in torch.nn
    residual: bool


@dataclass(frozen=True)
class NormalizeConfig:
    pass


@dataclass(frozen=True, kw_only=True)
class Modules:
    """Describes what sentence-transformers does before and after the transformer."""

    is_cross_encoder: bool = False
    max_seq_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    after_pooling: tuple[DenseConfig | NormalizeConfig, ...] = ()
    truncate_dim: int | None = None
    score_activation: str | None = None  # of a cross-encoder: the full name of a class in torch.nn
    # A language model's score is the logit of the first of these tokens, such as "yes", minus that of the second.
    score_tokens: tuple[int, ...] = ()
    # Whether a cross-encoder's texts go through its chat template. With None, they do if it has one.
    uses_template: bool | None = False


def read_modules(checkpoint: Checkpoint) -> Modules:
    config = checkpoint.read_json("config.json")
    if not (checkpoint.folder / "modules.json").exists():
        if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            return _cross_encoder(Modules(uses_template=None), config, {})
        return Modules()

    settings = checkpoint.optional_json("config_sentence_transformers.json")
    model_type = settings.get("model_type", "SentenceTransformer")
    if model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise StartError(f"model: it is a {shown(model_type)}, which gives neither one dense embedding nor one score")
    is_cross_encoder = model_type == "CrossEncoder"
    listed = _listed_modules(checkpoint)
    names = [name for name, _ in listed]
    if is_cross_encoder:
        is_supported = names in (["Transformer"], ["Transformer", "LogitScore"])
        supported = "a Transformer, alone or with a LogitScore"
        task = "text-generation" if "LogitScore" in names else "sequence-classification"
    else:
        is_supported = names[:2] == ["Transformer", "Pooling"] and set(names[2:]) <= {"Dense", "Normalize", "Dropout"}
        supported = "a Transformer, a Pooling, and Dense or Normalize"
        task = "feature-extraction"
    if not is_supported:
        raise StartError(f"model: its modules are {', '.join(names)}, and this server runs only {supported}")
    if listed[0][1]:
        raise StartError(f"model: its Transformer is in the folder {shown(listed[0][1])}, and must be at the top")

    transformer = _transformer_settings(checkpoint, task)
    modules = Modules(
        max_seq_length=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in (settings.get("prompts") or {}).items()},
        default_prompt_name=settings.get("default_prompt_name"),
        uses_template="message" in transformer.get("modality_config", {}),
    )
    if "LogitScore" in names:
        score = checkpoint.read_json(f"{listed[1][1]}/config.json")
        tokens = (score["true_token_id"], score.get("false_token_id"))
        modules = replace(modules, score_tokens=tuple(token for token in tokens if token is not None))
    if is_cross_encoder:
        return _cross_encoder(modules, config, settings)
    pooling = checkpoint.read_json(f"{listed[1][1]}/config.json")
    return replace(
        modules,
        pooling=_pooling_modes(pooling),
        pools_prompt=pooling.get("include_prompt", True),
        after_pooling=tuple(_after_pooling(checkpoint, *module) for module in listed[2:] if module[0] != "Dropout"),
        truncate_dim=settings.get("truncate_dim"),
    )


def _listed_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Returns each module's class and folder. A class from another package keeps its full name."""
    listed = []
    for module in json.loads((checkpoint.folder / "modules.json").read_bytes()):
        name = module["type"]
        if name.startswith("sentence_transformers."):
            name = name.rpartition(".")[2]
        folder = PurePosixPath(module["path"])
        if folder.is_absolute() or ".." in folder.parts:
            raise StartError(f"model: modules.json names the folder {shown(module['path'])}, which is outside it")
        listed.append((name, "/".join(folder.parts)))
    return listed


def _transformer_settings(checkpoint: Checkpoint, expected_task: str) -> dict[str, Any]:
    files = (checkpoint.optional_json(f"sentence_{name}_config.json") for name in _TRANSFORMER_CONFIGS)
    settings = next((file for file in files if file), {})
    for key, value in settings.items():
        if value and key not in _TRANSFORMER_KEYS | _SPEED_KEYS:
            raise StartError(f"model: its Transformer module sets {shown(key)}, which this server does not apply")
    task = settings.get("transformer_task", expected_task)
    if task != expected_task:
        raise StartError(f"model: its transformer_task is {shown(task)}, and this server runs only {expected_task}")
    output = {"method": "forward", "method_output_name": _TASK_OUTPUTS[task]}
    supported = [{"text": output}]
    if task != "feature-extraction":
        supported.append({"text": output, "message": output | {"format": "flat"}})
    if settings.get("modality_config", supported[0]) not in supported:
        raise StartError("model: its modality_config asks for media, or for a chat template outside a cross-encoder")
    return settings


def _cross_encoder(modules: Modules, config: Mapping[str, Any], settings: Mapping[str, Any]) -> Modules:
    """Adds the activation of the score. Each generation of sentence-transformers has saved it in another place."""
    activation = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    pooling = "lasttoken" if modules.score_tokens else "cls"
    return replace(modules, is_cross_encoder=True, pooling=(pooling,), score_activation=activation)


def _pooling_modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in POOLING_FLAGS.values():
            raise StartError(f"model: its pooling mode {shown(mode)} is unknown")
    return tuple(modes)


def _after_pooling(checkpoint: Checkpoint, name: str, folder: str) -> DenseConfig | NormalizeConfig:
    config = checkpoint.optional_json(f"{folder}/config.json") if folder else {}
    for key in ("module_input_name", "module_output_name"):
        if (config.get(key) or _SENTENCE_EMBEDDING) != _SENTENCE_EMBEDDING:
            raise StartError(f"model: its module {name} works on {shown(config[key])}, and not on the pooled embedding")
    if name == "Normalize":
        return NormalizeConfig()
    return DenseConfig(
        folder=folder,
        inputs=config["in_features"],
        outputs=config["out_features"],
        bias=config.get("bias", True),
        activation=config.get("activation_function", "torch.nn.Tanh"),
        residual=config.get("use_residual", False),
    )
