"""Makes `python -m omni_backend.bench` the same as `omni bench`."""

import sys

from omni_backend.bench.cli import main
from omni_backend.errors import StartError

if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except StartError as error:
        sys.exit(f"omni: {error}")
