"""Draws assets/baby_reading.mp4: a baby turns the pages of a book while a ball rolls past.

No two frames are alike, and each shows its number. It is coded in RGB, so that all decoders give the same
pixels.
"""

from __future__ import annotations

import math
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, FRAMES, FPS = 256, 192, 48, 16
FINE, SIZE = 5, (640, 480)
"""It is drawn `FINE` times as large as its coordinates, and scaled down to `SIZE` for smooth edges."""
SKIN, PAGES = "#f2c29b", ("#e5484d", "#3e8ed0", "#46a758", "#f5a623")


def draw(number: int) -> Image.Image:
    image = Image.new("RGB", (WIDTH * FINE, HEIGHT * FINE), "#cfe6f2")
    pen, time = ImageDraw.Draw(image), number / FRAMES

    def oval(x: float, y: float, across: float, down: float, colour: str) -> None:
        pen.ellipse([FINE * v for v in (x - across, y - down, x + across, y + down)], colour)

    def shape(colour: str, *corners: tuple[float, float]) -> None:
        pen.polygon([(FINE * x, FINE * y) for x, y in corners], colour, "#4a3b30")

    shape("#c89b6a", (-1, 135), (WIDTH, 135), (WIDTH, HEIGHT), (-1, HEIGHT))
    shape("#7fb8e6", (186, 18), (242, 18), (242, 76), (186, 76))
    oval(198 + 32 * time, 62 - 30 * time, 8, 8, "#ffd84d")

    turned, part = divmod(3 * time, 1)
    head = 116 + 7 * math.cos(math.pi * part)
    oval(116, 118, 34, 40, "#f7e27a")
    for side in (-1, 1):
        oval(116 + 36 * side, 156, 15, 9, SKIN)
        oval(head + 27 * side, 60, 5, 7, SKIN)
    oval(head, 56, 27, 28, SKIN)
    oval(head, 30, 9, 4, "#7a4b22")
    oval(head, 73, 5, 2 + 2 * abs(math.sin(9 * time)), "#c4504f")
    for side in (-1, 1):
        oval(head + 10 * side, 58, 3, 3, "#2b2118")
        oval(head + 18 * side, 68, 4, 3, "#f09a8f")
        shape("#fffdf5", (116, 112), (116 + 44 * side, 104), (116 + 44 * side, 142), (116, 150))
        oval(116 + 22 * side, 127, 10, 10, PAGES[int(turned) + (side > 0)])
    edge, lift = 116 + 44 * math.cos(math.pi * part), 16 * math.sin(math.pi * part)
    shape("#f1ecdc", (116, 112), (edge, 104 - lift), (edge, 142 - lift), (116, 150))
    oval(edge, 122 - lift, 6, 6, SKIN)

    oval(14 + 228 * time, 176 - 14 * abs(math.sin(11 * time)), 11, 11, "#d6336c")
    pen.text((6 * FINE, 4 * FINE), str(number), "#1d3557", ImageFont.load_default(20 * FINE))
    return image.resize(SIZE, Image.Resampling.LANCZOS)


def main() -> None:
    with av.open(Path(__file__).parent.parent / "assets" / "baby_reading.mp4", "w") as container:
        stream = container.add_stream("libx264rgb", FPS, {"crf": "28", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = *SIZE, "rgb24"
        for number in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_image(draw(number))))
        container.mux(stream.encode())


if __name__ == "__main__":
    main()
