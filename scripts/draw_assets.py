"""Draw stop_sign, cherry_blossom and page into assets/. The same Pillow gives the same files."""

from __future__ import annotations

import math
import random
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

ASSETS = Path(__file__).parent.parent / "assets"
SUPERSAMPLING = 2  # Pillow does not smooth the edges of shapes.

Colour = tuple[int, ...]
Point = tuple[float, float]

PARAGRAPHS = [
    "The ferry to Heron Island leaves from the north pier. The crossing takes forty minutes in calm weather, "
    "and up to an hour when the wind is from the west. Please be at the gate ten minutes before departure.",
    "Bicycles travel free on the lower deck. Dogs are welcome if they stay on a lead. There is no shop on "
    "the island, so bring water, food and a warm coat, and carry your rubbish back with you.",
    "The lighthouse is open from April to September. Its 114 steps lead to a gallery from which, on a clear "
    "day, you can see seals on the outer rocks. The last boat does not wait for late walkers.",
]
TIMETABLE = [
    ("Day", "First boat", "Last boat", "Fare"),
    ("Monday to Friday", "07:15", "18:40", "4.50"),
    ("Saturday", "08:30", "20:10", "6.00"),
    ("Sunday", "09:45", "17:25", "6.00"),
]


class Canvas:
    """Shapes in the final image's coordinates, over a sky."""

    def __init__(self, width: int, height: int, seed: int, top: Colour, bottom: Colour) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        rows = np.linspace(top, bottom, height * SUPERSAMPLING).astype(np.uint8)
        self.image = Image.fromarray(np.repeat(rows[:, None], width * SUPERSAMPLING, axis=1))
        self.draw = ImageDraw.Draw(self.image)

    def vary(self, colour: Colour, spread: int) -> Colour:
        shift = self.random.randint(-spread, spread)
        return tuple(min(255, max(0, part + shift)) for part in colour)

    def scatter(self, count: int, left: float, top: float, right: float, bottom: float) -> list[Point]:
        return [(self.random.uniform(left, right), self.random.uniform(top, bottom)) for _ in range(count)]

    def polygon(self, points: list[Point], colour: Colour) -> None:
        self.draw.polygon([(x * SUPERSAMPLING, y * SUPERSAMPLING) for x, y in points], colour)

    def box(self, x: float, y: float, width: float, height: float, colour: Colour) -> None:
        self.polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], colour)

    def disc(self, centre: Point, radius: float, colour: Colour) -> None:
        x, y = centre
        self.draw.ellipse(
            [v * SUPERSAMPLING for v in (x - radius, y - radius, x + radius, y + radius)], colour
        )

    def line(self, start: Point, end: Point, width: float, colour: Colour) -> None:
        self.draw.line([v * SUPERSAMPLING for v in (*start, *end)], colour, round(width * SUPERSAMPLING))

    def text(self, x: float, y: float, words: str, size: int, colour: Colour, weight: int = 0) -> None:
        font = ImageFont.load_default(size * SUPERSAMPLING)
        place = (x * SUPERSAMPLING, y * SUPERSAMPLING)
        self.draw.text(place, words, colour, font, anchor="mm", stroke_width=weight)

    def blur(self, radius: float) -> None:
        self.image.paste(self.image.filter(ImageFilter.GaussianBlur(radius * SUPERSAMPLING)))

    def finish(self) -> Image.Image:
        """Add grain, so that no area is flat and every resize filter gives other pixels."""
        pixels = np.asarray(self.image.reduce(SUPERSAMPLING))
        grain = np.random.default_rng(self.seed).normal(0, 3, (*pixels.shape[:2], 1))
        return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def step(start: Point, angle: float, length: float) -> Point:
    return start[0] + length * math.cos(angle), start[1] + length * math.sin(angle)


def clouds(canvas: Canvas, centres: list[Point]) -> None:
    for x, y in centres:
        for puff in canvas.scatter(25, x - 110, y - 18, x + 110, y + 18):
            canvas.disc(puff, canvas.random.uniform(14, 34), (245, 247, 251))
    canvas.blur(9)


def house(canvas: Canvas, left: int, top: int, width: int, brick: Colour) -> None:
    ground = 660
    canvas.box(left, top, width, ground - top, (205, 198, 186))
    for row, y in enumerate(range(top, ground, 7)):
        for x in range(left + 8 * (row % 2), left + width - 14, 16):
            canvas.box(x, y, 14, 5, canvas.vary(brick, 18))
    canvas.polygon([(left - 14, top), (left + width / 2, top - 75), (left + width + 14, top)], (72, 70, 80))
    for y in range(top + 28, ground - 80, 95):
        for x in range(left + 26, left + width - 55, 76):
            canvas.box(x - 4, y - 4, 48, 66, (240, 238, 230))
            for pane in range(4):
                canvas.box(x + 21 * (pane % 2), y + 30 * (pane // 2), 18, 27, canvas.vary((70, 100, 130), 25))


def stop_sign() -> Image.Image:
    canvas = Canvas(1200, 900, 1, (70, 135, 215), (235, 242, 250))
    clouds(canvas, [(130, 110), (760, 80), (1060, 190)])
    house(canvas, 10, 400, 260, (176, 140, 96))
    house(canvas, 720, 330, 260, (150, 84, 62))
    canvas.box(1085, 480, 22, 190, (84, 62, 44))
    for _ in range(5000):
        leaf = step((1096, 420), canvas.random.uniform(0, math.tau), 125 * canvas.random.random() ** 0.5)
        canvas.disc(leaf, canvas.random.uniform(2, 5), canvas.vary((62, 118, 52), 35))
    for x in range(0, 1200, 13):
        canvas.polygon([(x, 670), (x, 612), (x + 4, 604), (x + 8, 612), (x + 8, 670)], (244, 242, 235))
    canvas.box(0, 665, 1200, 110, (84, 84, 90))
    for stone in canvas.scatter(14000, 0, 665, 1200, 775):
        canvas.disc(stone, 0.8, canvas.vary((92, 92, 96), 40))
    for x in range(20, 1200, 150):
        canvas.box(x, 714, 85, 7, (238, 205, 70))
    canvas.box(0, 775, 1200, 125, (66, 112, 48))
    for root in canvas.scatter(9000, 0, 785, 1200, 910):
        tip = (root[0] + canvas.random.uniform(-5, 5), root[1] - 16)
        canvas.line(root, tip, 1, canvas.vary((92, 146, 62), 40))

    canvas.box(468, 300, 24, 580, (158, 162, 168))
    for y in range(560, 870, 20):
        canvas.disc((480, y), 3.5, (60, 62, 66))
    for radius, colour in ((262, (150, 150, 155)), (259, (250, 250, 250)), (243, (200, 22, 34))):
        canvas.polygon([step((480, 300), (k + 0.5) * math.tau / 8, radius) for k in range(8)], colour)
    canvas.text(480, 300, "STOP", 160, (252, 252, 252), weight=9)
    for y in (110, 490):
        canvas.disc((480, y), 6, (190, 190, 195))
    canvas.box(395, 556, 170, 54, (200, 22, 34))
    canvas.text(480, 583, "ALL WAY", 34, (252, 252, 252), weight=1)
    return canvas.finish()


def branch(canvas: Canvas, start: Point, angle: float, length: float, width: float) -> list[Point]:
    """Draw a branch with its twigs, and return the places where flowers can grow."""
    places = []
    for _ in range(4):
        angle += canvas.random.uniform(-0.16, 0.16)
        end = step(start, angle, length / 4)
        canvas.line(start, end, width, canvas.vary((72, 48, 42), 8))
        canvas.disc(end, width / 2, (72, 48, 42))
        start, width = end, width * 0.9
        if width < 13:
            places.append(end)
    if width > 2.5:
        for side in (-1, 1):
            turn = side * canvas.random.uniform(0.25, 0.6)
            places += branch(canvas, start, angle + turn, length * 0.74, width * 0.88)
    return places


def flower(canvas: Canvas, centre: Point, radius: float) -> None:
    turn = canvas.random.uniform(0, math.tau)
    pink = canvas.vary((252, 200, 216), 20)
    # Half a petal as angle and reach. The dip at its tip is what marks a cherry.
    half = [(0.62, 0.35), (0.58, 0.62), (0.44, 0.84), (0.28, 0.97), (0.13, 1.0), (0.0, 0.86)]
    outline = half + [(-angle, reach) for angle, reach in reversed(half)]
    for petal in range(5):
        middle = turn + petal * math.tau / 5
        for scale, colour in ((1.06, (222, 130, 164)), (1.0, pink)):
            edge = [step(centre, middle + angle, radius * reach * scale) for angle, reach in outline]
            canvas.polygon([centre, *edge], colour)
    canvas.disc(centre, radius * 0.18, (205, 70, 115))
    for stamen in range(12):
        tip = step(centre, turn + stamen * math.tau / 12, radius * canvas.random.uniform(0.3, 0.5))
        canvas.line(centre, tip, 0.6, (200, 80, 120))
        canvas.disc(tip, radius * 0.045, (240, 196, 70))


def cherry_blossom() -> Image.Image:
    canvas = Canvas(940, 1130, 4, (84, 150, 226), (214, 232, 248))
    clouds(canvas, [(760, 120), (180, 260), (700, 820)])
    for petal in canvas.scatter(2200, -20, 940, 960, 1140):
        canvas.disc(petal, canvas.random.uniform(5, 16), canvas.vary((238, 180, 202), 22))
    canvas.blur(3)
    places = branch(canvas, (-20, 1010), -0.72, 370, 42) + branch(canvas, (960, 150), 2.95, 230, 15)
    for x, y in places:
        for centre in canvas.scatter(2, x - 30, y - 30, x + 30, y + 30):
            flower(canvas, centre, canvas.random.uniform(13, 30))
    for centre in canvas.random.sample(places, 12):
        flower(canvas, centre, canvas.random.uniform(44, 62))
    return canvas.finish()


def page() -> Image.Image:
    image = Image.new("L", (850, 1100), 255)
    draw = ImageDraw.Draw(image)
    body = ImageFont.load_default(22)
    draw.text((80, 80), "Heron Island Ferry", 0, ImageFont.load_default(46))
    draw.line((80, 148, 770, 148), 0, 2)
    y = 180
    for paragraph in PARAGRAPHS:
        for line in textwrap.wrap(paragraph, 66):
            draw.text((80, y), line, 0, body)
            y += 33
        y += 24
    for row in TIMETABLE:
        for x, cell in zip((90, 340, 510, 680), row, strict=True):
            draw.text((x, y + 22), cell, 0, body)
        y += 52
        draw.line((80, y + 8, 770, y + 8), 110)
    draw.text((425, 1030), "Notice 27, page 1 of 1", 60, ImageFont.load_default(14), anchor="mm")
    return image


if __name__ == "__main__":
    stop_sign().save(ASSETS / "stop_sign.jpg", quality=88, optimize=True)
    cherry_blossom().save(ASSETS / "cherry_blossom.jpg", quality=88, optimize=True)
    page().save(ASSETS / "page.png", optimize=True)
