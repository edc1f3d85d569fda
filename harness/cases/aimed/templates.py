"""Conversations that two chat templates render differently."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import jinja2
from jinja2 import nodes

from harness.cases.edge import conversation_cases, request_cases
from harness.cases.templates import parse_template, rendered
from harness.core.case import IMAGE_MARK, Case, Turn

MOST = 4


def template_cases(reference: str, candidate: str) -> list[Case]:
    """Each shows another part of the difference. If a template cannot run here, plain ones are tried."""
    if reference == candidate:
        return []
    plain = [case for case in _probes(reference, candidate) if not case.raw]
    if None in (_render(reference, plain[0]), _render(candidate, plain[0])):
        return plain[1 : MOST + 1]
    found: dict[tuple[frozenset[str], ...], Case] = {}
    for case in plain:
        one, other = (_render(template, case) for template in (reference, candidate))
        if one != other:
            lines, other_lines = (frozenset((text or "").splitlines()) for text in (one, other))
            found.setdefault((lines - other_lines, other_lines - lines), case)
    return list(found.values())[:MOST]


def _render(template: str, case: Case) -> str | None:
    chat = dict(case.settings.get("chat", {}))
    chat["add_generation_prompt"] = not chat.pop("continue_final_message", False)
    return rendered(template, case.turns, {**chat.pop("chat_template_kwargs", {}), **chat})


def _probes(reference: str, candidate: str) -> Iterator[Case]:
    question, answer = Turn("user", "How does a compass work?"), Turn("assistant", "Its needle points north.")
    yield Case("one question", (question,))
    yield from conversation_cases()
    yield from {c.name: c for template in (candidate, reference) for c in request_cases(template)}.values()
    system = Turn("system", "Answer briefly.")
    yield Case("a later system message", (system, question, answer, system, question))
    yield Case("two questions in a row", (question, question))
    yield Case("a long conversation", (*(question, answer) * 6, question))
    thought = Turn("assistant", answer.text, fields={"reasoning_content": "Think of magnets."})
    yield Case("an answer with reasoning", (question, thought, question))
    texts = {
        "spaces around it": " \n Go on. \n",
        "thinking": "<think>\nHm.\n</think>\n\nGo on.",
        "case": "Go ON é",
    }
    # A template that looks for a word in a message has that word among its constants.
    texts |= {repr(word): f"Go {word} on. {word}" for word in sorted(_words(reference) | _words(candidate))}
    for name, text in texts.items():
        yield Case(f"a question with {name}", (Turn("user", text),))
        yield Case(f"a system message with {name}", (Turn("system", text), question))
        yield Case(f"an answer with {name}", (question, Turn("assistant", text), question))


def _words(template: str) -> set[str]:
    with suppress(jinja2.TemplateError):
        users = parse_template(template).find_all((nodes.Compare, nodes.Call, nodes.Filter))
        found = (constant.value for node in users for constant in node.find_all(nodes.Const))
        return {
            word for word in found if isinstance(word, str) and 0 < len(word) < 40 and IMAGE_MARK not in word
        }
    return set()
