"""Video files, frames and cases, with no engine."""

import base64
import json
import tracemalloc

import av
import clips
import numpy as np
import pytest
from PIL import Image

from harness.cases.assets import IMAGE_ASSETS, VIDEO_ASSETS, VideoAsset
from harness.cases.files.case_files import read_cases
from harness.checking.plan import make_plan
from harness.core.case import VIDEO_MARK
from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.system import extras
from harness.kinds.generate.videos import has_uneven_batch
from harness.media import MEDIA, decoding, frames
from harness.media.decoding import inspect_video, read_frames

CLIP, VIDEO = VIDEO_ASSETS[0], MEDIA["video"]
TEMPLATE = "{% for part in messages[0].content %}{{ part.type == 'video' }}{% endfor %}"


@pytest.fixture
def plan(tmp_path):
    def make(config=None, template=TEMPLATE, **options):
        model = tmp_path / "model"
        model.mkdir(exist_ok=True)
        config = config or {"model_type": "some_vl", "vision_config": {}, "video_token_id": 7}
        (model / "config.json").write_text(json.dumps(config))
        (model / "chat_template.jinja").write_text(template)
        return make_plan(Options(model, inputs_only=True, **options), tmp_path / "spool")

    return make


@pytest.fixture
def read(tmp_path):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).symlink_to(CLIP.video_path)

    def cases(row):
        (tmp_path / "cases.jsonl").write_text(json.dumps(row))
        return read_cases(tmp_path / "cases.jsonl")

    return cases


def test_the_asset_has_the_shape_of_vllms():
    some = VideoAsset("baby_reading", num_frames=3)
    assert CLIP.np_ndarrays.shape == (48, 480, 640, 3)
    assert len({frame.tobytes() for frame in CLIP.np_ndarrays}) == 48
    assert np.array_equal(np.stack(some.pil_images), CLIP.np_ndarrays[[0, 23, 47]])
    assert (some.metadata["frames_indices"], some.metadata["do_sample_frames"]) == ([0, 23, 47], False)
    assert VIDEO_ASSETS.prompts({"baby_reading": "Why?"}) == ["Why?"]


def test_frames_are_kept_exactly_in_the_form_that_they_came_in(tmp_path):
    array = np.random.default_rng(0).random((3, 5, 4, 3), np.float32)
    images = [Image.new("RGB", (4, 5), "red"), Image.new("L", (2, 2), 9)]
    stored = [VIDEO.store(video, tmp_path, False) for video in (array, images, (array, {"fps": np.int64(2)}))]
    same, pictures, (paired, metadata) = (VIDEO.load(str(path)) for path in stored)
    assert same.tobytes() == paired.tobytes() == array.tobytes()
    assert (pictures, metadata) == (images, {"fps": 2})
    assert all(VIDEO.thumbnail(str(path)).startswith("data:image/") for path in stored)


@pytest.mark.parametrize(
    "video", [[], 5, ["a"], np.zeros((4, 4, 3)), np.zeros((0, 4, 4, 3)), np.ones((2,) * 4)]
)
def test_what_is_no_frames_is_refused(video, tmp_path):
    with pytest.raises(InputError, match="A video"):
        VIDEO.store(video, tmp_path, False)


@pytest.mark.parametrize("name", clips.KINDS)
def test_each_kind_of_file_is_read_as_a_viewer_shows_it(name, tmp_path):
    kind = {**clips.KINDS[name], "count": min(8, clips.KINDS[name].get("count", 8))}
    path = clips.write_clip(tmp_path / name, **kind)
    facts, [last] = inspect_video(path), read_frames(path, [kind["count"] - 1])
    assert facts.frames == kind["count"]
    assert ("variable frame rate" in facts.quirks, "sound" in facts.quirks) == (
        "varying" in kind,
        "sound" in kind,
    )
    expected = clips.small_frames()[kind["count"] - 1].resize(kind.get("size", (128, 96)))
    expected = expected.rotate(kind.get("rotation", 0), expand=True)
    assert (facts.width, facts.height) == expected.size
    assert np.abs(last - np.asarray(expected, int)).mean() < (24 if name.endswith("gif") else 6)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.webm", {"codec": "libvpx-vp9"}), ("a.avi", {})],
)
def test_a_truncated_file_is_refused(name, options, tmp_path):
    path = clips.write_clip(tmp_path / name, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="truncated"):
        inspect_video(path)


def test_what_is_no_video_is_refused(tmp_path):
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        clips.write_sound(container, 1)
    (tmp_path / "a.mp4").symlink_to(CLIP.video_path)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "empty.mp4").touch()
    for name, message in {
        "sound.mp4": "no video stream",
        "list.mp4": "not a video",
        "empty.mp4": "not a video",
        IMAGE_ASSETS[0].picture.source: "not a video",
        "gone.mp4": "does not exist",
        ".": "not a file",
    }.items():
        with pytest.raises(InputError, match=message):
            inspect_video(tmp_path / name)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_SECONDS", "MAX_FRAMES", "MAX_FRAME_PIXELS"])
def test_each_limit_holds(limit, tmp_path, monkeypatch):
    path = clips.write_clip(tmp_path / "a.mp4")
    monkeypatch.setattr(decoding, limit, 2)
    with pytest.raises(InputError, match="over the limit"):
        inspect_video(path)


def test_a_file_too_large_to_sample_still_gives_a_few_frames_in_little_memory(plan, tmp_path, monkeypatch):
    path, whole = clips.write_clip(tmp_path / "a.mp4", count=1000), 1000 * 128 * 96 * 3
    monkeypatch.setattr(frames, "MAX_FRAME_BYTES", whole // 20)
    with pytest.raises(InputError, match="--frame-counts"):
        plan(videos=path)
    assert plan({"model_type": "llava_onevision", "vision_config": {}}, videos=path).jobs
    tracemalloc.start()
    try:
        [job] = plan(videos=path, frame_counts=[4]).jobs
        assert tracemalloc.get_traced_memory()[1] < whole / 8
    finally:
        tracemalloc.stop()
    assert VIDEO.load(job.request.videos[0])[1]["frames_indices"] == [0, 333, 666, 999]


def test_a_missing_pyav_is_named(plan, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install av"):
        plan(videos=CLIP)


def test_sweeps_give_the_same_frames_to_both_and_leave_a_whole_file_alone(plan):
    small, whole = plan(videos=CLIP, size_factors=[0.5, 1]).jobs
    assert (small.name, whole.name) == ("baby_reading, 4 frames x0.5", "baby_reading x1")
    assert VIDEO.load(small.request.videos[0])[0].shape == (4, 240, 320, 3)
    assert whole.request.videos[0].endswith(".mp4")
    counts = [
        len(VIDEO.load(job.request.videos[0])[0])
        for job in plan(frame_counts=[1, 5, 99], size_factors=[0.1]).jobs
    ]
    assert counts == [1, 5, 48]


def test_onevisions_videos_share_a_batch_even_where_that_crashes_vllm(plan):
    for counts in ([4], [2, 4]):
        config = {"model_type": "llava_onevision", "vision_config": {}}
        made = plan(config, frame_counts=counts, size_factors=[0.1, 0.2])
        assert {job.schedule for job in made.jobs} == {"batch"}
        assert has_uneven_batch(made.jobs, made.family) == (len(counts) > 1)


def test_one_videos_frames_may_stand_for_the_list(plan):
    for video in (CLIP.pil_images[:3], (CLIP.np_ndarrays[:3], {"fps": 2}), CLIP.np_ndarrays[:3]):
        [job] = plan(videos=video).jobs
        assert frames.count_frames(job.request.videos[0]) == 3


def test_no_prompt_is_lost_beside_a_video(plan, tmp_path):
    (tmp_path / "cases.jsonl").write_text('"Hi"')
    assert "--frame-counts was set aside" in str(plan(frame_counts=[2], cases=tmp_path / "cases.jsonl").notes)
    for options in ({"videos": CLIP}, {"frame_counts": [2]}):
        jobs = plan(prompts=["One <video>?", "Two"], **options).jobs
        assert [job.prompt for job in jobs] == ["One <video>?", "<video>Two"]
        assert [part["type"] for part in jobs[0].request.messages[0]["content"]] == ["text", "video", "text"]


def test_only_the_larger_suites_have_video_and_it_comes_last(plan):
    assert not any(job.request.videos for job in plan().jobs)
    with_video = [bool(job.request.videos) for job in plan(suite="edge").jobs]
    assert with_video[-1]
    assert with_video == sorted(with_video)


def test_a_model_that_cannot_take_video_is_named_before_it_loads(plan, tmp_path):
    with pytest.raises(InputError, match="takes none"):
        plan({"model_type": "llama"}, videos=CLIP)
    with pytest.raises(InputError, match="no place for one"):
        plan(template=TEMPLATE.replace("video", "image"), videos=CLIP)
    # As SmolVLM2 is published: only its image processor's config speaks of video.
    (tmp_path / "model" / "preprocessor_config.json").write_text('{"video_sampling": {"fps": 1}}')
    with pytest.raises(InputError, match="vLLM takes no video"):
        plan({"model_type": "smolvlm", "vision_config": {}}, TEMPLATE.replace("video", "image"), videos=CLIP)


def user(*parts):
    return {"role": "user", "content": list(parts)}


B = {"type": "video_url", "video_url": {"url": "b.mp4"}}


@pytest.mark.parametrize(
    ("row", "text", "names"),
    [
        ({"video": "a.mp4"}, "*", "a"),
        ({"prompt": "Is <video> HTML?"}, "Is <video> HTML?", ""),
        ({"prompt": "<video> or <video>?", "videos": ["b.mp4", "a.mp4"]}, "* or *?", "ba"),
        ({"prompt": "Both", "video": "a.mp4;b.mp4"}, "**Both", "ab"),
        ({"messages": [user("See", B)]}, "See*", "b"),
        ({"messages": [user("See", B)], "video": "a.mp4"}, "*See*", "ab"),
        ({"messages": [user(B, "and <video>")], "video": "a.mp4"}, "*and *", "ba"),
        (
            {"messages": [user({"type": "video"}, {"type": "video", "path": "b.mp4"})], "video": "a.mp4"},
            "**",
            "ab",
        ),
    ],
)
def test_a_rows_videos_take_their_marks_in_order(read, row, text, names):
    [case] = read(row)
    assert case.turns[0].text == text.replace("*", VIDEO_MARK)
    assert "".join(clip.name for clip in case.videos) == names


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<video><video>", "video": "a.mp4"}, "2 <video> marks for 1 video"),
        ({"messages": [user({"type": "video"})]}, "1 <video> mark for 0 videos"),
        ({"video": "https://example.invalid/a.mp4"}, "never fetched"),
        ({"video": "cases.jsonl"}, "not a video"),
        ({"prompt": "Hi", "clip": "a.webm"}, "names a media file"),
        ({"messages": [user({"type": "image", "video": "a.mp4"})]}, "another kind of file"),
        ({"prompt_token_ids": [1], "video": "a.mp4"}, "Token ids cannot"),
    ],
)
def test_a_bad_row_is_refused(read, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(row)


def test_a_data_url_is_the_same_video_as_its_file(plan, tmp_path):
    with open(CLIP.video_path, "rb") as file:
        row = {"video": "data:video/mp4;base64," + base64.b64encode(file.read()).decode()}
    (tmp_path / "cases.jsonl").write_text(json.dumps(row))
    named, inline = plan(videos=CLIP, cases=tmp_path / "cases.jsonl", frame_counts=[2]).jobs
    assert named.request.videos == inline.request.videos
