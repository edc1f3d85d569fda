"""Users' own images and case files, through real engines."""

import json

import pytest
from PIL import Image

import harness
from benchmarks.edits import set_config
from benchmarks.patches import change_text
from harness import IMAGE_ASSETS


@pytest.fixture
def sign(tmp_path):
    IMAGE_ASSETS[0].pil_image.resize((150, 100)).save(tmp_path / "sign.png")
    return tmp_path / "sign.png"


def test_raw_images_show_what_decoding_once_hides(llava, sign, tmp_path):
    clear = Image.open(sign).convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(clear.size))
    clear.save(tmp_path / "clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(sign).save(tmp_path / "turned.jpg", exif=exif)
    images = [tmp_path / "clear.png", tmp_path / "turned.jpg"]

    result = harness.check(llava, images=images)
    assert result, result
    assert "EXIF orientation and transparency" in " ".join(result.notes)

    raw = harness.check(llava, images=images, raw_images=True)
    assert [case.stage for case in raw.cases] == ["pixels", "pixels"]
    assert "Transparency: " in str(raw)
    assert "EXIF orientation: " in str(raw)


def test_a_case_file_with_answers_turns_and_stop_strings(find_model, sign, tmp_path):
    turns = [
        ("human", "<image>What is it?"),
        ("gpt", "A sign."),
        ("human", "<image>And this?"),
        ("gpt", "The same."),
    ]
    rows = [
        {
            "id": "chat",
            "images": [sign.name] * 2,
            "conversations": [{"from": a, "value": b} for a, b in turns],
        },
        {"id": "stops", "prompt": "Go on.", "stop": list("etaoinsrhld0123456789")},
    ]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = harness.check(find_model("tiny qwen2-vl"), cases=tmp_path / "cases.jsonl")
    assert result, result
    first, second, stops, generated = result.cases
    assert (generated.name, len(generated.images), result.stages["sampling"].checked) == ("chat", 2, 2)
    assert "".join(result.tokens[token] for token in first.token_ids) == "A sign.<|im_end|>\n"
    assert (len(first.images), len(second.images)) == (1, 2)
    assert len(stops.token_ids) < 32


def test_an_input_that_both_sides_refuse_is_agreement_but_not_a_pass_alone(find_model, sign):
    model, sliver = find_model("tiny qwen2-vl"), Image.new("RGB", (1000, 4))
    result = harness.check(model, images=[sliver, sign])
    assert result, result
    assert result.cases[0].note.startswith("Both sides refuse")
    assert harness.check(model, images=[sliver]).verdict == "error"


def test_an_input_that_one_side_refuses_is_a_finding(llava, sign):
    result = harness.check(llava, images=[sign], engine_args={"limit_mm_per_prompt": {"image": 0}})
    assert result.stage == "prompt"
    assert "the candidate refuses this input" in str(result)


def test_the_context_grows_to_fit_a_case(llava, broken, sign, tmp_path):
    model = broken(llava, set_config(max_position_embeddings=16384))
    (tmp_path / "cases.json").write_text(json.dumps([{"prompt": "Count them.", "images": [sign.name] * 66}]))
    result = harness.check(model, cases=tmp_path / "cases.json", max_tokens=8)
    assert result, result


def test_a_users_sanitizer_is_applied_to_both_sides(llama):
    seen = []
    with harness.VllmRunner(llama) as engine:
        engine.apply_model(change_text(lambda text: text + "\0"))
        assert harness.check(llama, candidate=engine).stage == "text"
        assert harness.check(
            llama, candidate=engine, sanitizer=lambda t: seen.append(t) or t.replace("\0", "")
        )
    assert len(seen) == 30


def test_inputs_only_needs_no_weights_and_says_what_it_left_out(llava, broken):
    model = broken(llava, lambda folder: (folder / "model.safetensors").unlink())
    result = harness.check(model, inputs_only=True, suite="edge")
    assert str(result).startswith("EQUIVALENT in prompt and pixels only")
    assert [summary.status for summary in result.stages.values()] == ["same"] * 2 + ["not checked"] * 4
    set_config("preprocessor_config.json", resample=2)(model)
    assert harness.check(llava, candidate_model=model, inputs_only=True).stage == "pixels"
