import json

from omni_backend.local_pipeline import LocalPipeline
from omni_backend.models.registry import open_pipeline
from omni_client._wire import _result
from tests.support.pictures import from_base64
from tests.support.server import eventually
from tests.support.text import tokens_in


def local(kind, model=None, *settings):
    return LocalPipeline(open_pipeline(kind, model and str(model), ["dtype=float32", "devices=cpu", *settings]))


def chat(pipeline, messages, images=(), **options):
    """`messages` may be a user's words."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return pipeline.submit(
        "", images, tensors={"text_input": [], "messages": [json.dumps(messages).encode()]}, **options
    )


def result(responses):
    """As the client gives it."""
    last = responses.last()
    return _result(lambda name: last.get(name, ()))


def picture(responses):
    return from_base64(responses.last()["image_output"][0])


def greedy(pipeline, prompt, count, **options):
    return pipeline.submit(prompt, max_tokens=count, temperature=0, logprobs=0, **options)


def tokens(responses):
    return tokens_in(json.loads(responses.last()["logprobs"][0]))


def cached_tokens(response, stage):
    return json.loads(response["stats"][0])["stages"][stage]["cached_tokens"]


def assert_nothing_leaks(pipeline):
    for stage in pipeline.stages.values():
        core = stage.engine.core
        eventually(lambda core=core: core.idle)
        assert core.scheduler.pool.available == core.scheduler.pool.size
        assert not stage.deaths
