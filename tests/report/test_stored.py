import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_samples import explained, make_case, make_result

from harness.core.errors import InputError
from harness.core.result import Result
from harness.report.html import render_html
from harness.report.stored import load_results

LEAST = {"format": 1, "verdict": "different", "stage": "model", "cases": [{"verdict": "different"}]}


def saved(folder, content):
    path = folder / "result.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_nothing_of_a_result_is_lost(tmp_path, encoding):
    data = explained().to_json() | {"notes": ["café 日本"]}
    text = json.dumps(data, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    [loaded] = load_results(saved(tmp_path, text.encode(encoding)))
    assert loaded.to_json() == data
    assert "café 日本" in render_html([loaded])


def test_a_pytest_run_gives_each_result_with_its_test(tmp_path):
    results = [Result("a").to_json() | {"test": "test_a"}, LEAST | {"test": "test_b"}]
    loaded = load_results(saved(tmp_path, LEAST | {"results": results}))
    assert [(item.test, item.verdict) for item in loaded] == [
        ("test_a", "error"),
        ("test_b", "different"),
    ]


def test_unknown_keys_are_ignored_and_others_optional(tmp_path):
    [loaded] = load_results(saved(tmp_path, LEAST | {"later": {"key": 1}}))
    assert "later" not in loaded.to_json()
    assert "at stage model" in render_html([loaded])


def test_bare_nan_is_not_finite(tmp_path):
    case = {"verdict": "different", "errors": [float("nan"), float("inf"), 0.5]}
    [loaded] = load_results(saved(tmp_path, LEAST | {"cases": [case]}))
    assert loaded.to_json()["cases"][0]["errors"] == [None, None, 0.5]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (json.dumps(LEAST).encode()[:-9], "cut short"),
        (b"<!doctype html>", "is not JSON"),
        (b"\x89PNG\r\n", "is not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        ([1], "not a JSON object"),
        ({"model_type": "llama"}, "no valid `format`"),
        (LEAST | {"format": True}, "no valid `format`"),
        ({"format": 2}, "has format 2.*Upgrade"),
        ({"format": 2, "results": []}, "has format 2.*Upgrade"),
        (LEAST | {"verdict": "fine"}, "`verdict` is wrong"),
        (LEAST | {"cases": [{}]}, "`cases.0.verdict` is missing"),
        (LEAST | {"results": 3}, "`results` is not a list"),
        (LEAST | {"results": [LEAST, LEAST | {"figures": {"mean": "x"}}]}, "`results.1.figures.mean`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_cause_and_remedy(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_results(saved(tmp_path, content))
    assert "result.json" in str(caught.value)
    assert "vllm-parity" in str(caught.value)


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_a_path_that_cannot_be_read(tmp_path, name):
    with pytest.raises(InputError, match=r"Cannot read .*Check the path"):
        load_results(tmp_path / name)


def slots(value):
    """Every container in JSON data, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


SMALL = make_result([make_case("a", 0.1, image="stop_sign", length=1)])
SMALL.tokens, SMALL.explanation = {0: "a"}, explained().explanation
del SMALL.explanation.points[1:]


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.sampled_from([None, -1, 0, 10**400, 1e308, 5e-324, "", "\ud800", [], {}]),
    st.randoms(use_true_random=False),
)
def test_whatever_loads_also_renders(tmp_path_factory, value, random):
    data = SMALL.to_json()
    container, key = random.choice(list(slots(data)))
    container[key] = value
    try:
        loaded = load_results(saved(tmp_path_factory.getbasetemp(), data))
    except InputError:
        return
    assert render_html(loaded).encode().startswith(b"<!doctype html>")
