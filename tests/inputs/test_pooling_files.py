"""Users' cases for pooling models, in the forms of vLLM's requests and of tables."""

import json

import pytest

from harness.core.errors import InputError
from harness.kinds.pooling.files import read_pooling_cases


@pytest.fixture
def read(tmp_path):
    def cases(content, name="cases.jsonl"):
        path, notes = tmp_path / name, []
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_pooling_cases(path, notes.append), notes

    return cases


@pytest.mark.parametrize(
    ("row", "pairs"),
    [
        ({"input": "a"}, [("a", None)]),
        ({"input": ""}, [("", None)]),
        ({"input": ["a", "b"]}, [("a", None), ("b", None)]),
        ({"input": '["a", "b"]'}, [('["a", "b"]', None)]),
        ({"text_1": "q", "text_2": ["a", "b"]}, [("q", "a"), ("q", "b")]),
        ({"queries": ["q", "r"], "documents": ["a", "b"]}, [("q", "a"), ("r", "b")]),
        ({"queries": "q", "items": "a"}, [("q", "a")]),
        ({"data_1": "q", "data_2": ""}, [("q", "")]),
        ({"query": "q", "documents": ["a", ""]}, [("q", "a"), ("q", "")]),
        ({"query": "q", "documents": '["a"]'}, [("q", '["a"]')]),
        ({"text": "a", "query": "q"}, [("q", "a")]),
        ({"url": "/v1/rerank", "method": "POST", "body": {"query": "q", "documents": ["a"]}}, [("q", "a")]),
    ],
)
def test_each_form_of_request_is_read(read, row, pairs):
    cases, notes = read(row)
    assert [(case.text, case.document) for case in cases] == pairs
    assert not notes


def test_token_ids_are_one_input_or_several(read):
    assert [case.ids for case in read({"input": [5, 6]})[0]] == [(5, 6)]
    assert [case.ids for case in read({"input": [[5], [6, 7]]})[0]] == [(5,), (6, 7)]


def test_each_field_is_applied_or_named(read):
    applied = {
        "truncate_prompt_tokens": -1,
        "use_activation": False,
        "dimensions": 8,
        "add_special_tokens": False,
    }
    [case], notes = read({"input": "a", "model": "m", "encoding_format": "base64", "_note": 1, **applied})
    assert (case.settings, case.is_request) == (applied, True)
    assert notes[0].endswith("reached neither side: model, encoding_format.")


def test_a_table_has_pairs_and_settings(read):
    cases, notes = read('Query;Passage;use_activation;label\nq;"a; b";false;1\nr;c;;0\n', "pairs.csv")
    assert [(c.text, c.document, c.settings, c.is_request) for c in cases] == [
        ("q", "a; b", {"use_activation": False}, False),
        ("r", "c", {}, False),
    ]
    assert "label" in notes[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [{"role": "user", "content": "a"}]}, "rendered text"),
        ({"input": "a", "temperature": 0.5}, "generates nothing"),
        ({"input": "a", "normalize": False}, "use_activation"),
        ({"input": "a", "padding": "max_length"}, "padding"),
        ({"input": "a", "dimension": 8}, "Did you mean 'dimensions'"),
        ({"input": "a", "dimensions": 0}, "greater than 0"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "leaves nothing"),
        ({"input": ["a", 3]}, "holds 3"),
        ({"input": "a", "prompt": "b"}, "same field"),
        ({"query": "q", "documents": [{"content": []}]}, "Give text"),
        ({"query": "q", "documents": []}, "is empty"),
        ({"query": "q", "documents": ["a"], "max_tokens_per_doc": 5}, "no such limit"),
        ({"queries": ["q", "r"], "documents": ["a", "b", "c"]}, "2 queries and 3 documents"),
        ({"url": "/v1/completions", "body": {"prompt": "a"}}, "not a pooling model's"),
        ({"label": 1}, "no text"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_its_line(read, row, words):
    with pytest.raises(InputError, match=f"line 1: .*{words}"):
        read(row)
