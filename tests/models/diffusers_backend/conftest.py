import functools
from contextlib import ExitStack

import pytest

from tests.families import whole
from tests.support.diffusers_stage import Running
from tests.support.local import assert_nothing_leaks, local


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: whole.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def running(folder_of):
    with ExitStack() as stack:

        @functools.cache
        def start(name):
            pipeline = stack.enter_context(local(whole.kind_of(name), folder_of(name)))
            stack.callback(assert_nothing_leaks, pipeline)
            return Running(folder_of(name), pipeline)

        yield start


@pytest.fixture
def watch():
    """Has a function called with the model's output at each pass, and gives the sizes of the batches."""
    with ExitStack() as hooks:

        def add(served, then=lambda output: None):
            sizes = []

            def hook(module, inputs, output):
                sizes.append(len(output[0]))
                then(output[0])

            hooks.enter_context(served.model.register_forward_hook(hook))
            return sizes

        yield add
