"""Encodes the recordings of voices to clone, and keeps the most recently used."""

import hashlib
import threading
from typing import NamedTuple

import numpy as np
import torch
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from omni_backend.media.audio import Samples
from omni_backend.media.reference_audio import MAX_SECONDS, read_reference
from omni_backend.models.qwen3_tts.voice_encoder import VoiceEncoder

CACHED_VOICES = 1024  # A voice of 30 s takes about 56 kB.


class ClonedVoice(NamedTuple):
    codes: NDArray[np.int64]  # [frames, groups]
    embedding: NDArray[np.float32]  # [hidden_size]


def _key(file: bytes, salt: str | None) -> tuple[bytes, str | None]:
    return hashlib.sha256(file).digest(), salt


class ClonedVoices:
    """Several threads may use it at once. Requests that bring the same new voice wait for one encoding."""

    def __init__(self, encoder: VoiceEncoder) -> None:
        self.encoder = encoder
        self._encoding = threading.Lock()  # The stage has memory for one recording at a time.
        self._cache: LRUCache[tuple[bytes, str | None], ClonedVoice] = LRUCache(CACHED_VOICES)
        self.get = cached(self._cache, _key, condition=threading.Condition())(self._read)

    def has(self, file: bytes, salt: str | None) -> bool:
        return _key(file, salt) in self._cache

    def encode_longest(self) -> None:
        self._encode(np.zeros(MAX_SECONDS * self.encoder.sample_rate, np.float32))

    def _read(self, file: bytes, salt: str | None) -> ClonedVoice:
        """The salt is only a part of the cache's key."""
        return self._encode(read_reference(file, self.encoder.sample_rate))

    @torch.inference_mode()
    def _encode(self, samples: Samples) -> ClonedVoice:
        with self._encoding:
            codes = self.encoder.codes(samples)
            embedding = self.encoder.embedding(samples)
            return ClonedVoice(codes.cpu().numpy(), embedding.float().cpu().numpy())
