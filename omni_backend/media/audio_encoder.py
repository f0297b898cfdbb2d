"""Encodes audio as it comes, at OpenAI's 24 kHz, or at the 8 kHz of telephony."""

import io
from typing import Any, Literal, cast

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omni_backend.media.wav import UNKNOWN_SIZE, wav_header
from omni_client import Result

RATE = 24_000
TELEPHONE_RATE = 8000
Format = Literal["wav", "pcm", "mp3", "flac", "opus", "aac"]
MEDIA_TYPES = {name: f"audio/{name}" for name in ("wav", "pcm", "flac", "aac")} | {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
}
TELEPHONE = {"pcmu": "pcm_mulaw", "pcma": "pcm_alaw"}
_CODECS: dict[str, tuple[str, str, dict[str, str]]] = {
    # At a constant rate, a player can tell the length without the header that is written last.
    "mp3": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "flac": ("flac", "flac", {}),
    "opus": ("ogg", "libopus", {"page_duration": "100000"}),
    "aac": ("adts", "aac", {}),
    **{kind: (codec.removeprefix("pcm_"), codec, {}) for kind, codec in TELEPHONE.items()},
}


class Encoder:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._rate = TELEPHONE_RATE if kind in TELEPHONE else RATE
        self._file = io.BytesIO()
        self._stream: Any = None
        if kind in _CODECS:
            container, codec, options = _CODECS[kind]
            self._container = av.open(self._file, "w", container, container_options=options | {"flush_packets": "1"})
            self._stream = self._container.add_stream(codec, self._rate, layout="mono", bit_rate=64_000)
        self._resampler: Any = None
        self._returned_bytes = 0
        self._samples = 0
        self._wrote_header = False

    def push(self, event: Result, last: bool) -> bytes:
        """Returns the file's next bytes. Its header has the length only if all the audio came in one event."""
        samples = event.samples / np.float32(32768)
        if self._resampler is None and event.sample_rate not in (None, self._rate):
            self._resampler = soxr.ResampleStream(event.sample_rate, self._rate, 1)
        if self._resampler is not None:
            samples = self._resampler.resample_chunk(samples, last)
        pcm = (samples * 32768).round().clip(-32768, 32767).astype("<i2")
        if last and not (self._samples or len(pcm)) and self._kind in MEDIA_TYPES.keys() - {"pcm"}:
            pcm = np.zeros(self._rate // 10, "<i2")  # players refuse a file with no sound at all
        fresh = self._plain(pcm, last) if self._stream is None else self._encoded(pcm, last)
        self._samples += len(pcm)
        return fresh

    def _plain(self, pcm: NDArray[np.int16], last: bool) -> bytes:
        if self._kind != "wav" or self._wrote_header:
            return pcm.tobytes()
        self._wrote_header = True
        return wav_header(RATE, pcm.nbytes if last else UNKNOWN_SIZE) + pcm.tobytes()

    def _encoded(self, pcm: NDArray[np.int16], last: bool) -> bytes:
        if len(pcm):
            frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
            frame.sample_rate = self._rate
            frame.pts = self._samples
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        with self._file.getbuffer() as written:
            fresh = bytes(written[self._returned_bytes :])
            self._returned_bytes = len(written)
        return fresh


class TelephoneDecoder:
    """Decodes G.711 to 16-bit samples at 24 kHz."""

    def __init__(self, kind: str) -> None:
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(TELEPHONE[kind], "r"))
        self._codec.sample_rate = TELEPHONE_RATE
        self._codec.layout = "mono"
        self._resampler = av.AudioResampler("s16", "mono", RATE)

    def __call__(self, audio: bytes) -> bytes:
        frames = self._codec.decode(av.Packet(audio)) if audio else []
        return b"".join(each.to_ndarray().tobytes() for frame in frames for each in self._resampler.resample(frame))
