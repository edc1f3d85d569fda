"""What holds for the files of every kind of check, since one reader reads them all."""

import csv
import json
import os
import tracemalloc

import pytest

from harness.cases.files.case_files import read_cases
from harness.core.errors import InputError
from harness.kinds.pooling.files import read_pooling_cases
from harness.kinds.rollouts.files import read_rollouts

ROLLOUT = {"prompt_token_ids": [1, 2], "completion_token_ids": [3, 4], "logprobs": [-0.5, -1.0]}
KINDS = {
    "generate": (read_cases, {"prompt": "Hi"}),
    "pooling": (read_pooling_cases, {"query": "Hi", "document": "Bye"}),
    "rollouts": (lambda path, tell: list(read_rollouts(path, {}, tell)), ROLLOUT),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_an_accent_far_into_a_file_is_read_in_any_encoding(kind, tmp_path, encoding):
    read, row = kind
    path, told = tmp_path / "a.jsonl", []
    path.write_bytes(lines({**row, "_pad": "x" * 2**20}, {**row, "name": "São Paulo"}).encode(encoding))
    assert read(path, told.append)[1].name == "São Paulo"
    assert len(told) == (encoding == "cp1252")


def test_utf_8_is_not_misread_for_one_row_in_another_encoding(kind, tmp_path):
    read, row = kind
    text = lines({**row, "name": "café"})
    (tmp_path / "a.jsonl").write_bytes(text.encode() + text.encode("cp1252"))
    with pytest.raises(InputError, match="line 2: It is not UTF-8, and line 1 is"):
        read(tmp_path / "a.jsonl", pytest.fail)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "holds no"),
        ("ROW\n\n7\nROW", "line 3: .*row"),
        ("[ROW, 7]", "line 1, row 2: "),
        ('ROW\n{"a":\n\n 1 2}\nROW', "line 2: Invalid JSON .* at line 4, column 4"),
        ('ROW\n{"a": 1\nROW', "line 2: Invalid JSON .* at line 3, column 1"),
        ('ROW\n{"a": 1, "a": 2}', "line 2: The field 'a' is given twice"),
    ],
)
def test_an_error_has_its_place(kind, tmp_path, text, message):
    read, row = kind
    (tmp_path / "a.jsonl").write_text(text.replace("ROW", json.dumps(row)))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.jsonl", pytest.fail)


def test_an_envelope_is_opened_and_unknown_fields_are_named_once(kind, tmp_path):
    read, row = kind
    path, told = tmp_path / "a.jsonl", []
    path.write_text(lines({"body": row, "score": 1, "_own": 1}, {**row, "score": 2, "split": "a"}))
    assert [case.name for case in read(path, told.append)] == ["a.jsonl:1", "a.jsonl:2"]
    assert told == ["These fields of a.jsonl were set aside, and reached neither side: score, split."]


@pytest.mark.parametrize("read", [read_cases, read_pooling_cases])
def test_cases_can_come_through_a_pipe(read):
    reading, writing = os.pipe()
    os.write(writing, lines({"prompt": "Hi", "name": "é"}).encode("utf-16"))
    os.close(writing)
    assert [case.name for case in read(f"/dev/fd/{reading}", pytest.fail)] == ["é"]
    os.close(reading)


def test_a_table_of_pairs_is_a_table_under_any_name(tmp_path):
    (tmp_path / "a.txt").write_text('input\tdocuments\nq\t["a", "b"]\nr\t\n', encoding="utf-16")
    cases = read_pooling_cases(tmp_path / "a.txt", pytest.fail)
    assert [(case.document, case.is_request) for case in cases] == [("a", False), ("b", False), (None, False)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.log"])
def test_rollouts_are_never_held_whole_in_any_format(tmp_path, name):
    rows = [{**ROLLOUT, "_text": "x" * 5000}] * 600
    with (tmp_path / name).open("w", newline="") as file:
        if name == "a.csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.write(json.dumps(rows, indent=1) if name == "a.json" else lines(*rows))
    tracemalloc.start()
    count = sum(each.logprobs == [-0.5, -1] for each in read_rollouts(tmp_path / name, {}, pytest.fail))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 1e6) == (600, True)


def test_a_point_that_may_mark_thousands_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt;temperature;max_tokens\nHi;1.000;4.0\nHi;1.000;2.000")
    with pytest.raises(InputError, match=r"line 3: max_tokens: '2\.000' may be 2 or 2000"):
        read_cases(tmp_path / "a.csv")
