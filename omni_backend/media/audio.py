"""Decodes audio files to samples, and changes the speed and format of samples."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from omni_backend.errors import Code, RequestError, invalid, warn
from omni_backend.media.inputs import check_wanted, read_once

Samples = NDArray[np.float32]
MIN_SECONDS = 0.05
MAX_SECONDS = 120  # the longest recording in a chat message
MAX_TRANSCRIBED_SECONDS = 3600
RATES = range(4000, 384_001)
# Formats such as playlists name other files or URLs. With no protocol allowed, FFmpeg opens none.
_FROM_BYTES_ALONE = {"protocol_whitelist": "none"}
_MAX_BAD_PACKETS = 64
_MAX_TAG_PACKETS = 2  # FFmpeg takes a tag inside or after an MP3 file's sound for a damaged packet.


def read_recording(files: Sequence[bytes], rate: int) -> Samples:
    """Decodes a recording once for all of a request's outputs."""
    return read_once(tuple(files), lambda: open_recording(files, rate))


def open_recording(files: Sequence[bytes], rate: int) -> Samples:
    return np.concatenate(list(blocks_of(files, rate)))


def rate_of(files: Sequence[bytes]) -> int:
    """Returns the sample rate at which a recording starts."""
    for rate, _ in decode_frames("audio[0]", files[0]):
        return rate
    raise invalid("audio", "has no samples")


def blocks_of(
    files: Sequence[bytes], rate: int, limit: int = MAX_SECONDS, least: float = MIN_SECONDS
) -> Iterator[Samples]:
    """Yields the files' samples in order, in mono at `rate`.

    The `limit`, in seconds, is checked on the decoded samples, since a header's length may be false.
    """

    def checked_frames() -> Iterator[tuple[int, Samples]]:
        seconds = 0.0
        for index, file in enumerate(files):
            for own_rate, samples in decode_frames(f"audio[{index}]", file):
                seconds += len(samples) / own_rate
                if seconds > limit + 1e-6:
                    raise invalid("audio", f"is longer than the limit of {limit} s")
                yield own_rate, samples
        if seconds < least:
            raise invalid("audio", f"lasts {seconds:.3f} s, which is too short to hold a word")

    return resampled(checked_frames(), rate)


def resampled(frames: Iterable[tuple[int, Samples]], rate: int) -> Iterator[Samples]:
    """Yields the samples of decoded frames at `rate`."""
    for own_rate, run in groupby(frames, lambda frame: frame[0]):
        resampler = soxr.ResampleStream(own_rate, rate, 1) if own_rate != rate else None
        for _, samples in run:
            check_wanted()
            yield resampler.resample_chunk(samples) if resampler else samples
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def decode_frames(field: str, file: bytes, strict: bool = False) -> Iterator[tuple[int, Samples]]:
    """Yields each frame's sample rate and mono samples. Damaged packets are left out, or with `strict` refused."""
    try:
        container = av.open(io.BytesIO(file), "r", options=_FROM_BYTES_ALONE, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(field, "is not a sound or video file that FFmpeg reads, or its header is corrupt") from None
    with container:
        if not container.streams.audio:
            raise invalid(field, "has no sound")
        max_bad = _MAX_BAD_PACKETS
        if strict:
            max_bad = _MAX_TAG_PACKETS if container.format.name == "mp3" else 0
        if strict and container.format.name == "flac":  # By default FFmpeg ignores the frames' checksums.
            container.streams.audio[0].codec_context.options = {"err_detect": "crccheck+explode"}
        bad = 0
        try:
            for packet in container.demux(container.streams.audio[0]):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:  # such as the tags between two MP3 files that were joined
                    bad += 1
                    if bad > max_bad:
                        raise
                    continue
                yield from ((frame.sample_rate, _mono(field, frame)) for frame in frames)
            if bad:
                warn(field, f"{bad} of its packets are damaged or are not sound, and were left out")
        except (av.FFmpegError, OSError, ValueError) as error:
            raise invalid(field, f"is corrupt: {getattr(error, 'strerror', None) or error}") from None


def _mono(field: str, frame: av.AudioFrame) -> Samples:
    if frame.sample_rate not in RATES:
        raise invalid(field, f"has {frame.sample_rate} samples a second, not {RATES[0]} to {RATES[-1]}")
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, frame.layout.nb_channels)
    if values.dtype.kind != "f":
        is_unsigned = values.dtype.kind == "u"
        values = values / 2.0 ** (8 * values.itemsize - 1)
        if is_unsigned:
            values -= 1
    elif not np.isfinite(values).all():
        raise invalid(field, "is corrupt: it has samples that are not numbers")
    return values.clip(-1, 1).astype(np.float32).mean(1)


def at_speed(samples: Samples, rate: int, speed: float) -> Samples:
    return SpeedChanger(rate, speed).push(samples, last=True)


class SpeedChanger:
    """Changes the speed of a stream of samples, and keeps their pitch."""

    def __init__(self, rate: int, speed: float) -> None:
        self._rate = rate
        self._speed = speed
        self._pushed = 0
        self._pulled = 0
        self._ready = np.zeros(0, np.float32)  # filtered, and not yet returned

    def push(self, samples: Samples, last: bool) -> Samples:
        """Returns the samples that are ready. The filter holds some back until more follow, or until the `last`."""
        self._pushed += len(samples)
        if self._speed == 1 or not self._pushed:
            return samples
        if last:
            samples = np.pad(samples, (0, self._rate // 4))  # the filter never outputs its last windows
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
            frame.sample_rate = self._rate
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        parts = [self._ready]
        with suppress(av.EOFError, av.BlockingIOError):
            while True:
                parts.append(self._graph.pull().to_ndarray()[0])
        due, self._ready = np.split(np.concatenate(parts), [round(self._pushed / self._speed) - self._pulled])
        self._pulled += len(due)
        return due

    @cached_property
    def _graph(self) -> av.filter.Graph:
        graph = av.filter.Graph()
        source = graph.add_abuffer(format="flt", sample_rate=self._rate, layout="mono")
        # One atempo filter covers only speeds from 0.5 to 2 without skipping samples, so two are chained.
        tempo_filters = [graph.add("atempo", str(self._speed**0.5)) for _ in range(2)]
        graph.link_nodes(source, *tempo_filters, graph.add("abuffersink")).configure()
        return graph


def to_pcm(samples: Samples) -> bytes:
    if not np.isfinite(samples).all():
        raise RequestError(Code.INTERNAL, "the audio is not finite; try dtype float32")
    return bytes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
