"""Takes the secrets of a check's options out of whatever its result quotes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.result import Result
from harness.core.secrets import covered, keys_in_environment, places_of, secrets_in, spellings
from harness.engines.server.serve_option import deployment_of

WORDS = {"errors", "notes", "changes", "error", "note", "reason", "causes", "settings", "summary", "evidence"}
QUOTES = {"message", "excerpts", "prompts", "reference_text", "candidate_text", "reference_own_text"}
"""These may hold a part of a prompt, and so a part of a secret that a chat template wrote there."""
COMMANDS = {"command", "reproduce"}
PARTS = {"reference", "candidate", "findings", "cases", "explanation", "quantised_run", "reduced"}


def hide_in_result(result: Result, options: Options) -> None:
    """An engine, a server or a template may repeat what it was given."""
    if not (secrets := secrets_of(options)):
        return
    # A command has hidden its arguments' own secrets, and must otherwise stay as it can be run.
    spelled = dict.fromkeys(COMMANDS, spellings(_in_names(options)))
    spelled |= dict.fromkeys(WORDS, spellings(secrets))
    spelled |= dict.fromkeys(QUOTES, spellings(secrets, in_part=True))
    spelled["bug_report"] = spelled["message"]
    _hide_in(result, spelled)


def secrets_of(options: Options) -> set[str]:
    given = [options.engine_args, options.candidate_args, options.reference_args]
    given += [options.processor_args, options.template_args, *_of_server(options)]
    return {*_in_names(options), *secrets_in(given), *keys_in_environment()}


def _in_names(options: Options) -> set[str]:
    named = [options.model, options.candidate_model, *options.adapters, *options.files]
    return set(secrets_in([name for name in named if isinstance(name, str)]))


def _of_server(options: Options) -> list[dict[str, Any]]:
    with suppress(InputError):
        deployment = deployment_of(options) if options.serve else None
        return [deployment.settings, deployment.variables] if deployment else []
    return []


def _hide_in(part: Any, spelled: dict[str, set[str]]) -> None:
    for each in part if isinstance(part, list) else ():
        _hide_in(each, spelled)
    for name in (item.name for item in fields(part)) if is_dataclass(part) else ():
        if name in spelled:
            setattr(part, name, _hidden(getattr(part, name), spelled[name]))
        elif name in PARTS:
            _hide_in(getattr(part, name), spelled)


def _hidden(value: Any, spelled: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(item, spelled) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_hidden(item, spelled) for item in value)
    return covered(value, places_of(spelled, value)) if isinstance(value, str) else value
