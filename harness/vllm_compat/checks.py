"""The comparisons that vLLM's own tests make. `parity.check` is far more sensitive: see docs/verdict.md."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Row = Mapping[int, Any]


def check_outputs_equal(
    *,
    outputs_0_lst: Sequence[Sequence[Any]],
    outputs_1_lst: Sequence[Sequence[Any]],
    name_0: str,
    name_1: str,
) -> None:
    """Each pair of `(token_ids, text)` must be equal."""
    __tracebackhide__ = True
    for number, one, other in _paired(outputs_0_lst, outputs_1_lst, name_0, name_1):
        for what, first, second in (("texts", one[1], other[1]), ("tokens", list(one[0]), list(other[0]))):
            if first != second:
                raise AssertionError(
                    f"Output {number}: the {what} differ\n  {name_0}: {first!r}\n  {name_1}: {second!r}"
                )


def check_logprobs_close(
    *,
    outputs_0_lst: Sequence[Sequence[Any]],
    outputs_1_lst: Sequence[Sequence[Any]],
    name_0: str,
    name_1: str,
    num_outputs_0_skip_tokens: int = 0,
    warn_on_mismatch: bool = True,
    always_check_logprobs: bool = False,
    near_tie_tol: float = 0.0,
    atol: float | None = None,
) -> None:
    """Where two `(token_ids, text, logprobs)` first part, each side's token must be in the other's top k.

    Args:
        num_outputs_0_skip_tokens: Drop this many tokens from the start of each first output.
        warn_on_mismatch: Warn when outputs part, or their texts differ, within what is allowed.
        always_check_logprobs: Apply the rule at every position up to there too.
        near_tie_tol: Also take a token that is not in the other side's top k, if the side that chose it
            has the other's token within this many nats of it.
        atol: Up to and at that position, logprobs that both sides give may differ by at most this.
            Outputs that never part must also be of one length.
    """
    __tracebackhide__ = True
    if num_outputs_0_skip_tokens < 0:
        raise ValueError(f"num_outputs_0_skip_tokens is {num_outputs_0_skip_tokens}. It cannot be negative.")
    compared = 0
    for number, one, other in _paired(outputs_0_lst, outputs_1_lst, name_0, name_1):
        if len(one) != len(other):
            raise AssertionError(
                f"Output {number} has {len(one)} parts from {name_0} and {len(other)} from {name_1}"
            )
        if len(one) not in (3, 4):
            raise ValueError(f"Output {number} has {len(one)} parts. It must be (token_ids, text, logprobs).")
        texts = f"\n  {name_0}: {one[1]!r}\n  {name_1}: {other[1]!r}"
        if len(one) == 4 and (problem := _prompt_problem(one[3], other[3], atol)):
            raise AssertionError(f"Output {number}: {problem}{texts}")
        steps = zip(_steps(one)[num_outputs_0_skip_tokens:], _steps(other), strict=False)
        parted = None
        for position, (first, second) in enumerate(steps):
            compared += 1
            parted = position if first[0] != second[0] else None
            problem = _value_problem(first[1], second[1], atol)
            if not problem and (parted is not None or always_check_logprobs):
                problem = _rank_problem(first, second, (name_0, name_1), near_tie_tol)
            if problem:
                raise AssertionError(f"Output {number}, token {position}: {problem}{texts}")
            if parted is not None:
                break
        # Rows are counted, since a sanitizer may have added or removed tokens.
        lengths = len((one[2] or [])[num_outputs_0_skip_tokens:]), len(other[2] or [])
        if atol is not None and parted is None and (lengths[0] != lengths[1] or not lengths[0]):
            raise AssertionError(
                f"Output {number}: {name_0} has logprobs for {lengths[0]} tokens and {name_1} for "
                f"{lengths[1]}, so atol cannot be checked to the end{texts}"
            )
        if warn_on_mismatch and (parted is not None or one[1] != other[1]):
            what = "the texts differ" if parted is None else f"the outputs part at token {parted}"
            warnings.warn(f"Output {number}: {what}{texts}", stacklevel=2)
    if outputs_0_lst and not compared:
        warnings.warn("The outputs have no tokens, so nothing was compared.", stacklevel=2)


def check_embeddings_close(
    *,
    embeddings_0_lst: Sequence[Any],
    embeddings_1_lst: Sequence[Any],
    name_0: str,
    name_1: str,
    tol: float = 1e-3,
) -> None:
    """The cosine of each pair of vectors must be at least `1 - tol`. Their lengths are not compared."""
    __tracebackhide__ = True
    for number, *pair in _paired(embeddings_0_lst, embeddings_1_lst, name_0, name_1):
        one, other = ([float(value) for value in vector] for vector in pair)
        if len(one) != len(other):
            raise AssertionError(
                f"Embedding {number} has {len(one)} values from {name_0} and {len(other)} from {name_1}"
            )
        lengths = math.hypot(*one) * math.hypot(*other)
        cosine = sum(a * b for a, b in zip(one, other, strict=True)) / lengths if lengths else math.nan
        if not cosine >= 1 - tol:
            raise AssertionError(
                f"Embedding {number}: the cosine is {cosine:.6f}, and the least allowed is {1 - tol:g}"
                f"\n  {name_0}: {one[:8]}\n  {name_1}: {other[:8]}"
            )


def _paired(
    first: Sequence[Any], second: Sequence[Any], name_0: str, name_1: str
) -> Iterator[tuple[int, Any, Any]]:
    __tracebackhide__ = True
    if len(first) != len(second):
        raise AssertionError(f"{name_0} gave {len(first)} outputs and {name_1} gave {len(second)}")
    if not len(first):
        warnings.warn("There are no outputs, so nothing was compared.", stacklevel=3)
    for number, (one, other) in enumerate(zip(first, second, strict=True)):
        yield number, one, other


def _steps(output: Sequence[Any]) -> list[tuple[int, Row | None]]:
    """A sanitizer may have added or removed tokens and left the logprobs as they were."""
    tokens, rows = output[0], output[2] or []
    return [
        (token, rows[position] if position < len(rows) else None) for position, token in enumerate(tokens)
    ]


def _value(entry: Any) -> float:
    return float(getattr(entry, "logprob", entry))


def _rank_problem(
    first: tuple[int, Row | None], second: tuple[int, Row | None], names: tuple[str, str], near_tie_tol: float
) -> str | None:
    for (token, own_row), (other_token, row), (name, other_name) in (
        (first, second, names),
        (second, first, names[::-1]),
    ):
        if own_row is None or row is None:
            return f"{name if own_row is None else other_name} has no logprobs here"
        has_both = near_tie_tol > 0 and token in own_row and other_token in own_row
        is_near_tie = has_both and abs(_value(own_row[token]) - _value(own_row[other_token])) <= near_tie_tol
        if token not in row and not is_near_tie:
            top = ", ".join(f"{key}: {_value(entry):.3f}" for key, entry in row.items())
            return f"{name} chose {token}, which is not among the best of {other_name} ({top})"
    return None


def _value_problem(first: Row | None, second: Row | None, atol: float | None) -> str | None:
    if any(math.isnan(_value(entry)) for row in (first, second) for entry in (row or {}).values()):
        return "a logprob is NaN"
    if atol is None:
        return None
    if not first or not second or not first.keys() & second.keys():
        return "the two sides have no logprobs in common, so atol cannot be checked"
    for token in first.keys() & second.keys():
        one, other = _value(first[token]), _value(second[token])
        if not abs(one - other) <= atol:
            return f"the logprob of {token} is {one:.6g} against {other:.6g}, and atol is {atol:g}"
    return None


def _prompt_problem(first: Any, second: Any, atol: float | None) -> str | None:
    if (first is None) != (second is None):
        return "only one side has prompt logprobs"
    if atol is not None and len(first or []) != len(second or []):
        return f"the prompts have {len(first)} and {len(second)} tokens"
    for position, (one, other) in enumerate(zip(first or [], second or [], strict=False)):
        if (one is None) != (other is None) or (one and one.keys() != other.keys()):
            return f"at token {position} of the prompt, the best tokens differ: {one} against {other}"
        if one and (problem := _value_problem(one, other, atol)):
            return f"at token {position} of the prompt, {problem}"
    return None
