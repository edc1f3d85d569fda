"""Rollouts that a real vLLM drew, against real Transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run

import harness
from benchmarks import edits
from harness import IMAGE_ASSETS
from harness.checkpoints.hub import find_checkpoint
from harness.engines.recording.engine import Recording
from harness.report.stored import load_results
from harness.runtime.environments import Environment
from harness.runtime.process import worker_variables

RUNS = [
    ("tiny llama", "float32"),
    *(
        pytest.param(run, marks=pytest.mark.extended)
        for run in (("tiny llama", "bfloat16"), ("SmolLM2", "float32"), ("SmolLM2", "bfloat16"))
    ),
]


class Drawn:
    def __init__(self, model, dtype, folder):
        self.model, self.dtype, self.folder = model, dtype, folder

    def rows(self, name, mode="processed_logprobs"):
        if not (folder := self.folder / mode).exists():
            folder.mkdir()
            command = [sys.executable, "-m", "benchmarks.draw_rollouts", self.model, self.dtype, mode, folder]
            variables = worker_variables(Environment(Path(sys.executable)))
            subprocess.run(command, check=True, env=variables, cwd=Path(__file__).parents[2])
        return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]

    def write(self, rows):
        (self.folder / "rollouts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return self.folder / "rollouts.jsonl"

    def check(self, rows, model=None, **options):
        return harness.check(model or self.model, rollouts=self.write(rows), dtype=self.dtype, **options)


@pytest.fixture(scope="module", params=RUNS, ids=" ".join)
def drawn(request, find_model, tmp_path_factory):
    return Drawn(find_model(request.param[0]), request.param[1], tmp_path_factory.mktemp("rollouts"))


def causes(result):
    assert result.stage == "model", result
    return [
        remark.code for remark in result.findings[0].remarks if remark.code not in ("case_mean", "error_left")
    ]


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


@pytest.mark.parametrize(("name", "form"), [("plain", "raw"), ("cool", "tempered"), ("cut", "processed")])
def test_healthy_rollouts_pass(drawn, name, form):
    result = drawn.check(drawn.rows(name))
    print(result)
    assert result, result
    assert (result.rollouts.count, result.rollouts.compared_as) == (16, form)
    assert f"what {drawn.dtype} rounding explains" in " ".join(result.notes)


def test_logprobs_one_position_off_are_named(drawn):
    rows = drawn.rows("plain")
    late = [{**row, "logprobs": [0.0, *row["logprobs"][:-1]]} for row in rows]
    early = [{**row, "logprobs": [*row["logprobs"][1:], 0.0]} for row in rows]
    assert (causes(drawn.check(late)), causes(drawn.check(early))) == (["stored_late"], ["stored_early"])


def test_a_temperature_on_one_side_is_named(drawn):
    unstated = without(drawn.rows("cool"), "temperature")
    result = drawn.check(unstated)
    assert causes(result) == ["stored_temperature"]
    fitted = next(r.facts["temperature"] for r in result.findings[0].remarks if "temperature" in r.facts)
    # The fit is to logits that rounding has moved, which flattens its slope.
    assert fitted == pytest.approx(0.7, abs=0.02 + result.allowance.noise / 4)
    assert drawn.check(unstated, temperature=0.7)
    assert causes(drawn.check(drawn.rows("cool"), engine_args={"logprobs_mode": "raw_logprobs"})) == [
        "stored_tempered"
    ]


@pytest.mark.extended
def test_raw_logprobs_of_a_tempered_draw_are_named_unless_they_were_stated(drawn):
    rows = drawn.rows("cut", "raw_logprobs")
    assert causes(drawn.check(rows)) == ["stored_raw"]
    result = drawn.check([{**row, "logprobs_mode": "raw_logprobs"} for row in rows])
    assert result, result


def test_stale_weights_are_named(drawn, broken):
    step = 0.01 if drawn.dtype == "float32" else 0.05
    trained = broken(find_checkpoint(drawn.model).folder, edits.nudge_weights(step))
    result = drawn.check(drawn.rows("plain"), trained)
    print(result)
    assert causes(result) == ["stale_weights"]


def test_one_bad_rollout_among_many_is_found(drawn):
    many = drawn.rows("plain") * 6
    many[77] = {**many[77], "logprobs": [value - 1 for value in many[77]["logprobs"]]}
    result = drawn.check(many)
    assert [case.name for case in result.cases if case.stage] == ["rollouts.jsonl:78"]
    assert len(result.cases) <= 36


def test_the_command_needs_no_vllm_and_saves_the_figures(drawn, tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('vLLM is not installed')")
    saved = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    path = drawn.write(drawn.rows("plain")[:4])
    code, output = run(
        "check", drawn.model, "--rollouts", path, "--dtype", drawn.dtype, *saved, PYTHONPATH=tmp_path
    )
    assert code == 0, output
    assert "Scoring the rollouts" in output
    [result] = load_results(tmp_path / "r.json")
    assert result.rollouts.token_ratio["min"] <= 1 <= result.rollouts.token_ratio["max"]
    assert "Importance ratios" in (tmp_path / "r.html").read_text()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["tiny llava", "tiny qwen2-vl"])
def test_rollouts_with_images(find_model, name, tmp_path):
    model, pictures = find_model(name), [asset.pil_image.resize((150, 100)) for asset in IMAGE_ASSETS]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    assert run("record", model, "--image", tmp_path / "0.png", "--seed", 0, "--out", tmp_path / "out")[0] == 0
    [trace] = Recording.read(tmp_path / "out", tmp_path).traces
    logprobs = [row[token] for row, token in zip(trace.logprobs.rows(), trace.output_ids, strict=True)]
    row = {
        "prompt_token_ids": trace.prompt_ids,
        "completion_token_ids": trace.output_ids,
        "logprobs": logprobs,
    }
    checked = Drawn(model, "float32", tmp_path)
    result = checked.check([{**row, "images": ["0.png"]}])
    assert result, result
    assert checked.check([{**row, "images": ["1.png"]}]).stage == "model"
    assert (
        "image placeholders, and its images make"
        in checked.check([{**row, "images": ["0.png"] * 2}]).errors[0]
    )
