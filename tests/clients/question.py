"""A spoken question about the capital of France, as 16-bit samples at 24 kHz."""

import os
from pathlib import Path

SAMPLES, SILENCE = Path(os.environ["QUESTION"]).read_bytes(), bytes(2 * 24_000)
