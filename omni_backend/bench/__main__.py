"""Lets `python -m omni_backend.bench` run the worker suite where only torch and numpy are installed."""

import sys

from omni_backend.bench.cli import main
from omni_backend.errors import StartError

if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except StartError as error:
        sys.exit(f"omni: {error}")
