import json
import os
import sys

import litellm

base = {"model": "hosted_vllm/text", "api_base": os.environ["OPENAI_BASE_URL"]}
messages = [{"role": "user", "content": "What is the capital of France?"}]
schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]

for target in (base, {"model": "openai/text"}):
    assert "Paris" in litellm.completion(messages=messages, **target).choices[0].message.content
    chunks = list(litellm.completion(messages=messages, stream=True, **target))
    assert "Paris" in litellm.stream_chunk_builder(chunks).choices[0].message.content
    message = litellm.completion(messages=messages, tools=tools, tool_choice="required", **target).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments)["city"]
    outcome = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    assert litellm.completion(messages=[*messages, message, outcome], tools=tools, **target).choices[0].message.content
    try:
        litellm.completion(messages=[{"role": "user", "content": "a " * 1100}], **target)
    except litellm.ContextWindowExceededError:
        pass
    else:
        sys.exit("a prompt that is too long was taken")
speech = litellm.speech(model="openai/speech", voice="alloy", input="Good morning.").content
assert "morning" in litellm.transcription(model="openai/speech", file=("a.mp3", speech)).text.lower()
assert litellm.image_generation(model="openai/image", prompt="a red circle").data[0].b64_json
