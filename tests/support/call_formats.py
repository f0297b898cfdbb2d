"""Chat templates that write tool calls and reasoning as some large families do, and models with their tokens."""

import json

from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.support.text import save_random_model

END_OF_TURN = "<|im_end|>"
PLAIN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>"]
PLAIN_TOKENS += ["<arg_value>", "</arg_value>"]
GEMMA_TOKENS = ["<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>', "<|channel>", "<channel|>"]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"]

_TOOLS = "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description + '\\n' }}{% endfor %}"
_CHAT = (
    _TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}"
    + "{% if m.tool_calls %}CALLS{% else %}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    + "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_EACH_CALL = "{% for c in m.tool_calls %}"
_EACH_ARGUMENT = "{% for k, v in c.function.arguments.items() %}"
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
_GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, each in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ value(each) }}
{%- endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for each in v %}{{ ',' if not loop.first }}{{ value(each) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_CALLS = {
    "qwen3_coder": _EACH_CALL
    + "{{ '\\n' if not loop.first }}{{ '<tool_call>\\n<function=' + c.function.name + '>\\n' }}"
    + _EACH_ARGUMENT
    + "{{ '<parameter=' + k + '>\\n' }}"
    + _TEXT_OR_JSON
    + "{{ '\\n</parameter>\\n' }}{% endfor %}{{ '</function>\\n</tool_call>' }}{% endfor %}<|im_end|>",
    "glm": _EACH_CALL
    + "<tool_call>{{ c.function.name }}"
    + _EACH_ARGUMENT
    + "<arg_key>{{ k }}</arg_key><arg_value>"
    + _TEXT_OR_JSON
    + "</arg_value>{% endfor %}</tool_call>{% endfor %}<|im_end|>",
    "gemma4": _EACH_CALL
    + "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}<|tool_response>",
    "python": "["
    + _EACH_CALL
    + "{{ ', ' if not loop.first }}{{ c.function.name }}("
    + _EACH_ARGUMENT
    + "{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}{% endfor %}){% endfor %}]<|im_end|>",
    "llama4": "<|python_start|><|python_end|>"
    + _EACH_CALL
    + '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}<|im_end|>',
}
TEMPLATES = {name: _GEMMA_VALUE + _CHAT.replace("CALLS", calls) for name, calls in _CALLS.items()}
TEMPLATES["harmony"] = (
    _TOOLS
    + "{% for m in messages %}{% if m.tool_calls %}"
    + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    + "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    + "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    + "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    + "<|message|>{{ m.content }}<|end|>"
    + "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


def save_model(folder, name, vocabulary):
    """Saves a random Llama with one of the templates. Only END_OF_TURN is listed as an EOS token."""
    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    special = {"gemma4": GEMMA_TOKENS, "harmony": HARMONY_TOKENS, "llama4": ["<|python_start|>", "<|python_end|>"]}
    if name in ("qwen3_coder", "glm"):
        tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in PLAIN_TOKENS])
    tokenizer.add_tokens(["<|im_start|>", END_OF_TURN, *special.get(name, [])], special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    tokenizer.save_pretrained(save_random_model(folder, "llama", vocabulary, vocab_size=len(tokenizer)))
    generation = {"eos_token_id": tokenizer.convert_tokens_to_ids(END_OF_TURN)}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
