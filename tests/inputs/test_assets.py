import subprocess
import sys

import pytest
import soundfile

from harness.cases.assets import IMAGE_ASSETS, PAGE, PHOTOS, SPEECH, ImageAsset
from harness.core.errors import InputError


@pytest.mark.parametrize("asset", [*IMAGE_ASSETS, PAGE, *PHOTOS], ids=lambda asset: asset.name)
def test_each_image_is_fresh_rgb_and_credited(asset):
    image = asset.pil_image
    assert image.mode == "RGB"
    assert image.width != image.height
    image.paste("black", (0, 0, *image.size))
    assert asset.pil_image.getbbox()
    assert asset.picture.source.name in (SPEECH.parent / "CREDITS.md").read_text()


def test_prompts_follow_the_assets_order():
    assert IMAGE_ASSETS.prompts({"cherry_blossom": "b", "stop_sign": "a"}) == ["a", "b"]


def test_wrong_names_are_refused():
    with pytest.raises(InputError, match="No prompt for cherry_blossom"):
        IMAGE_ASSETS.prompts({"stop_sign": "a"})
    with pytest.raises(InputError, match="Choose from: stop_sign"):
        ImageAsset("stop")


def test_speech_is_six_seconds_of_mono_at_16_khz():
    info = soundfile.info(SPEECH)
    assert (info.channels, info.samplerate, round(info.duration)) == (1, 16000, 6)


def test_importing_the_assets_loads_no_array_library():
    code = "import sys, harness.cases.assets; print({'PIL', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
