"""Sets up logging that never blocks. If nobody reads standard error, lines are dropped, and later counted."""

import atexit
import logging
import os
import queue
import re
import threading
import time
import warnings
from contextlib import suppress

MAX_LINES = 10_000
FLUSH_SECONDS = 1.0
MAX_CAUSE_CHARACTERS = 300
_LIBRARIES = ("diffusers", "huggingface_hub", "torch", "transformers")
# transformers imports torchao wherever it is installed, and these loggers then warn about parts that we never use.
_NOISY_LOGGERS = ("torchao", "torch.utils._pytree")
# Matches from the first quotation mark to the last, or to the dots with which a long value is cut short.
_QUOTED = re.compile(r"""(?<!\w)b?['"`](.*(['"`]|\.\.\.)|.*)""", re.DOTALL)


class _Handler(logging.Handler):
    """Writes lines to standard error from a thread of its own.

    The standard QueueListener would hold locks while it is blocked, and the interpreter needs those locks to exit.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(MAX_LINES)
        self._dropped = 0
        self._pid = os.getpid()
        threading.Thread(target=self._write, name="omni-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # A process that a stage's function has forked lacks the writing thread.
                _write_line(f"{self.format(record)}\n")
                return
            self._lines.put_nowait(f"{self._dropped_lines_warning()}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1
        except Exception:  # a library's format may not fit its arguments
            self.handleError(record)

    def wait(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _dropped_lines_warning(self) -> str:
        if not self._dropped:
            return ""
        message = f"{self._dropped} lines of the log were dropped, because it was not read"
        return self.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message})) + "\n"

    def _write(self) -> None:
        while True:
            _write_line(self._lines.get())
            self._lines.task_done()


def _write_line(line: str) -> None:
    data = line.encode(errors="backslashreplace")
    with suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


class _Logger(logging.Logger):
    """Sends the libraries' lines to our handler, and not to their own handlers, which print no time or level."""

    def callHandlers(self, record: logging.LogRecord) -> None:
        if self.name.partition(".")[0] in _LIBRARIES:
            logging.root.callHandlers(record)
        else:
            super().callHandlers(record)


def line_format(process: str) -> str:
    """Returns the format of a process's lines: the level's initial, the time, the process's name and the message."""
    return f"%(levelname).1s %(asctime)s {process}] %(message)s"


def start(line_format: str, level: int = logging.INFO) -> None:
    """Sets this process's log up. `level` is that of our own loggers."""
    if not logging.root.handlers:
        logging.basicConfig(format=line_format, handlers=[_Handler()])
        logging.setLoggerClass(_Logger)
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.showwarning = _log_warning
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers reads this variable too
        atexit.register(flush)
    logging.getLogger("omni_backend").setLevel(level)


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    """Logs a Python warning as one line. `logging.captureWarnings` would add its source as a second."""
    text = " ".join(str(message).split())
    logging.getLogger("py.warnings").warning("%s:%d: %s: %s", filename, lineno, category.__name__, text)


def without_user_text(message: str) -> str:
    """Returns a refusal's field and cause for the log, without any text that the message quotes from the request."""
    redacted = _QUOTED.sub("...", message)
    # A library's own message may follow the cause, after a colon or a newline, and may repeat the request unquoted.
    field_and_cause = redacted.partition("\n")[0].split(": ")[:2]
    return ": ".join(field_and_cause)[:MAX_CAUSE_CHARACTERS]


def flush() -> None:
    for handler in logging.root.handlers:
        if isinstance(handler, _Handler):
            handler.wait()
