"""Is the child process that imports a function, and writes its signature, or why it has none, to a file."""

import sys
from pathlib import Path

import msgspec

from omni_backend.config.settings import StageConfig
from omni_backend.config.signature import Signature
from omni_backend.functions.importing import import_function
from omni_backend.host.child import become_child, exit_now


def main() -> None:
    stage, answer_path = sys.argv[1:]
    del sys.argv[1:]  # The module may parse the command line.
    become_child("function")
    answer: Signature | str
    try:
        _, declaration = import_function(msgspec.json.decode(stage, type=StageConfig))
        answer = declaration.signature
    except ValueError as error:
        answer = str(error)
    Path(answer_path).write_bytes(msgspec.json.encode(answer))
    exit_now(0)


if __name__ == "__main__":
    main()
