"""Gives tiktoken OpenAI's vocabulary without a download. `make install` has fetched the file."""

import hashlib
import shutil
import sys
from pathlib import Path

FILE = Path(sys.prefix, "reference/vocabulary/tiktoken_ext/data/cl100k_base.tiktoken")
# tiktoken names a cached file by the hash of its URL, and checks its content against OpenAI's own hash.
CACHE_NAME = hashlib.sha1(b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken").hexdigest()


def fill_tiktoken_cache(folder):
    """Returns the folder, which can then be TIKTOKEN_CACHE_DIR."""
    shutil.copy(FILE, folder / CACHE_NAME)
    return folder
