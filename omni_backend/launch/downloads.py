"""Logs the progress of a download of weights. The hub's own progress bars would fill a log with repeated lines."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omni_backend.loading.hub import repository_of

log = logging.getLogger(__name__)

REPORT_SECONDS = 15.0
_BLOCK_BYTES = 512  # the unit of st_blocks


@contextmanager
def reporting_download(model: str) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        while not done.wait(REPORT_SECONDS):
            log.info("downloading %s: %.1f GB so far", model, _cached_bytes(model) / 1e9)

    log.info("downloading %s", model)
    threading.Thread(target=report, name="omni-download", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _cached_bytes(model: str) -> int:
    """Returns how much of a model is on disk. It counts blocks, since a file may get its full size before its data."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository_of(model), repo_type="model"))
    blocks = 0
    for path in folder.glob("blobs/*"):
        with suppress(FileNotFoundError):  # a file is renamed once it is complete
            blocks += path.stat().st_blocks
    return blocks * _BLOCK_BYTES
