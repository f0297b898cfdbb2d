"""Keeps the transcripts of recent spoken answers, because a client sends such an answer back as only its audio's id."""

import secrets
import sys
import threading
import time

from cachetools import TTLCache

from omni_backend.gateway.errors import bad

KEEP_SECONDS = 3600  # as at OpenAI
MAX_BYTES = 64 << 20  # beyond this, the least recently used transcripts are evicted early
ENTRY_BYTES = 512  # the overhead of an entry: its id and the cache's own record


def _size(transcript: str) -> int:
    return ENTRY_BYTES + sys.getsizeof(transcript)


_transcripts: TTLCache[str, str] = TTLCache(MAX_BYTES, KEEP_SECONDS, getsizeof=_size)
_lock = threading.Lock()  # a large chat is parsed on another thread


class SpokenAnswer:
    """Stores one answer's transcript as it grows, since the client may interrupt the answer and send it back."""

    def __init__(self) -> None:
        self.id = f"audio_{secrets.token_hex(16)}"  # unguessable, since it gives access to the transcript
        self.expires_at = 0
        self._transcript = ""

    def add(self, text: str) -> None:
        self._transcript += text
        with _lock:
            _transcripts[self.id] = self._transcript
        self.expires_at = int(time.time()) + KEEP_SECONDS


def transcript_of(field: str, audio_id: str) -> str:
    with _lock:
        transcript = _transcripts.get(audio_id)
    if transcript is None:
        raise bad(field, "has expired, or is from another gateway; send the answer's transcript as content")
    return transcript
