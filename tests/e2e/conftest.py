import openai
import pytest

from tests.support.collector import Collector
from tests.support.server import Served
from tests.support.text import save_random_model
from tests.support.tiktoken_cache import fill_tiktoken_cache

SESSION_TIMEOUT = 5


@pytest.fixture(scope="session")
def full_server(tmp_path_factory):
    """All three default pipelines in one server, with the gateway and tracing."""
    folder = tmp_path_factory.mktemp("pipelines")
    (folder / "image.yaml").write_text(f"name: image\nmax_num_seqs: 16\nmax_queue_size: 0\nprofiler: {folder}")
    (folder / "speech.yaml").write_text(f"name: speech\nsession_timeout: {SESSION_TIMEOUT}")
    with Collector() as collector:
        options = ["--set=dtype=float32", "--otlp-traces-endpoint", collector.url, "--trace-rate=1000000"]
        with Served(folder / "image.yaml", "text", folder / "speech.yaml", *options, openai=True) as server:
            server.session_timeout, server.collector = SESSION_TIMEOUT, collector
            yield server


@pytest.fixture(scope="module")
def embedding_server(tmp_path_factory):
    """The default embedding model with all of its default settings, and the gateway."""
    cache = fill_tiktoken_cache(tmp_path_factory.mktemp("tiktoken"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        server = Served("sentence-transformers/all-MiniLM-L6-v2", name="embedding", openai=True)
    with server:
        server.tiktoken_cache = cache
        yield server


@pytest.fixture(scope="module")
def server(full_server):
    yield full_server
    full_server.assert_nothing_leaks()


@pytest.fixture(scope="module")
def api(server):
    """The official client, which here also checks each answer against its own types."""
    options = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.gateway}/v1", api_key="unused", **options) as client:
        yield client


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def question(full_server):
    return full_server.client.speech("What is the capital of France?", verbatim=True, voice="john")
