"""Runs `qwen-tts`, the package of Qwen3-TTS's authors, as a reference."""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

# `qwen-tts` pins an older transformers. So `make install` puts both in a folder that only its own process sees.
PACKAGES = Path(sys.prefix, "reference", "qwen-tts")
SCRIPT = Path(__file__).with_name("qwen_tts_process.py")


class StockQwenTTS:
    """Holds the reference's process, which takes some seconds to start."""

    def __init__(self) -> None:
        if not PACKAGES.is_dir():
            raise FileNotFoundError(f"qwen-tts is not in {PACKAGES}: run `make install`")
        environment = os.environ | {
            "PYTHONPATH": str(PACKAGES),
            "HF_HUB_OFFLINE": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        # With -P, the modules beside the script cannot hide the libraries' own.
        command = [sys.executable, "-P", str(SCRIPT)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.communicate()

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of `Reference` in qwen_tts_process.py."""
        assert self._process.stdin is not None and self._process.stdout is not None
        pickle.dump((method, arguments, options), self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer
