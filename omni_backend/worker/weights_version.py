"""Tells whether two workers have the same weights, without reading any."""

from omni_backend.host.adapter_files import version_of
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.sharing.origin import Origin, derive, origin_of_files
from omni_backend.sharing.store import shared_fact


def files_version(checkpoint: Checkpoint) -> Origin:
    """Changes whenever one of the checkpoint's weights files or configs is written or replaced."""
    files = origin_of_files([*checkpoint.config_files(), *checkpoint.weights_files()])
    return derive(files, checkpoint.folder, checkpoint.dummy)


def digest_of(checkpoint: Checkpoint) -> str:
    """Returns the checkpoint's digest. That reads samples of the weights, so only the first worker computes it."""
    adapters = {name: version_of(adapter.folder) for name, adapter in sorted(checkpoint.adapters.items())}
    return shared_fact(derive("digest", files_version(checkpoint), adapters), checkpoint.digest)
