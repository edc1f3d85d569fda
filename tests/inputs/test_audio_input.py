import numpy as np
import pytest
import soundfile

from harness.core.errors import InputError
from harness.media.audio import prepare_audio, read_wav


def tone(hertz, rate):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 48000])
def test_resampling_keeps_a_tone(tmp_path, rate):
    samples, new_rate = read_wav(prepare_audio((tone(1000, rate), rate), tmp_path))
    assert (new_rate, samples.dtype) == (16000, np.float32)
    np.testing.assert_allclose(samples[500:-500], tone(1000, 16000)[500:-500], atol=1e-4)


def test_what_is_too_high_is_removed_and_not_folded_down(tmp_path):
    samples, _ = read_wav(prepare_audio((tone(9000, 44100), 44100), tmp_path))
    assert abs(samples[500:-500]).max() < 1e-4


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_stereo_files_become_a_mono_wav(tmp_path, suffix):
    source = tmp_path / f"a.{suffix}"
    soundfile.write(source, np.stack([tone(440, 44100), np.zeros(44100)], axis=1), 44100)
    path = prepare_audio(source, tmp_path)
    samples, rate = soundfile.read(path, dtype="float32")
    np.testing.assert_array_equal(samples, read_wav(path)[0])
    np.testing.assert_allclose(samples[500:-500], tone(440, rate)[500:-500] / 2, atol=0.02)


def test_equal_sound_gets_one_name(tmp_path):
    whole = (tone(440, 16000) * 32768).astype(np.int16)
    forms = [whole, whole / 32768, np.stack([whole, whole]), np.stack([whole, whole], axis=1)]
    assert len({prepare_audio((form, 16000), tmp_path) for form in forms}) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone.wav", "does not exist"), ("text.wav", "not audio"), ("empty.wav", "no samples")],
)
def test_bad_files_are_refused(tmp_path, name, message):
    (tmp_path / "text.wav").write_text("hello")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    with pytest.raises(InputError, match=message):
        prepare_audio(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [([np.nan], 16000, "finite"), ([0.0], 0, "rate"), ([0.0] * 4000, 1, "hour")],
)
def test_bad_arrays_are_refused(tmp_path, samples, rate, message):
    with pytest.raises(InputError, match=message):
        prepare_audio((np.array(samples), rate), tmp_path)


def test_the_worker_refuses_a_cut_file(tmp_path):
    path = prepare_audio((tone(440, 16000), 16000), tmp_path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="not a whole"):
        read_wav(path)
