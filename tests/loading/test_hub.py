import pytest

from omni_backend.loading import hub
from omni_backend.loading.checkpoint import Checkpoint


@pytest.fixture
def heads(tmp_path, monkeypatch):
    """The revisions of a hub that stands in for the real one. The last is its newest."""
    heads = ["first"]

    def snapshot(model, revision=None, **patterns):
        return tmp_path / (revision or heads[-1])

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda model, name, revision: snapshot(model, revision) / name
    )
    return heads


def test_a_server_and_its_other_hosts_keep_the_revision_that_it_first_saw(heads, tmp_path_factory):
    def revision():
        return Checkpoint.locate("someone/adapter").folder.name

    here, there = (tmp_path_factory.mktemp("pins") for _ in range(2))
    with hub.pinning(here):
        assert revision() == "first"
        heads.append("second")
        assert revision() == "first"
    hub.write_pins(there, hub.read_pins(here))
    with hub.pinning(there):
        assert revision() == "first"
    assert revision() == "second"
