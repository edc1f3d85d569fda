"""The pages that `make docs` writes say what the code does now."""

import ast
import json
import re
from pathlib import Path

import pytest

from harness.core.result import IN_PROMPT
from harness.known.files import SHIPPED, read_known
from harness.report.stored import load_results
from harness.report.wording import SENTENCES
from scripts.write_docs import DOCS, TABLES, pages, records

SOURCES = [path.read_text() for path in (DOCS.parent / "harness").rglob("*.py")]
BETWEEN_OUR_PROCESSES = {f"VLLM_PARITY_{name}" for name in ("KEPT_FOR", "PLACE", "SCRATCH", "STRICT")}


@pytest.mark.parametrize("name", ["reference.md", "known-differences.md"])
def test_the_page_is_current(name):
    assert (DOCS / name).read_text() == pages()[DOCS / name], "Run `make docs`."


def test_the_reference_has_each_heading_that_is_linked_to():
    page = pages()[DOCS / "reference.md"]
    anchors = [title.lower().replace(" ", "-") for title in re.findall(r"^##+ (.*)", page, re.MULTILINE)]
    assert len(anchors) == len(set(anchors))
    assert {"commands", "options", "exit-codes", "environment-variables", "results"} <= set(anchors)
    assert set(re.findall(r"\]\(#(.*?)\)", page)) <= set(anchors)


def test_the_reference_lists_the_fields_that_a_result_stores():
    stored = load_results(Path(__file__).parent / "data" / "result-format-1.json")[0].to_json()
    listed = {record["name"]: {name for name, *_ in record["fields"]} for record in records()}
    assert listed["Result"] == set(stored) - {"format"}
    assert listed["Finding"] == set(stored["findings"][0])
    assert listed["CaseResult"] == set(stored["cases"][0])
    assert listed["Setup"] == set(stored["candidate"])


def test_each_variable_of_ours_is_listed():
    read = {name for source in SOURCES for name in re.findall(r'"(VLLM_PARITY_\w+)"', source)}
    assert read - BETWEEN_OUR_PROCESSES == {name for name in TABLES["variables"] if "PARITY" in name}


def test_each_code_that_is_given_to_a_finding_is_listed():
    """It finds the codes that are written out where a finding is made, which are most of them."""
    trees = [ast.parse(source) for source in SOURCES if "Finding(" in source]
    given = {
        keyword.value.value
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"
        for keyword in node.keywords
        if keyword.arg == "code" and isinstance(keyword.value, ast.Constant)
    }
    assert "pixel_values" in given
    assert given <= set(TABLES["findings"]) <= {*SENTENCES, IN_PROMPT}


def test_a_known_file_needs_no_accounts(tmp_path):
    data = json.loads(SHIPPED.read_text())
    for cause in data["causes"].values():
        del cause["account"]
    del data["unlisted"]
    (tmp_path / "known.json").write_text(json.dumps(data))
    known, shipped = read_known(tmp_path / "known.json"), read_known("default")
    assert (known.architectures, known.causes.keys()) == (shipped.architectures, shipped.causes.keys())


def test_a_cause_that_is_only_described_is_not_one_that_is_accepted():
    known = read_known("default")
    assert known.unlisted
    assert not known.unlisted.keys() & known.causes.keys()
