"""The recipes, against figures from their authors' code and against worked examples."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness.core.errors import InputError
from harness.families import chameleon, qwen2_vl
from harness.families.llava import recipe as llava
from harness.families.llava import recipe_text as llava_text
from harness.families.openvla import family as prismatic
from harness.families.shared import edges

FIGURES = Path(__file__).parents[1] / "data" / "figures.jsonl"
ROWS = [json.loads(line) for line in FIGURES.read_text().splitlines()]
BACKBONES = [
    prismatic.Backbone(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    prismatic.Backbone(224, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
]


def pattern(size, alpha=False):
    x, y = np.meshgrid(np.arange(size[0]), np.arange(size[1]))
    channels = [7 * x + 3 * y, x * y, x ^ y, x + 2 * y][: 4 if alpha else 3]
    return Image.fromarray((np.stack(channels, axis=-1) % 256).astype(np.uint8))


def run(row):
    image = pattern(row["size"], alpha=row["mode"] == "rgba")
    if row["recipe"] == "llava":
        return llava.prepare(image, llava.Tower(), row["mode"], row["grid"], crop_size=672, split_size=336)
    if row["recipe"] == "prismatic":
        return prismatic.prepare(image, BACKBONES, row["mode"])
    return chameleon.prepare(image)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "{recipe}-{mode}-{size[0]}x{size[1]}".format(**row))
def test_the_authors_figures_are_reproduced(row):
    pixels = run(row)
    assert list(pixels.shape) == row["shape"]
    assert pixels.dtype == np.float32
    values = pixels.astype(np.float64).ravel()
    probes = [values[index * 1000003 % values.size] for index in range(1, 9)]
    expected = [row["mean"], row["std"], *row["probes"]]
    assert [values.mean(), values.std(), *probes] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("grid", ["(1x1),...,(2x2)", "[[10, 10], [10, 20], [20, 10], [20, 20]]"])
def test_a_grid_may_be_text_and_its_width_varies_slowest(grid):
    assert llava.parse_grid(grid, 10) == [(10, 10), (10, 20), (20, 10), (20, 20)]


def test_a_canvas_is_chosen_by_pixels_kept_then_waste_then_order():
    assert llava.choose_canvas((30, 10), [(10, 10), (30, 10)]) == (30, 10)
    assert llava.choose_canvas((10, 10), [(20, 20), (10, 10)]) == (10, 10)
    assert llava.choose_canvas((10, 10), [(20, 10), (10, 20)]) == (20, 10)


def test_anyres_max_cuts_as_anyres_and_pools_only_well_above_its_limit():
    image, tower = pattern((50, 30)), llava.Tower(side=16)
    tiles = [llava.prepare(image, tower, mode, "(1x1),...,(3x3)") for mode in ("anyres", "anyres_max_2")]
    assert np.array_equal(*tiles)
    assert llava.pooled((26, 26), 8, "anyres_max_9") == (26, 26)
    assert llava.pooled((48, 48), 8, "anyres_max_9") == (24, 24)
    assert llava.pooled((48, 48), 8, "anyres") == (48, 48)


def test_overlapping_tiles_are_centred():
    image = pattern((23, 12))
    boxes = [(left, 1, left + 10, 11) for left in (1, 6, 11)]
    assert llava.cut(image, 10, overlap=0.5) == [image.crop(box) for box in boxes]


@pytest.mark.parametrize(
    ("size", "canvas", "content"),
    [((44, 20), (40, 20), (0, 1, 40, 19)), ((19, 20), (20, 20), (0, 0, 19, 20)), ((70, 70), (80, 80), None)],
)
def test_padding_takes_the_nearest_ratio_then_the_nearest_size(size, canvas, content):
    padded = llava.pad_to_aspect(Image.new("RGB", size, "white"), [20, 40, 80])
    assert padded.size == canvas
    assert padded.getbbox() == (content or (0, 0, *canvas))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda image: llava.prepare(image, llava.Tower(), "tiled"), "tiled"),
        (lambda image: llava.prepare(image, llava.Tower(), "anyres", "3 by 3"), "3 by 3"),
        (lambda image: llava.prepare(image, llava.Tower(), "anyres", []), "not a grid"),
        (lambda image: llava.prepare(image, llava.Tower(), "highres", "(1x1)"), "336,672"),
        (lambda image: llava.cut(image, 4, overlap=1), "overlap"),
        (lambda image: prismatic.prepare(image, BACKBONES, "stretch"), "stretch"),
    ],
)
def test_bad_settings_are_named(call, named):
    with pytest.raises(InputError, match=named):
        call(pattern((8, 8)))


def with_bos(text):
    return [1, *text.encode()]


def test_a_prompt_keeps_only_its_first_bos():
    assert llava_text.prompt_ids("a<image>b<image>", with_bos, 1) == [1, 97, -200, 98, -200]
    assert llava_text.prompt_ids("<image>b", with_bos, 1) == [1, -200, 98]
    assert llava_text.prompt_ids("<image>b", lambda text: list(text.encode()), None) == [-200, 98]


@pytest.mark.parametrize(
    ("output", "stops"),
    [([*b"a##"], True), ([*b"a#"], False), ([*b"a", 300], True), ([300, *b"abc"], False), ([], False)],
)
def test_a_keyword_stops_by_its_ids_or_by_its_text_in_the_last_tokens(output, stops):
    def decode(ids):
        return "".join("x##y" if token == 300 else chr(token) for token in ids)

    assert llava_text.should_stop(output, ["##"], with_bos, decode, 1) is stops


@pytest.mark.parametrize(
    ("size", "grid"),
    [((640, 480), (1, 34, 46)), ((70, 98), (1, 8, 4)), ((10, 10), (1, 4, 4)), ((4000, 2000), (1, 50, 100))],
)
def test_qwen2_vl_grids(size, grid):
    assert qwen2_vl.Patcher().grid(size) == grid


@settings(derandomize=True, deadline=None)
@given(st.integers(30, 5000), st.integers(30, 5000))
def test_a_qwen2_vl_grid_is_whole_cells_within_the_limits(width, height):
    patcher = qwen2_vl.Patcher()
    _, rows, columns = patcher.grid((width, height))
    assert rows % 2 == columns % 2 == 0
    assert patcher.min_pixels <= rows * columns * 14 * 14 <= patcher.max_pixels


def sample(*values):
    speakers = ["human", "gpt"] * len(values)
    return {"conversations": [{"from": a, "value": b} for a, b in zip(speakers, values, strict=False)]}


def test_qwen2_vl_marks_take_images_in_order_and_only_in_human_turns():
    messages = qwen2_vl.expand(sample("<image>a", "an <image> tag", "b<image>"), [2, 1])
    pad = qwen2_vl.IMAGE_PAD
    assert [message["content"] for message in messages] == [f"{pad}{pad}a", "an <image> tag", f"b{pad}"]
    assert [message["role"] for message in messages] == ["user", "assistant", "user"]
    with pytest.raises(InputError, match="1 <image> for 2 images"):
        qwen2_vl.expand(sample("<image>"), [2, 1])


def test_a_qwen2_vl_sample_has_one_image_or_several():
    samples = [{"image": "a"}, {"images": ["a", "b"]}, {}]
    assert [qwen2_vl.image_paths(item) for item in samples] == [["a"], ["a", "b"], []]


def test_qwen2_vl_labels_only_the_answers():
    def render(messages, add_generation_prompt):
        body = "".join(f"{message['role'][0].upper()}:{message['content']};" for message in messages)
        return "S:hi;" + body + "A:" * add_generation_prompt

    messages = qwen2_vl.expand(sample("q", "yes", "r", "no", "s"), [])
    ids, labels = qwen2_vl.label(messages, render, lambda text: list(text.encode()))
    assert bytes(ids).decode() == "S:hi;U:q;A:yes;U:r;A:no;U:s;A:"
    shown = "".join("." if token == -100 else chr(token) for token in labels)
    assert shown == "...........yes;......no;......"


def test_edges_lie_on_either_side_of_a_change():
    found = edges.changes(lambda size: size[0] // 10, edges.widening(5, 7), most=2)
    assert found == [(9, 7), (10, 7), (19, 7), (20, 7)]
