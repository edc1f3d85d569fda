"""Audio from users' files or arrays to the one form that both engines are given."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np

from harness.core.errors import InputError, out_of_memory
from harness.core.secrets import without_credentials
from harness.core.system.files import store
from harness.media.base import Medium

SAMPLE_RATE = 16_000
_MAX_SECONDS = 3600
_BLOCK = 1 << 20
_HEADER = struct.Struct("<4s4x8s4xHHI6xH4sI")


def prepare_audio(source: Path | tuple[np.ndarray, int], folder: Path) -> Path:
    """Write the audio as a mono float WAV at 16 kHz, named by its content."""
    samples, rate = load_audio(source)
    return store(folder, _wav_bytes(resample(samples, rate)), ".wav")


def load_audio(source: Path | tuple[np.ndarray, int]) -> tuple[np.ndarray, int]:
    """Checked mono samples, at the source's own rate."""
    if isinstance(source, tuple):
        label, samples, rate = "The audio array", np.asarray(source[0]), source[1]
        # Libraries disagree on which axis holds the channels, but it is the shorter one.
        if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
            samples = samples.T
    else:
        label = f"Audio {source}"
        samples, rate = _read(Path(source).expanduser())
    if samples.size == 0:
        raise InputError(f"{label} has no samples. Give a recording that is not empty.")
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or not np.isfinite(samples).all():
        raise InputError(f"{label} must hold finite numbers, with one axis for time and one for channels.")
    if not (rate >= 1 and float(rate).is_integer()):
        raise InputError(f"{label} has a sample rate of {rate}. Give a whole number of hertz, such as 16000.")
    _check_length(label, len(samples) / rate)
    if samples.dtype.kind != "f":
        half = 2.0 ** (8 * samples.dtype.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    return samples.mean(axis=1) if samples.ndim == 2 else samples, int(rate)


def resample(samples: np.ndarray, rate: int, new_rate: int = SAMPLE_RATE) -> np.ndarray:
    import soxr

    return samples if rate == new_rate else soxr.resample(np.asarray(samples, np.float32), rate, new_rate)


def read_wav(path: str | Path) -> tuple[np.ndarray, int]:
    """The samples and rate of a file from `prepare_audio`. A worker may have no audio library to do it."""
    data = Path(path).read_bytes()
    if len(data) >= _HEADER.size:
        riff, wave, encoding, channels, rate, bits, chunk, size = _HEADER.unpack_from(data)
        layout = (riff, wave, encoding, channels, bits, chunk, size)
        if layout == (b"RIFF", b"WAVEfmt ", 3, 1, 32, b"data", len(data) - _HEADER.size):
            return np.frombuffer(data, "<f4", offset=_HEADER.size).astype(np.float32), rate
    raise ValueError(f"{path} is not a whole mono float WAV, as prepare_audio writes them.")


def _tone_like(path: str, folder: Path) -> Path:
    samples, rate = read_wav(path)
    return prepare_audio((0.3 * np.sin(np.arange(len(samples)) * 0.2), rate), folder)


def _same_sound(path: str, other_path: str) -> bool:
    """Resamplers differ by a sample in length and near the highest pitch, so that is left out."""
    (one, rate), (other, _) = read_wav(path), read_wav(other_path)
    if abs(len(one) - len(other)) > 1:
        return False
    one, other = (resample(clip[: min(len(one), len(other))], rate, 6000) for clip in (one, other))
    return bool(np.linalg.norm(one - other) <= 0.01 * np.linalg.norm(one))


def _read(path: Path) -> tuple[np.ndarray, int]:
    import soundfile

    try:
        if not path.is_file():
            shown = without_credentials(path)
            raise InputError(f"Audio {shown} does not exist or is not a file. Check its path.")
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            _check_length(f"Audio {path}", sound.frames / sound.samplerate)
            # A block at a time, so that only one channel's worth is ever held.
            samples, end = np.zeros(sound.frames, np.float32), 0
            while len(block := sound.read(min(_BLOCK, len(samples) - end), "float32", always_2d=True)):
                samples[end : (end := end + len(block))] = block.mean(axis=1)
            return samples[:end], sound.samplerate
    except MemoryError:
        raise out_of_memory(f"Audio {path}") from None
    except OSError as error:
        shown = without_credentials(path)
        raise InputError(f"Audio {shown} cannot be read: {error.strerror}. Check its path.") from None
    except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which states no sample rate.
        raise InputError(f"{path} is not audio that can be read. Save it as WAV, FLAC, Ogg or MP3.") from None


def _check_length(label: str, seconds: float) -> None:
    if seconds > _MAX_SECONDS:
        raise InputError(f"{label} is over the limit of one hour, or is damaged. Export a shorter part.")


def _wav_bytes(samples: np.ndarray) -> bytes:
    """Written here because libsndfile puts the time of day into every float WAV."""
    data = np.ascontiguousarray(samples, "<f4")
    ieee_float, channels, width = 3, 1, 4
    form = struct.pack(
        "<IHHIIHH", 16, ieee_float, channels, SAMPLE_RATE, SAMPLE_RATE * width, width, 8 * width
    )
    sizes = [struct.pack("<I", data.nbytes + more) for more in (36, 0)]
    return b"".join([b"RIFF", sizes[0], b"WAVEfmt ", form, b"data", sizes[1], data.data])


AUDIO = Medium(
    name="audio",
    field="audio",
    store=lambda clip, folder, _raw: prepare_audio(clip, folder),
    load=read_wav,
    processor_inputs=lambda clips: {"audio": [samples for samples, _ in clips], "sampling_rate": clips[0][1]},
    altered=_tone_like,
    alike=_same_sound,
)
