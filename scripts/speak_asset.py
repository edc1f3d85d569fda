"""Make assets/speech.wav. Needs the espeak-ng program."""

import subprocess
import tempfile
from pathlib import Path

import soundfile

from harness.cases.assets import SPEECH
from harness.media.audio import SAMPLE_RATE, load_audio, resample

SENTENCE = "The morning train leaves the station at seven, and it reaches the city just before noon."

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spoken = Path(folder) / "spoken.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "145", "-w", spoken, SENTENCE], check=True)
        samples = resample(*load_audio(spoken))
    soundfile.write(SPEECH, 0.9 * samples / abs(samples).max(), SAMPLE_RATE, "PCM_16")
