"""Chat templates that write tool calls as some families of models do, and a tokenizer with their marks."""

import json

from tokenizers import AddedToken
from transformers import AutoTokenizer

from omni_backend.config.settings import DEFAULT_MODEL
from tests.support.text import save_random_model

_CHAT = """
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{{ '\\n' }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}
{%- if m.tool_calls %}CALLS{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}
{%- if enable_thinking is false %}<think></think>{% elif opened %}<think>{{ '\\n' }}{% endif %}{% endif %}"""
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


def _each(call, between=""):
    return "{% for c in m.tool_calls %}{{ '" + between + "' if not loop.first }}" + call + "{% endfor %}"


CALLS = {
    "tags": _each(
        f'<tool_call>{{{{ \'\\n\' }}}}{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}{{{{ \'\\n\' }}}}</tool_call>',
        "\\n",
    ),
    "list": "[TOOL_CALLS] ["
    + _each(f'{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}', ", ")
    + "]",
    "marks": _each(f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"),
    "bare": "{% if m.tool_calls[1:] %}{{ raise_exception('one') }}{% endif %}"
    + _each(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}'),
    "xml": _each(
        f"<function={_NAME}>{{% for k, v in c.function.arguments.items() %}}<{{{{ k }}}}>{{{{ v }}}}{{% endfor %}}"
    ),
}
TEMPLATES = {name: _CHAT.replace("CALLS", calls, 1) for name, calls in CALLS.items()}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}


TOOLS = [
    tool("weather", city={"enum": ["Oslo", "Köln"]}),
    tool("count", up_to={"type": "integer", "minimum": 1, "maximum": 9}),
]


def save_thinking_model(folder, template="tags", **generation):
    """Some marks are plain added tokens, as Qwen's, and some special ones, as Mistral's."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.add_tokens(
        [AddedToken(mark, normalized=False) for mark in ("<think>", "</think>", "<tool_call>", "</tool_call>")]
    )
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(save_random_model(folder, "llama", vocab_size=len(tokenizer) + 3))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | generation))
    return folder
