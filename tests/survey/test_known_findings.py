"""An entry must cover every kind of difference that a row shows, and its size."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.result import Figures, Finding, Location, Result, Setup
from harness.known.entries import Entry, Known, row_of
from harness.known.files import read_known
from harness.known.survey import Row

RELEASED = Path(__file__).parents[1] / "data" / "survey-format-1.json"
LOGPROBS = Finding("model", case=0, size=0.001, code="logprobs")
TEXT = Finding("text", case=0, code="text", excerpts={"a": ("", "x", ""), "b": ("", "X", "")})


def row(*findings, mean=0.00031):
    result = Result("m", "different", findings[0].stage, Location("decoder", 0, "mlp"), findings=[*findings])
    result.candidate, result.reference = (
        Setup("vllm", "0.32.0", device="cpu"),
        Setup("transformers", "5.19.0"),
    )
    result.figures = Figures(mean=mean)
    return Entry(**vars(row_of(result, "bloom")))


@pytest.mark.parametrize("known", [read_known("default"), read_known(RELEASED), Known([row(LOGPROBS)])])
@pytest.mark.parametrize(
    ("more", "status"),
    [
        (replace(LOGPROBS, case=1, code="prompt_logprobs"), "known"),
        (replace(LOGPROBS, stage="sampling", code="not_others_best"), "known"),
        (replace(LOGPROBS, stage="sampling", code="not_own_best"), "new"),
        (Finding("sampling", case=0, code="stop"), "new"),
        (Finding("model", case=1, code="adapter_refused"), "new"),
        (TEXT, "new"),
    ],
)
def test_what_lies_behind_the_earliest_stage_must_be_listed(known, more, status):
    assert known.mark(row(LOGPROBS, more)).status == status


def test_an_entry_with_no_mean_error_accepts_no_size():
    marked = Known([replace(row(LOGPROBS), mean_error=None)]).mark(row(LOGPROBS, mean=3.0))
    assert (marked.status, marked.remark) == ("new", "It is listed, but with no `mean_error`.")


def test_sizes_and_texts_count_at_every_stage():
    pixels = Finding("pixels", case=0, size=0.02, code="pixel_values")
    known, other_text = Known([row(pixels, LOGPROBS, TEXT)]), replace(TEXT, excerpts={"a": ("", "y", "")})
    rows = [
        row(pixels, LOGPROBS, TEXT),
        row(replace(pixels, size=2.0), LOGPROBS, TEXT),
        row(pixels, LOGPROBS, TEXT, mean=3.0),
        row(pixels, LOGPROBS, other_text),
    ]
    assert [known.mark(one).status for one in rows] == ["known", "new", "new", "new"]


def test_a_cause_that_any_model_can_have_covers_only_itself():
    empty = Finding("prompt", case=1, code="prompt", known_cause="empty-document")
    statuses = [read_known("default").mark(one).status for one in (row(empty), row(empty, TEXT))]
    assert (statuses, read_known(None).mark(row(empty)).status) == (["known", "new"], "new")


AGREES = Row("bloom", verdict="equivalent")


@pytest.mark.parametrize("mean", [0.5, 3.0, float("nan")])
@pytest.mark.parametrize(
    ("listed", "found", "status"),
    [
        (AGREES, AGREES, "known"),
        (AGREES, None, "new"),
        (AGREES, row(LOGPROBS), "new"),
        (AGREES, replace(AGREES, verdict="error"), "new"),
        (replace(AGREES, verdict="error"), replace(AGREES, verdict="error"), "new"),
        (row(LOGPROBS), row(LOGPROBS), "known"),
        (row(LOGPROBS), row(LOGPROBS, mean=0.0004), "new"),
        (row(LOGPROBS), row(LOGPROBS, TEXT), "new"),
    ],
)
def test_a_fault_of_no_fixed_size_is_known_by_its_control(mean, listed, found, status):
    known = Known([replace(row(LOGPROBS), control=listed)])
    assert known.mark(replace(row(LOGPROBS, mean=mean), control=found)).status == status


def test_each_shipped_entry_has_a_size_or_a_control_that_the_survey_runs():
    known = read_known("default")
    for entry in (entry for entry in known.architectures if entry.verdict == "different"):
        assert entry.mean_error or (entry.control and known.unloaded(entry)), entry.name
