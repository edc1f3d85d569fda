"""An entry in a known file covers one difference, and no other."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.errors import InputError
from harness.core.result import Location, Result, Setup
from harness.core.serial import plain
from harness.known.entries import Cause, Entry, Known
from harness.known.files import read_known
from harness.known.fitting import Scene, known_remarks
from harness.known.history import History, Run
from harness.known.survey import Row
from harness.report.survey import verdict_of

VERSIONS = {"candidate": "vllm 0.32.0", "reference": "transformers 5.19.0"}
SEEN = Entry(
    "a", verdict="different", stage="model", location=Location("decoder", 1, "mlp"), versions=VERSIONS
)
SEEN = replace(SEEN, mean_error=0.2, device="cpu", cause="lost")
CRASH = Entry("b", verdict="error", reason="vLLM failed: KeyError: 'gate' in layer 3", versions=VERSIONS)
KNOWN = Known(
    [SEEN, replace(CRASH, reason="KeyError: 'gate'")],
    {"lost": Cause("A bias is lost", "vllm", {"bias": True})},
)


NEWER = {"candidate": "vllm 0.36.0", "reference": "transformers 5.27.1"}
DATA = Path(__file__).parents[1] / "data"


def stored(tmp_path, *rows, encoding="utf-8", form=2):
    path = tmp_path / "known.json"
    path.write_text(json.dumps({"format": form, "architectures": plain(rows)}), encoding=encoding)
    return str(path)


def test_the_same_difference_is_known_and_has_its_cause():
    row = KNOWN.mark(replace(SEEN, mean_error=0.201, cause=None))
    assert (row.status, row.remark, KNOWN.mark(CRASH).status) == ("known", "A bias is lost", "known")


@pytest.mark.parametrize(
    "other",
    [
        {"model_type": "c"},
        {"variant": "bias"},
        {"stage": "prompt"},
        {"location": Location("decoder", 0, "mlp")},
        {"location": None},
        {"mean_error": 0.3},
        {"mean_error": None},
        {"device": "gpu"},
        {"verdict": "error"},
        {"versions": {**VERSIONS, "reference": "vllm 5.19.0"}},
        {"versions": {**VERSIONS, "candidate": "vllm dev"}},
    ],
    ids=str,
)
def test_any_other_is_new(other):
    assert KNOWN.mark(replace(SEEN, **other)).status == "new"


def test_another_error_is_new():
    assert KNOWN.mark(replace(CRASH, reason="vLLM was killed by SIGSEGV")).status == "new"


@pytest.mark.parametrize(
    ("version", "status"), [("0.35.0+cpu", "known"), ("0.34.0rc1", "known"), ("0.36.0", "new")]
)
def test_format_1_covers_only_its_versions_which_may_be_a_range(tmp_path, version, status):
    entry = replace(SEEN, versions={**VERSIONS, "candidate": "vllm >=0.32,<0.36"})
    known = read_known(stored(tmp_path, entry, form=1))
    assert known.mark(replace(SEEN, versions={**VERSIONS, "candidate": f"vllm {version}"})).status == status


def test_in_other_versions_it_is_known_and_says_so():
    row = KNOWN.mark(replace(SEEN, versions=NEWER))
    assert row.status == KNOWN.mark(replace(CRASH, versions=NEWER)).status == "known"
    assert row.remark == "A bias is lost. It had not been seen with vllm 0.36.0 against transformers 5.27.1."


@pytest.mark.parametrize(
    ("outcome", "status"),
    [("seen", "known"), ("changed", "new"), ("could not run", "new"), ("not run", "new")],
)
def test_where_it_has_not_been_seen_its_size_must_be_closer(outcome, status):
    known = Known([replace(SEEN, history=History([Run(NEWER, "cpu", outcome)]))])
    assert known.mark(replace(SEEN, versions=NEWER, mean_error=0.21)).status == status
    assert known.mark(replace(SEEN, versions=NEWER, mean_error=0.201)).status == "known"


@pytest.mark.parametrize(
    ("history", "words"),
    [
        (History(fixed="vllm 0.36.0"), "fixed in vllm 0.36.0, so this is a regression"),
        (History(fixed="transformers 5.23.0"), "fixed in transformers 5.23.0, so this is a regression"),
        (History([Run(NEWER, "cpu", "seen")], fixed="vllm 0.33.0"), "regression"),
        (History([Run(NEWER, "cpu", "gone")]), "gone with vllm 0.36.0 against transformers 5.27.1, so"),
        (History(since="vllm 0.37.0"), "only from vllm 0.37.0 on"),
        (History(only_as_seen=True), "for vllm 0.32.0 against transformers 5.19.0"),
        (History(since="vllm 0.36.0", fixed="vllm 0.37.0"), None),
        (History([Run(NEWER, "stand-in", "gone")]), None),
        (History([Run({**NEWER, "reference": "transformers 5.28.0"}, "cpu", "gone")]), None),
        (History([Run(NEWER, "cpu", "seen")], only_as_seen=True), None),
    ],
)
def test_its_history_may_rule_it_out(history, words):
    row = Known([replace(SEEN, history=history)]).mark(replace(SEEN, versions=NEWER))
    assert row.status == ("new" if words else "known")
    assert not words or (words in row.remark and row.cause is None)


def test_agreement_within_rounding_that_would_hide_it_is_no_fix():
    rows = [Row("a", verdict="equivalent", mean_error=left, versions=VERSIONS) for left in (0.01, 0.1)]
    assert [KNOWN.mark(row).status for row in rows] == ["fixed", "agrees"]


def test_a_fix_that_is_listed_is_no_news():
    known = Known([replace(SEEN, history=History(fixed="transformers 5.23.0"))])
    rows = [Row("a", verdict="equivalent", versions=versions) for versions in (VERSIONS, NEWER)]
    assert [known.mark(row).status for row in rows] == ["fixed", "agrees"]


@pytest.mark.parametrize(
    ("name", "status"), [("known-format-1.json", "new"), ("known-format-2.json", "known")]
)
def test_a_file_of_each_format_opens_whole(name, status):
    known, data = read_known(DATA / name), json.loads((DATA / name).read_text())
    assert [entry.cause for entry in known.architectures] == [row["cause"] for row in data["architectures"]]
    assert known.causes.keys() == data["causes"].keys()
    bloom = next(entry for entry in known.architectures if entry.model_type == "bloom")
    later = replace(bloom, versions={"candidate": "vllm 0.40.0", "reference": "transformers 5.30.0"})
    assert [known.mark(row).status for row in (replace(bloom, versions=VERSIONS), later)] == ["known", status]
    tied = next(entry for entry in known.architectures if entry.cause == "tied-head-ignored")
    assert known.mark(replace(tied, mean_error=3.0, control=None)).status == "new"


def test_one_that_agrees_now_is_fixed_whatever_the_version():
    now = Row("a", verdict="equivalent", versions={**VERSIONS, "candidate": "vllm 0.40.0"})
    assert [KNOWN.mark(row).status for row in (now, replace(now, model_type="c"))] == ["fixed", "agrees"]


def test_a_survey_fails_on_what_is_new_and_never_passes_on_nothing():
    agrees, new = Row("c", verdict="equivalent"), replace(SEEN, stage="text")
    outcomes = [[SEEN, CRASH, agrees], [new, agrees], [replace(CRASH, model_type="c"), agrees], [CRASH]]
    verdicts = [verdict_of([*map(KNOWN.mark, rows)]) for rows in outcomes]
    assert verdicts == ["equivalent", "different", "error", "error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_it_was_saved(tmp_path, encoding):
    assert read_known(stored(tmp_path, SEEN, CRASH, encoding=encoding)).architectures == [SEEN, CRASH]


@pytest.mark.parametrize(
    ("row", "lack"),
    [
        (replace(SEEN, stage=None), "`stage`"),
        (replace(SEEN, versions={}), "`versions`"),
        (replace(SEEN, versions={**VERSIONS, "candidate": "vllm"}), "`versions`"),
        (replace(CRASH, reason=" "), "`reason`"),
        (replace(SEEN, stage="models"), "architectures.0.stage"),
        (replace(SEEN, history=History(fixed="vlm 0.33.0")), "own engines in `fixed`"),
        (plain(SEEN) | {"history": {"fixed": "0.33.0"}}, "not an engine and its version"),
    ],
)
def test_an_entry_that_could_cover_anything_is_refused(tmp_path, row, lack):
    with pytest.raises(InputError, match=lack):
        read_known(stored(tmp_path, row))


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 3, "architectures": []}', '{"format": 1, "cases": []}', "{"]
)
def test_another_kind_of_file_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match="survey --json"):
        read_known(str(tmp_path / "a.json"))


@pytest.mark.parametrize(
    ("config", "location", "version", "is_named"),
    [
        ({"bias": True}, None, "0.32.0", True),
        ({"bias": True}, Location("decoder", 17, "mlp"), "0.32.0", True),
        ({"bias": False}, None, "0.32.0", False),
        ({"bias": True}, Location("head"), "0.32.0", False),
        ({"bias": True}, None, "0.33.0", True),
    ],
)
def test_a_real_model_is_told_of_a_cause_only_if_it_fits(tmp_path, config, location, version, is_named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "a", **config}))
    result = Result("a", "different", "model", location)
    result.candidate, result.reference = Setup("vllm", version, device="cpu"), Setup("transformers", "5.19.0")
    assert bool([*known_remarks(KNOWN, result, Scene(Checkpoint("a", tmp_path), {0: 50}))]) is is_named


@pytest.mark.parametrize(
    ("longest", "kind", "is_named"), [(65, "text", True), (64, "text", False), (65, "vision", False)]
)
def test_nor_of_one_that_its_cases_could_not_show(tmp_path, longest, kind, is_named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "a", "window": 64}))
    known = Known([replace(SEEN, kind=kind)], {"lost": Cause("A longer window", needs={}, beyond="window")})
    result = Result("a", "different", "model")
    result.candidate, result.reference = (
        Setup("vllm", "0.32.0", device="cpu"),
        Setup("transformers", "5.19.0"),
    )
    assert bool([*known_remarks(known, result, Scene(Checkpoint("a", tmp_path), {0: longest}))]) is is_named


def test_each_shipped_entry_has_a_cause_that_the_manual_explains():
    known, page = read_known("default"), Path(__file__).parents[2] / "docs" / "known-differences.md"
    assert (
        {row.cause for row in known.architectures}
        == set(known.causes) - {n for n, c in known.causes.items() if c.remark}
        != set()
    )
    assert [name for name in known.causes if f"### {name}\n" not in page.read_text()] == []
