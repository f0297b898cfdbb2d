"""What can be checked of `--ray-address` without a cluster."""

import pickle
import socket

import msgspec
import pytest

from omni_backend.config.pipeline_file import check_placement, load_pipeline
from omni_backend.errors import StartError
from omni_backend.launch import cli
from omni_backend.launch.export import export
from omni_backend.launch.replica_spec import ReplicaSpec, Source
from omni_backend.messages import Poll
from omni_backend.pipeline.replica_set import RemoteStatus
from omni_backend.pipeline.stage_client import CallFailed
from omni_backend.triton import remote


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --set stages.ar.resources.big=1", "stages.ar.resources: needs omni serve --ray-address"),
        ("export -o out --set resources.big=1", "resources: needs omni serve --ray-address"),
        ("serve --ray-address 127.0.0.1:1 --set devices=0", "devices: with --ray-address Ray chooses"),
        ("serve --ray-address ray://127.0.0.1:1", "must be the head's HOST:PORT"),
        ("serve --ray-address 127.0.0.1:99999", "must be the head's HOST:PORT"),
        ("serve --ray-address=", "must be the head's HOST:PORT"),
        ("serve --ray-address 127.0.0.1:{port}", "cannot reach 127.0.0.1"),
        ("serve --set resources=big", "must map names"),
        ("serve --set resources.GPU=1", "GPU is not a custom resource"),
        ("serve --set resources.big=0", "must be a number"),
        ("serve --set resources.big=1.5", "must be whole"),
    ],
)
def test_refusals(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed, pytest.raises(StartError, match=message):
        closed.bind(("127.0.0.1", 0))
        arguments = cli._parser().parse_args(line.format(port=closed.getsockname()[1]).split())
        arguments.run(arguments)


def test_a_host_gets_a_pipeline_in_which_its_replica_has_the_gpus_to_itself(tmp_path):
    pipeline = load_pipeline("image", None, ["num_replicas=4"])
    spec = ReplicaSpec(msgspec.json.encode(pipeline), "diffusion", 2, Source(str(tmp_path)), "auto", b"hush")
    export([pickle.loads(pickle.dumps(spec)).on_this_host()], tmp_path, spec.replica)
    local = load_pipeline(str(tmp_path / "image/pipeline.yaml"))
    check_placement(local, on_ray=False)
    assert [(stage.devices, stage.num_replicas) for stage in local.stages.values()] == [("cpu", 1), ("auto", 1)]
    assert local.model_of("diffusion") == str(tmp_path) and (tmp_path / spec.model).is_dir()
    assert "hush" not in repr(spec)


def test_a_folder_that_a_host_lacks_is_named(tmp_path):
    with pytest.raises(StartError, match="every host needs it"):
        Source(str(tmp_path / "absent")).fetch()


def test_a_silent_replica_is_waited_for_only_while_it_is_heard_to_be_starting(monkeypatch):
    now, post = 1000.0, RemoteStatus()
    monkeypatch.setattr(remote.time, "monotonic", lambda: now)
    end = remote.Remote("image_ar", b"", lambda: post, grace_seconds=30, piece_bytes=1 << 20)
    with pytest.raises(CallFailed, match="no host"):
        end.call(Poll("caller", 0, opening=True))
    assert end.expected_back()
    now += 31
    assert not end.expected_back()
    post = RemoteStatus(starting_at=now - 1)
    assert end.expected_back()
    post = RemoteStatus(starting_at=now, error="out of memory")
    assert not end.expected_back()
