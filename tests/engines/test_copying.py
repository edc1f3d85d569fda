"""The shortcuts in a worker's deep copies give what the long way does."""

import copy
import importlib

import pytest

from harness.worker.copying import (
    COPY_THEIR_OPTIONS,
    LONG,
    copy_tables_quickly,
    leave_tokenizer_option_uncopied,
)

WORDS = [str(number) for number in range(LONG + 1)]


@pytest.fixture(autouse=True)
def _shortcut():
    with pytest.MonkeyPatch.context() as patch:
        for kind in (list, dict):
            patch.setitem(copy._deepcopy_dispatch, kind, copy._deepcopy_dispatch[kind])
        copy_tables_quickly()
        yield


@pytest.mark.parametrize("table", [WORDS, dict.fromkeys(WORDS, 1), [(word, word) for word in WORDS]])
def test_a_table_is_copied_once_however_often_it_is_held(table):
    one, other = copy.deepcopy([table, table])
    assert one == table
    assert one is other is not table


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: [*WORDS, inner],
        lambda inner: {**dict.fromkeys(WORDS, 1), "last": inner},
        lambda inner: [*zip(WORDS, WORDS, strict=True), ("last", inner)],
    ],
)
def test_what_is_mutable_inside_a_table_is_copied_too(around):
    inner = []
    copied = copy.deepcopy(around(inner))
    inner.append("changed")
    assert copied == around([])


def test_a_processor_is_given_its_tokenizer_with_no_copy_made(llava, monkeypatch):
    from transformers import AutoTokenizer, LlavaProcessor

    tokenizer, copies = AutoTokenizer.from_pretrained(llava), []
    tokenizer.__deepcopy__ = lambda _memo: copies.append("a copy") or "a copy"
    assert LlavaProcessor.from_pretrained(llava, tokenizer=tokenizer).tokenizer is tokenizer
    assert copies, "Transformers no longer copies it, so the shortcut can go"

    copies.clear()
    for name in COPY_THEIR_OPTIONS:
        monkeypatch.setattr(importlib.import_module(f"transformers.{name}"), "copy", copy)
    leave_tokenizer_option_uncopied()
    processor = LlavaProcessor.from_pretrained(llava, tokenizer=tokenizer)
    assert processor.tokenizer is tokenizer
    assert not copies
    assert copy.deepcopy(processor).tokenizer == "a copy"
