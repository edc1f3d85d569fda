"""The images, speech, clip and prompts that ship with the package.

Pillow is imported only when an image is asked for, so that collecting a test which names these stays quick.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from harness.core.case import Picture
from harness.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image

_Prompt = TypeVar("_Prompt")

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, beside it in a checkout.
_FOLDER = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"
_IMAGES = ("stop_sign.jpg", "cherry_blossom.jpg", "page.png", "cat.png", "coffee.png", "rocket.jpg")
_FILES = {Path(file).stem: file for file in _IMAGES}
_CLIPS = ("mary_had_lamb", "winning_call")


@dataclass(frozen=True)
class ImageAsset:
    name: str

    def __post_init__(self) -> None:
        if self.name not in _FILES:
            raise InputError(f"There is no image asset {self.name!r}. Choose from: {', '.join(_FILES)}.")

    @property
    def picture(self) -> Picture:
        return Picture(self.name, _FOLDER / _FILES[self.name])

    @property
    def pil_image(self) -> Image.Image:
        """A new RGB image each time, so that no test can change another's."""
        from harness.media.image import open_picture
        from harness.media.pixels import normalise

        return normalise(open_picture(self.picture))


@dataclass(frozen=True)
class VideoAsset:
    """A drawn clip, under the name that vLLM's tests know."""

    name: str
    num_frames: int = -1
    """So many frames are taken, from the first to the last. -1 is all of them."""

    def __post_init__(self) -> None:
        if self.name != "baby_reading":
            raise InputError(f"There is no video asset {self.name!r}. The only one is baby_reading.")

    @property
    def filename(self) -> str:
        return f"{self.name}.mp4"

    @property
    def video_path(self) -> str:
        return str(_FOLDER / self.filename)

    @property
    def np_ndarrays(self) -> np.ndarray:
        """RGB bytes, by frame, row and column."""
        import numpy as np

        from harness.media.decoding import read_frames

        return np.stack(list(read_frames(self.video_path, self.metadata["frames_indices"])))

    @property
    def pil_images(self) -> list[Image.Image]:
        from PIL import Image

        return [Image.fromarray(frame) for frame in self.np_ndarrays]

    @property
    def metadata(self) -> dict[str, Any]:
        """As in vLLM: the total is of the frames taken, and only a whole clip is to be sampled."""
        from harness.media.decoding import inspect_video
        from harness.media.frames import describe, spread

        facts = inspect_video(self.video_path)
        indices = spread(facts.frames, self.num_frames if self.num_frames > 0 else facts.frames)
        taken = {"total_num_frames": len(indices), "do_sample_frames": len(indices) == facts.frames}
        return describe(indices, facts.frames, facts.fps) | taken


@dataclass(frozen=True)
class AudioAsset:
    """Our synthesised speech, under the names that vLLM's tests know. The second is its later half."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in _CLIPS:
            raise InputError(f"There is no audio asset {self.name!r}. Choose from: {', '.join(_CLIPS)}.")

    @property
    def audio_and_sample_rate(self) -> tuple[np.ndarray, int]:
        from harness.media.audio import load_audio

        samples, rate = load_audio(SPEECH)
        return samples[0 if self.name == _CLIPS[0] else len(samples) // 2 :], rate


_Asset = TypeVar("_Asset", ImageAsset, VideoAsset, AudioAsset)


class _Assets(list[_Asset]):
    def prompts(self, prompts: Mapping[str, _Prompt]) -> list[_Prompt]:
        """The prompt for each asset, in the assets' order."""
        names = [asset.name for asset in self]
        if missing := [name for name in names if name not in prompts]:
            raise InputError(f"No prompt for {', '.join(missing)}. Give one for each of: {', '.join(names)}.")
        return [prompts[name] for name in names]


class ImageTestAssets(_Assets[ImageAsset]):
    """`stop_sign`, then `cherry_blossom`."""

    def __init__(self) -> None:
        super().__init__([ImageAsset("stop_sign"), ImageAsset("cherry_blossom")])


class VideoTestAssets(_Assets[VideoAsset]):
    """`baby_reading` alone."""

    def __init__(self) -> None:
        super().__init__([VideoAsset("baby_reading")])


class AudioTestAssets(_Assets[AudioAsset]):
    """`mary_had_lamb`, then `winning_call`."""

    def __init__(self) -> None:
        super().__init__(map(AudioAsset, _CLIPS))


_ImageAssets = ImageTestAssets

IMAGE_ASSETS = ImageTestAssets()
VIDEO_ASSETS = VideoTestAssets()
AUDIO_ASSETS = AudioTestAssets()
PAGE = ImageAsset("page")
PHOTOS = (ImageAsset("cat"), ImageAsset("coffee"), ImageAsset("rocket"))
SPEECH = _FOLDER / "speech.wav"

SIZE_FACTORS: list[list[float]] = [[], [1.0], [1.0, 1.0, 1.0], [0.25, 0.5, 1.0]]

# Each breaks off mid-sentence: given a finished one and no chat template, an instruct model often just ends.
EXAMPLE_PROMPTS = [
    "A lighthouse keeper had three main duties. The first of them was to",
    "To bake a loaf of bread, start by mixing flour, water and yeast. After that, you",
    "The tide rises and falls twice a day because",
    "Once upon a time, in a village at the foot of a glacier, there lived a",
    'def median(values):\n    """Return the middle value of a list of numbers."""\n    ordered =',
    "The planets, in order of their distance from the Sun, are Mercury,",
    "A train covers 180 km in 2.5 hours. To find its average speed, we",
    "Le matin, au café près de la gare, Zoé commande toujours un",
]
