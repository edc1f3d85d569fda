"""What a worker decides by itself, tried with no engine."""

from types import SimpleNamespace

import jinja2
import pytest

from harness.core.request import Request
from harness.engines.worker.text import find_end
from harness.runtime.worker.serve import not_run


def wrapped(cause, kind=ValueError):
    error = kind("Failed to apply the processor")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error", [ValueError("too wide"), jinja2.TemplateError("roles"), wrapped(ValueError(), RuntimeError)]
)
def test_an_engines_own_rejection_is_a_refusal(error):
    assert (not_run(error).outcome, bool(not_run(error).why)) == ("refused", True)


@pytest.mark.parametrize(
    "error",
    [TypeError(), KeyError(), AssertionError(), jinja2.UndefinedError(), wrapped(ZeroDivisionError())],
)
def test_a_crash_is_no_refusal(error):
    assert (not_run(error).outcome, bool(not_run(error).why)) == ("failed", True)


@pytest.mark.parametrize(
    ("stops", "text"),
    [(["ital", "capital"], "The cap"), (["capital", "ital"], "The "), (["capital", "api"], "The c")],
)
def test_of_overlapping_stop_strings_the_first_to_end_wins(stops, text):
    tokenizer = SimpleNamespace(decode=lambda ids, **_: "".join(["The", " capital"][token] for token in ids))
    assert find_end(tokenizer, Request.of(stop=stops), [], [0, 1], [], 9) == ("stop string", 2, text)
