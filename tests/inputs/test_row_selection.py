"""`--skip-bad-rows` and `--sample`, for each kind of check. No engine runs."""

import json
import tracemalloc
from pathlib import Path

import pytest
from made_up_checkpoints import write_checkpoint
from PIL import Image

from harness.cases.files.case_files import cases_by_row
from harness.cases.files.selection import Selection
from harness.checking.plan import make_plan
from harness.core.errors import InputError
from harness.core.options import Options
from harness.kinds.rollouts.plan import plan_rollouts, rollouts_of

CASES = Path(__file__).parents[1] / "data" / "cases"
ROLLOUT = {"prompt_token_ids": [2, 3], "completion_token_ids": [4], "logprobs": [-1.0]}
GOOD = {"generate": {"prompt": "Hi"}, "pooling": {"input": "Hi"}, "rollouts": ROLLOUT}
UNFIT = {
    "generate": [{"prompt_token_ids": [999]}, {"prompt": "x" * 300}],
    "pooling": [{"input": ["Hi", [999]]}, {"input": "x" * 300}],
    "rollouts": [{**ROLLOUT, "prompt_token_ids": [999]}, {**ROLLOUT, "prompt_token_ids": [2] * 300}],
}


@pytest.fixture
def plan(tmp_path):
    """Gives the names of what would run, and the notes."""

    def plan(kind, rows, name="a.jsonl", **given):
        encoder = {"model_type": "bert", "architectures": ["BertModel"]} if kind == "pooling" else {}
        model = str(write_checkpoint(tmp_path / kind, {"max_position_embeddings": 256, **encoder}))
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / name).write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        if kind == "rollouts":
            made = plan_rollouts(Options(model, rollouts=tmp_path / name, **given), tmp_path)
            names = [one.name for one in rollouts_of(made.options, made.reference.checkpoint)]
            assert len(names) == made.count
        else:
            made = make_plan(Options(model, cases=tmp_path / name, **given), tmp_path)
            names = [job.name for job in made.jobs]
        return names, " ".join(made.notes)

    return plan


@pytest.mark.parametrize("kind", GOOD)
def test_bad_rows_are_left_out_and_counted(plan, kind):
    first, last = ({**GOOD[kind], "name": name} for name in "az")
    broken = ["[INFO] up", '{"prompt": "cut', '{"a":', '"Hi" said 2026', '{"a": 1, "a": 2}', "\0\0", "7"]
    rows = [*broken[:2], first, *broken[2:], *UNFIT[kind], '{"é": 1', '{"prompt": "\udcc3"}', last, "{"]
    names, notes = plan(kind, rows, skip_bad_rows=True)
    assert names == ["a", "z"]
    assert "left out 12 of 14 rows" in notes
    assert "(line 1" in notes


@pytest.mark.parametrize("kind", GOOD)
def test_without_the_flag_the_error_names_it_and_with_no_row_left_it_is_an_error(plan, kind):
    for bad in ("{", UNFIT[kind][0]):
        with pytest.raises(InputError, match=r"line 2: .*give --skip-bad-rows"):
            plan(kind, [GOOD[kind], bad])
    with pytest.raises(InputError, match=r"Every row .* was left out.*token id 999.*256"):
        plan(kind, UNFIT[kind], skip_bad_rows=True)


@pytest.mark.parametrize("kind", GOOD)
def test_a_sample_is_repeatable_and_in_order(plan, kind):
    rows = [{**GOOD[kind], "name": f"{number:02}"} for number in range(40)]
    names, notes = plan(kind, rows, sample=5)
    assert names == sorted(set(names)) == plan(kind, rows, sample=5, skip_bad_rows=True)[0]
    assert (len(names), names[-1] > "04", "5 of 40 rows" in notes) == (5, True, True)
    assert "40 of 40 rows" in plan(kind, rows, sample=99)[1]


def test_the_seed_chooses_the_sample(plan):
    rows = [{"prompt": "Hi"}] * 40
    assert plan("generate", rows, sample=5, seed=1)[0] != plan("generate", rows, sample=5)[0]


def test_a_sample_holds_only_itself(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"prompt": "x" * 5000}) + "\n") * 1000)
    cases_by_row(CASES / "alpaca.json", print, False, Selection())  # It builds the validators.
    tracemalloc.start()
    rows = cases_by_row(tmp_path / "a.jsonl", pytest.fail, False, Selection(sample=3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(rows), peak < 1e6) == (3, True)


def test_a_gateways_log_shows_no_key(plan):
    rows = (CASES / "gateway-log.jsonl").read_text().splitlines()
    with pytest.raises(InputError, match=r"line 3: .* is a URL") as raised:
        plan("generate", rows)
    names, notes = plan("generate", rows, skip_bad_rows=True)
    assert (names, "left out 1 of 3 rows" in notes) == (["r0", "r1"], True)
    assert "abc123" not in notes + str(raised.value)


def test_rows_that_this_model_or_limit_cannot_take(plan, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("no image")
    turns = [("user", "x" * 60), ("assistant", "Yes"), ("user", "x" * 30)]
    rows = [
        {"prompt": "Hi", "name": "fits"},
        *({"prompt": "Hi", "image": image} for image in ("a.png", "a.png", "b.png")),
        {"messages": [{"role": role, "content": text} for role, text in turns]},
        {"prompt": "Hi", "max_tokens": 120},
        {"prompt": "Hi", "tools": [{"a": 1}], "tool_choice": "required"},
        {"prompt_token_ids": [2] * 96, "name": "just fits"},
        {"prompt_token_ids": [2] * 97},
    ]
    names, notes = plan("generate", rows, skip_bad_rows=True, engine_args={"max_model_len": 128})
    assert names == ["fits", "just fits"]
    assert "2 rows (line 2; line 3)" in notes
    assert "3 rows (line 5; line 6; line 9)" in notes


def test_no_part_of_a_broken_row_becomes_a_row(plan):
    broken = '{\n "x": 1 2,\n "parts": [\n  {"text": "inner"},\n  "inner"\n ]\n}'
    names, notes = plan("generate", [broken, {"prompt": "Hi", "name": "a"}], skip_bad_rows=True)
    assert (names, "1 of 2 rows" in notes) == (["a"], True)
    table = ["name,prompt", "x,one,two", 'y,"a"b', "a,Hi"]
    assert plan("generate", table, "a.csv", skip_bad_rows=True)[0] == ["a"]
    for rows, name in [
        ([*table, 'z,"open', "b,Hi"], "a.csv"),
        (["[", '{"prompt": "Hi"},', broken], "a.json"),
    ]:
        with pytest.raises(InputError, match=r"not closed|Invalid JSON"):
            plan("generate", rows, name, skip_bad_rows=True)


@pytest.mark.parametrize("given", [{"sample": 3}, {"skip_bad_rows": True}])
def test_each_flag_needs_a_file(tmp_path, given):
    with pytest.raises(InputError, match="no file was given"):
        make_plan(Options("model", prompts=["Hi"], **given), tmp_path)
