"""Public formats and a log with bad rows, through real engines."""

import json
from pathlib import Path

import pytest

import harness

CASES = Path(__file__).parents[1] / "data" / "cases"


@pytest.mark.more
def test_a_log_of_many_formats_is_checked_less_its_bad_rows(llama, tmp_path):
    rows = [
        json.dumps(row)
        for name in ("alpaca.json", "sharegpt-tools.json")
        for row in json.loads((CASES / name).read_text())
    ]
    for name in ("nested-question.json", "responses-batch.jsonl", "gateway-log.jsonl"):
        rows += (CASES / name).read_text().splitlines()
    rows += ['{"prompt": "cut sho', json.dumps({"prompt": "tide " * 2000})]
    (tmp_path / "log.jsonl").write_text("\n".join(rows))

    result = harness.check(
        llama, cases=tmp_path / "log.jsonl", skip_bad_rows=True, engine_args={"max_model_len": 1024}
    )
    assert result, result
    names = [case.name for case in result.cases]
    assert {"log.jsonl:1", "log.jsonl:3, answer in turn 4", "tides_0", "a", "b", "r0", "r1"} <= set(names)
    assert "left out 3 of 11 rows" in " ".join(result.notes)
    assert "abc123" not in str(result)
