"""GPT-2 with its published weights, in the transformers backend of the real server."""

from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.server import Served
from tests.support.text import PROMPTS, Reference

MODEL = "openai-community/gpt2"
NEW_TOKENS = 12


def test_gpt2_gives_transformers_greedy_text():
    prompts = [*PROMPTS[:3], PROMPTS[12]]
    with Served(MODEL, "--dtype", "float32", name="text", openai=True) as server:
        reference = Reference(MODEL)

        def complete(prompt):
            return server.client.text(prompt, max_tokens=NEW_TOKENS, temperature=0).text

        with ThreadPoolExecutor(len(prompts)) as pool:
            assert list(pool.map(complete, prompts)) == [reference.text(prompt, NEW_TOKENS) for prompt in prompts]
        with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", max_retries=0) as api:
            answer = api.completions.create(model=MODEL, prompt=prompts[-1], max_tokens=NEW_TOKENS, temperature=0)
        assert answer.choices[0].text == reference.text(prompts[-1], NEW_TOKENS)
        assert answer.usage.prompt_tokens_details.cached_tokens >= 64
        server.assert_nothing_leaks()
