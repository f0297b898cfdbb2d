"""Makes a small copy of a config for the start-up check.

The copy keeps every layer, every option and the size of a head. It has few heads, experts and tokens, and narrow MLPs.
Its windows and limits are shorter than the check's prompts, so that the check goes beyond them.
"""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from omni_backend.models.transformers_backend.library import rope_parameters, text_config

TEXT_TOKENS = 256  # the ids from here on are those that the config names, such as its image token
VOCAB_SIZE = 384
WINDOW = 5
ROPE_LIMIT = 8
FREE_HIDDEN_SIZE = 64  # of a model whose hidden size does not follow from its heads

# Each of these patterns is searched in a setting's name.
_KV_HEADS = re.compile(r"key_value_heads|kv_heads|kv_n_heads|query_groups")
_HEADS = re.compile(r"(attention_heads|n_heads?|num_heads)(_per_layer)?$")
_TOKEN_ID = re.compile(r"token_(id|ids|index|idx)$|^padding_idx$")
_WIDTH = re.compile(r"(hidden|embed|embedding|input|output|out|proj|projection|model)_(size|dim)$|d_model|n_embd")
_OWN_WIDTHS = ("embed_dim", "hidden_size", "d_model", "n_embd")
_LIMITS = {
    re.compile(r"intermediate_(size|dim)|ffn_(dim|hidden_size)|n_inner|d_ff|dff|mlp_dim|lora_rank"): 32,
    re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$|zero_expert_num"): 4,
    re.compile(r"experts_per_tok|^(moe_)?top_?k(_experts)?$|^moe_k$|^n_group$"): 2,
    re.compile(r"^topk_group$"): 1,
}
_TEXT_LIMITS = {re.compile(r"sliding_window|window_size|chunk_size|floor_scale|index_topk"): WINDOW}
_OWN_LENGTH_ROPES = ("longrope", "dynamic")  # `max_model_len` ends where these change their frequencies

Settings = dict[str, Any]


class Shrunk(NamedTuple):
    config: Any
    special_tokens: dict[int, int]  # the small config's id for each token that the config names

    def token(self, token: int) -> int:
        """Returns the id that stands for a token of the real vocabulary."""
        return self.special_tokens.get(token, token % TEXT_TOKENS)


def shrink(config: Any, kv_heads: int) -> Shrunk:
    """`kv_heads` is the most that the copy has. It has twice as many query heads, or as many if the model has."""
    small = copy.deepcopy(config)
    text = text_config(small)
    parts = list(_parts(small))
    widths: dict[int, int] = {}  # a width that two parts have in common stays common, since a projector may join them
    for part in [*parts, text]:
        widths |= _narrowed_width(vars(part), 2 * kv_heads)
    special_tokens: dict[int, int] = {}

    def special_token(token: int) -> int:
        # 0 stays. It is the id that the runner gives an image's tokens, as Gemma does with its padding token.
        return special_tokens.setdefault(token, TEXT_TOKENS + len(special_tokens)) if token > 0 else token

    for part in parts:
        own_heads = _heads(vars(part))
        if part is not text:
            _fit_head_dim(vars(part), widths, 2 * kv_heads)
        for settings in _with_layer_overrides(part):
            for name, value in settings.items():
                if _TOKEN_ID.search(name):
                    settings[name] = _each(value, special_token)
                elif name.startswith("vocab_size"):
                    settings[name] = _each(value, lambda _: VOCAB_SIZE)
                elif _KV_HEADS.search(name):
                    settings[name] = _at_most(value, 2 * kv_heads if value == own_heads else kv_heads)
                elif _HEADS.search(name):
                    settings[name] = _at_most(value, 2 * kv_heads)
                elif limit := _limit_of(name, is_text=part is text):
                    settings[name] = _at_most(value, limit)
                elif _WIDTH.search(name) and isinstance(value, int):
                    settings[name] = widths.get(value, value)
    for rope in rope_parameters(text):
        if rope.get("rope_type") not in _OWN_LENGTH_ROPES and "original_max_position_embeddings" in rope:
            rope["original_max_position_embeddings"] = ROPE_LIMIT
    return Shrunk(small, special_tokens)


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _parts(value)


def _with_layer_overrides(config: Any) -> list[Settings]:
    spec = vars(config).get("_heterogeneity_spec")
    if not spec:
        return [vars(config)]
    return [vars(config), *spec.per_layer_overrides.values()]


def _heads(settings: Settings) -> int | None:
    counts = [value for name, value in settings.items() if _HEADS.search(name) and not _KV_HEADS.search(name)]
    return next((count for count in counts if isinstance(count, int)), None)


def _narrowed_width(settings: Settings, most_heads: int) -> dict[int, int]:
    """Maps a config's hidden size to that with fewer heads. The result is empty for a config without attention."""
    width = next((settings[name] for name in _OWN_WIDTHS if isinstance(settings.get(name), int)), None)
    heads = _heads(settings)
    if not width or not heads:
        return {}
    if (settings.get("head_dim") or width // heads) * heads != width:
        return {width: min(width, FREE_HIDDEN_SIZE)}
    return {width: width // heads * min(heads, most_heads)}


def _fit_head_dim(settings: Settings, widths: dict[int, int], most_heads: int) -> None:
    """Keeps a part's heads as wide together as its hidden size, also where it takes another part's new width."""
    width = settings.get("hidden_size")
    heads = _heads(settings)
    if heads and width in widths and settings.get("head_dim") == width / heads:
        settings["head_dim"] = widths[width] // min(heads, most_heads)


def _limit_of(name: str, is_text: bool) -> int | None:
    limits = _LIMITS | _TEXT_LIMITS if is_text else _LIMITS
    return next((limit for pattern, limit in limits.items() if pattern.search(name)), None)


def _at_most(value: Any, limit: int) -> Any:
    return _each(value, lambda number: min(number, limit))


def _each(value: Any, change: Callable[[int], int]) -> Any:
    """Changes an integer, or each one of a list. Any other value stays as it is."""
    if isinstance(value, list | tuple):
        return type(value)(_each(item, change) for item in value)
    return change(value) if type(value) is int else value
