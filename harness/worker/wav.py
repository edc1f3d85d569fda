"""Reads the WAV files that `prepare_audio` writes, in an environment that may have no audio library."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

_HEADER = struct.Struct("<4s4x8s4xHHI6xH4sI")


def read_wav(path: str | Path) -> tuple[np.ndarray, int]:
    """The float32 samples and their rate."""
    data = Path(path).read_bytes()
    if len(data) >= _HEADER.size:
        riff, wave, encoding, channels, rate, bits, chunk, size = _HEADER.unpack_from(data)
        layout = (riff, wave, encoding, channels, bits, chunk, size)
        if layout == (b"RIFF", b"WAVEfmt ", 3, 1, 32, b"data", len(data) - _HEADER.size):
            return np.frombuffer(data, "<f4", offset=_HEADER.size).astype(np.float32), rate
    raise ValueError(f"{path} is not a whole mono float WAV, as prepare_audio writes them.")
