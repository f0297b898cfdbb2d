"""Writes and reads 16-bit mono WAV files. The standard library cannot write a stream's header, which has no length."""

import io
import struct
import wave

UNKNOWN_SIZE = 0xFFFF_FFFF


def wav_header(rate: int, size: int = UNKNOWN_SIZE) -> bytes:
    # The fields are: chunk size, PCM, channels, sample rate, bytes per second, bytes per sample, bits per sample.
    format_chunk = b"fmt " + struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    header = b"WAVE" + format_chunk + b"data" + struct.pack("<I", size)
    riff_size = min(len(header) + size, UNKNOWN_SIZE)
    return b"RIFF" + struct.pack("<I", riff_size) + header


def wav_file(samples: bytes | bytearray, rate: int) -> bytes:
    return wav_header(rate, len(samples)) + samples


def read_wav(file: bytes) -> tuple[bytes, int]:
    """Returns the samples and the rate of a 16-bit mono file."""
    with wave.open(io.BytesIO(file)) as reader:
        return reader.readframes(reader.getnframes()), reader.getframerate()
