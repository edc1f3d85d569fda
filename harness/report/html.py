"""The HTML report: one file that needs no network.

The template writes the verdict and its reasons, so they can be read with scripts off. The script draws the
grid, the charts and the cases.
"""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from harness.core.result import Result
from harness.report import blocks, closeness, lead, subject, view, wording
from harness.report.wording import pooling

STYLES = ("base.css", "summary.css", "cases.css")
SCRIPTS = ("dom.js", "links.js", "charts.js", "tokens.js", "grid.js", "cases.js", "main.js")


def render_html(results: Sequence[Result]) -> str:
    ordered = sorted(results, key=view.result_severity)
    return render_page("report", ordered, counts=Counter(map(subject.outcome, ordered)))


def render_page(name: str, results: Sequence[Result], **context: Any) -> str:
    """`name` is a template, which may have a style and a script of its own name."""
    own = [file.name for file in (files("harness.report") / "page").iterdir() if file.name.startswith(name)]
    style, script = (
        "\n".join(map(_source, [*shared, *(file for file in own if file.endswith(suffix))]))
        for shared, suffix in ((STYLES, ".css"), (SCRIPTS, ".js"))
    )
    template = _environment().get_template(f"{name}.html")
    return template.render(
        **context,
        view=view,
        blocks=blocks,
        closeness=closeness,
        wording=wording,
        lead=lead,
        headlines=subject,
        pooling=pooling,
        results=results,
        data=view.script_data(results),
        style=Markup(style),
        script=Markup(script),
        policy=(
            f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}; "
            "base-uri 'none'; form-action 'none'"
        ),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup is what the templates made themselves. All other text is the user's or a model's.
        finalize=lambda value: view.visible(value) if type(value) is str else value,
    )
    environment.filters["number"] = view.number
    environment.filters["percent"] = view.percent
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _source(name: str) -> str:
    return (files("harness.report") / "page" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
