import pytest

from tests.support.server import Served


@pytest.fixture(scope="session")
def full_server(tmp_path_factory):
    """All three default pipelines in one server."""
    speech = tmp_path_factory.mktemp("pipelines") / "speech.yaml"
    speech.write_text("name: speech\nsession_timeout: 5")
    with Served(speech, "--set=dtype=float32", name="speech") as server:
        server.session_timeout = 5
        yield server
