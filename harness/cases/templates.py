"""What a chat template reads, found from its text, and what it makes of a conversation."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness.core.case import Turn

_EXTENSIONS = ["jinja2.ext.loopcontrols"]
_FUNCTIONS = ("raise_exception", "strftime_now")
_GIVEN = {"messages", "add_generation_prompt", "continue_final_message", "tools", *_FUNCTIONS}
_VALUES: dict[str, list[Any]] = {
    "documents": [[{"title": "Tides", "text": "At Brest, high tide is at 14:05."}]],
    "reasoning_effort": ["low"],
    "date_string": ["1 May 2020"],
    "thinking_budget": [512],
}


def parse_template(text: str) -> nodes.Template:
    """Raises jinja2.TemplateSyntaxError. Transformers' own `generation` tag only marks a span."""
    text = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", text)
    return jinja2.Environment(extensions=_EXTENSIONS).parse(text)


def template_variables(text: str) -> set[str]:
    try:
        return meta.find_undeclared_variables(parse_template(text))
    except jinja2.TemplateError:
        return set()  # The engines will say what is wrong with it.


def template_options(text: str) -> Iterator[tuple[str, Any]]:
    """Each option that it reads, with values to try. What is printed gets text, and the rest is a switch."""
    names = [name for name in sorted(template_variables(text) - _GIVEN) if not name.endswith("_token")]
    if not names:
        return
    tree = parse_template(text)
    used = [node for kind in (nodes.Output, nodes.Add, nodes.Concat) for node in tree.find_all(kind)]
    printed = {
        child.name for node in used for child in node.iter_child_nodes() if isinstance(child, nodes.Name)
    }
    # A name that the template itself sets in some branch is its own, unless it first asks if it was given.
    asked = {
        test.node.name
        for test in tree.find_all(nodes.Test)
        if test.name in ("defined", "undefined") and isinstance(test.node, nodes.Name)
    }
    own = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "store"} - asked
    for name in names:
        if name in _VALUES:
            yield from ((name, value) for value in _VALUES[name])
        elif name not in own and not name.endswith("tools"):
            yield from ((name, value) for value in (["Brest"] if name in printed else [True, False]))


def rendered(text: str, turns: Sequence[Turn], arguments: dict[str, Any]) -> str | None:
    """Roughly as an engine would, for choosing cases. None if the template cannot use our made-up values."""
    given = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>", "strftime_now": str}
    found = []
    for as_content in (str, lambda words: [{"type": "text", "text": words}]):
        messages = [{"role": turn.role, "content": as_content(turn.text), **turn.fields} for turn in turns]
        with suppress(Exception):
            found.append(_compiled(text).render(messages=messages, **given | arguments))
    return "\n".join(found) if found else None


@lru_cache(maxsize=4)
def _compiled(text: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(extensions=_EXTENSIONS)
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, default=str)
    return environment.from_string(parse_template(text))
