"""Video files of the kinds that people have, written with PyAV."""

from fractions import Fraction
from functools import cache

import av
import numpy as np

from harness.cases.assets import VIDEO_ASSETS

KINDS = {
    "plain.mp4": {},
    "hd-colours.mp4": {"bt709": True},
    "phone.mov": {"rotation": -90, "sound": True},
    "varying.mp4": {"varying": True},
    "varying.webm": {"codec": "libvpx-vp9", "varying": True},
    "web.webm": {"codec": "libvpx-vp9"},
    "odd.mp4": {"size": (161, 97), "pixels": "yuv444p"},
    "odd.webm": {"size": (161, 97), "codec": "libvpx-vp9"},
    "one-frame.mp4": {"count": 1},
    "three-frames.mp4": {"count": 3},
    "animation.gif": {"codec": "gif", "pixels": "rgb8", "fps": 10},
    "ten-bits.mp4": {"pixels": "yuv420p10le"},
    "ntsc.mkv": {"fps": Fraction(30000, 1001), "count": 100, "sound": True},
    "old.avi": {"codec": "mpeg4"},
    "broadcast.ts": {"fps": 25},
}


@cache
def small_frames():
    return [image.reduce(4) for image in VIDEO_ASSETS[0].pil_images]


def write_clip(
    path,
    count=40,
    size=(128, 96),
    fps=12,
    codec="libx264",
    pixels="yuv420p",
    rotation=0,
    varying=False,
    sound=False,
    bt709=False,
    **muxing,
):
    """The built-in clip, repeated as needed. If `varying`, the second half is at a third of the rate."""
    frames = [image.resize(size) for image in small_frames()[:count]]
    with av.open(str(path), "w", container_options=muxing) as container:
        stream = container.add_stream(codec, fps, {"preset": "veryfast", "cpu-used": "8"})
        (stream.width, stream.height), stream.pix_fmt = size, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        if bt709:
            stream.codec_context.colorspace = stream.codec_context.color_primaries = 1
        if sound:
            write_sound(container, float(count / fps))
        for number in range(count):
            frame = av.VideoFrame.from_image(frames[number % len(frames)])
            frame = frame.reformat(format=pixels, dst_colorspace="itu709" if bt709 else None)
            frame.pts, frame.time_base = number + 2 * max(0, number - count // 2) * varying, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(container, seconds):
    stream = container.add_stream("aac", 16000, layout="mono")
    tone = np.sin(np.arange(int(16000 * seconds), dtype=np.float32) / 9)[None] / 4
    frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
    frame.sample_rate, frame.pts = 16000, 0
    container.mux([*stream.encode(frame), *stream.encode()])
