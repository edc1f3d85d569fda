"""Texts that two checkpoints' tokenizers read differently, and tokens that they write differently."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Case, Turn

FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json")
CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
NOT_APPLIED = ("chat_template", "name_or_path", "_name_or_path", "is_local", "local_files_only")
TEXTS = {
    "plain words": "The Tide Table for Brest says that",
    "digits": "It was 1234567 or 3.14159 in 2024, and",
    "spaces": "  a    b\t\tc  \n\n   d\r\n e . It 's",
    "punctuation": "I'M sure it's fine?! (they'd say) -- x+=y[0]; \"so\"...",
    "other scripts": "naïve nai\u0308ve ﬁne Ａ 東京 Привет مرحبا 🦜👩‍🔬 \u00a0\u200b",
}
MOST = 3


def tokenizers_differ(reference: Checkpoint, candidate: Checkpoint) -> bool:
    return any(_bytes(reference, name) != _bytes(candidate, name) for name in FILES) or bool(
        _changed_settings(reference, candidate)
    )


def tokenizer_cases(reference: Checkpoint, candidate: Checkpoint, base: Case) -> Iterator[Case]:
    """`base` is a case whose output can be steered."""
    if not tokenizers_differ(reference, candidate):
        return
    one, other, settings = reference.tokenizer, candidate.tokenizer, _changed_settings(reference, candidate)
    # What a config does to a tokenizer is known only to Transformers, so there all kinds of text are tried.
    is_opaque = bool(settings) or not (one and other)
    texts = {f"text with {name}": text for name, text in TEXTS.items()}
    added = sorted(
        {*_added(one), *_added(other), *_strings(settings)}, key=lambda text: text not in str(settings)
    )
    if is_opaque:
        yield from (_raw(name, text) for name, text in texts.items())
        yield from [_raw("text with added tokens", f"One {' and '.join(_usable(reference, added)[:16])} two")]
    if not (one and other):
        return
    pieces = [*(f"A {text} b{text}c" for text in _usable(reference, added)), *_changed_pieces(one, other)]
    texts = {} if is_opaque else texts
    texts |= {f"text with {piece!r}": piece for piece in pieces}
    differing = (name for name, text in texts.items() if one.encode(text).ids != other.encode(text).ids)
    yield from (_raw(name, texts[name]) for name in islice(differing, MOST))
    for token in islice(_written_differently(reference, candidate), MOST):
        yield replace(base, name=f"output of token {token}", allowed_ids=(token,), max_tokens=3)


def _raw(name: str, text: str) -> Case:
    return Case(name, (Turn("user", text),), raw=True, max_tokens=4)


def _bytes(checkpoint: Checkpoint, name: str) -> bytes | None:
    return path.read_bytes() if (path := checkpoint.folder / name).is_file() else None


def _changed_settings(reference: Checkpoint, candidate: Checkpoint) -> list[Any]:
    """Both sides' values of each setting that differs. Of a table, only the entries that do."""
    found: list[Any] = []
    for name in CONFIGS:
        one, other = reference.read(name), candidate.read(name)
        for key in sorted((one.keys() | other.keys()).difference(NOT_APPLIED)):
            if isinstance(a := one.get(key), dict) and isinstance(b := other.get(key), dict):
                found += [[a.get(k), b.get(k)] for k in sorted(a.keys() | b.keys()) if a.get(k) != b.get(k)]
            elif a != other.get(key):
                found.append([key if name == "added_tokens.json" else a, other.get(key)])
    return found


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str) and 0 < len(value) < 60:
        yield value


def _added(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.get_added_tokens_decoder().values()] if tokenizer else []


def _placeholders(checkpoint: Checkpoint) -> set[int]:
    """The tokens that stand for an image or a clip, which no text may hold."""
    keys = (key for key in checkpoint.config if "token" in key and not key.startswith(("bos", "eos", "pad")))
    return {value for key in keys if isinstance(value := checkpoint.config[key], int)}


def _usable(checkpoint: Checkpoint, texts: Iterable[str]) -> list[str]:
    taken = {checkpoint.token_text(token) for token in _placeholders(checkpoint)}
    return [text for text in texts if text not in taken and text != "<image>"]


def _changed_pieces(one: Any, other: Any) -> Iterator[str]:
    """The text of each entry of the vocabulary that has another id, score or merge."""
    models = [json.loads(tokenizer.to_str())["model"] for tokenizer in (one, other)]
    entries = [{*map(tuple, v.items() if isinstance(v := m["vocab"], dict) else v)} for m in models]
    changed = {piece for piece, _ in entries[0] ^ entries[1]}
    changed |= {piece for piece, _ in one.get_vocab().items() ^ other.get_vocab().items()}
    merges = [["".join(merge).replace(" ", "") for merge in model.get("merges", ())] for model in models]
    changed |= set(merges[0]) ^ set(merges[1]) or {a for a, b in zip(*merges, strict=False) if a != b}
    for piece in sorted(changed)[:500]:
        owner = one if one.token_to_id(piece) is not None else other
        if text := owner.decode([owner.token_to_id(piece) or 0]):
            yield from (text, f"a {text.strip()}")


def _written_differently(reference: Checkpoint, candidate: Checkpoint) -> Iterator[int]:
    size = min(checkpoint.tokenizer.get_vocab_size() for checkpoint in (reference, candidate))
    size = min(size, reference.text_config.get("vocab_size") or size)
    twice = [[token, token] for token in range(size)]
    one, other = (checkpoint.tokenizer.decode_batch(twice) for checkpoint in (reference, candidate))
    taken = _placeholders(reference)
    return (token for token in range(size) if one[token] != other[token] and token not in taken)
