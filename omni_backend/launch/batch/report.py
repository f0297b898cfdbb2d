"""Writes each outcome of a batch to its output file, and tells the user how far the batch is."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace
from tqdm import tqdm

from omni_backend.errors import StartError
from omni_backend.host import logs
from omni_backend.launch.batch.index import Index
from omni_backend.launch.batch.lines import Error, Request, digest_of
from omni_backend.launch.batch.output_file import OutputFile

if TYPE_CHECKING:
    from omni_backend.launch.batch.gateway_client import Reply

TERMINAL_REFRESH_SECONDS = 0.1
LOG_REFRESH_SECONDS = 10.0  # In a log file, each refresh of the progress bar stays.


class Report:
    def __init__(self, path: Path, index: Index, output: OutputFile, num_failed_before: int) -> None:
        self._path = path
        self._index = index
        self._output = output
        self._num_succeeded = index.num_results()
        self._num_failed = 0
        self._num_transient = 0  # the failures that another run may mend
        if self._num_succeeded or num_failed_before:
            _say(f"{path}: keeping {self._num_succeeded} results, and dropping {num_failed_before} failed lines")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Starts the output afresh from its successful lines, and shows a progress bar inside this context."""
        self._output.rewrite()
        logs.flush()  # so that the server's startup log does not run into the bar
        seconds = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_REFRESH_SECONDS
        self._bar = tqdm(
            total=self._index.num_lines, initial=self._num_succeeded, unit="request", mininterval=seconds, miniters=1
        )
        try:
            with self._bar:
                for bad in self._index.bad_lines():
                    self._output.append(bad.line, digest_of(bad.line), bad.custom_id, None, bad.error)
                    self._count_failure(bad.error)
                yield
        except BaseException:
            _say(f"stopped with {self._counts()}; run the same command again to go on")
            raise

    def add(self, request: Request, reply: "Reply") -> None:
        error = replace(reply.error, line=request.line) if reply.error else None
        self._output.append(request.line, request.digest, request.custom_id, reply.response, error)
        if error is None:
            self._num_succeeded += 1
            self._bar.update()
            return
        if reply.is_transient:
            self._num_transient += 1
        self._count_failure(error)

    def _count_failure(self, error: Error) -> None:
        if not self._num_failed:  # The same mistake is often in every line, so the user should see it at once.
            self._bar.write(f"omni: the first failure is on line {error.line}: {error.message}", file=sys.stderr)
        self._num_failed += 1
        self._bar.set_postfix(failed=self._num_failed, refresh=False)
        self._bar.update()

    def finish(self) -> None:
        """Sorts the output, and prints the counts. It raises if nothing succeeded, or if the server was at fault."""
        self._output.rewrite()
        summary = f"{self._path}: {self._counts()}"
        if self._num_transient:
            raise StartError(f"{summary}; {self._num_transient} of the failures may pass if you run the command again")
        if not self._num_succeeded:
            raise StartError(summary)
        _say(summary)

    def _counts(self) -> str:
        return f"{self._num_succeeded} of {self._index.num_lines} requests done, and {self._num_failed} failed"


def _say(message: str) -> None:
    print(f"omni: {message}", file=sys.stderr, flush=True)
