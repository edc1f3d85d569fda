"""A server's own configuration: the YAML of `vllm serve --config`, or a `vllm serve` line.

vLLM's own parser gets the words as they are. They are read here only for what a plan must know beforehand.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from harness.core.errors import InputError

COMMANDS = re.compile(r"(\S*/)?(vllm serve|python[\d.]* -m vllm\.entrypoints\.\S*api_server\S*)")
FORMS = 'Give the YAML file of `vllm serve --config`, or a quoted line: --serve "vllm serve MODEL ...".'
NOT_ALONE = ("headless", "grpc", "data_parallel_address", "kv_events_config", "kv_transfer_config")
"""With any of these it has no OpenAI routes, or talks to other machines."""
SUFFIXES = {"k": 1000, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


@dataclass(frozen=True)
class Deployment:
    words: list[str]
    """Those after `vllm serve`."""
    variables: dict[str, str]
    settings: dict[str, Any]
    """By the names of vLLM's arguments, with underscores."""

    @property
    def model(self) -> str:
        return str(self.settings["model"])

    @property
    def context(self) -> int | None:
        found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(self.settings.get("max_model_len")))
        return int(float(found[1]) * SUFFIXES.get(found[2], 1)) if found else None

    @property
    def keys(self) -> list[str]:
        return [*map(str, _listed(self.settings.get("api_key") or self.variables.get("VLLM_API_KEY")))]

    @property
    def adapters(self) -> list[str]:
        modules = map(_value, _listed(self.settings.get("lora_modules")))
        return [
            one.get("path", "") if isinstance(one, dict) else str(one).partition("=")[2] for one in modules
        ]


def read_deployment(given: str | Path, added: Mapping[str, Any]) -> Deployment:
    """`added` are further arguments, which win over its own."""
    variables, words = _split(str(given))
    words += [word for name, value in added.items() for word in _flag(name, value)]
    settings = _settings(words)
    if config := settings.pop("config", None):
        settings = _read_yaml(Path(config)) | settings
    if not settings.get("model"):
        raise InputError("--serve names no model. Put it after `vllm serve`, or as `model:` in the YAML.")
    spread = [name for name in NOT_ALONE if settings.get(name) and "Offloading" not in str(settings[name])]
    if spread := spread + ["nnodes"] * (settings.get("nnodes", 1) != 1):
        raise InputError(
            f"--serve starts one server on loopback, which {spread[0].replace('_', '-')} rules out. Start "
            "it yourself, and give its URL as --candidate."
        )
    return Deployment(words, variables, settings)


def _split(given: str) -> tuple[dict[str, str], list[str]]:
    if not re.search(r"\s(serve|-m)\s", f"{given} "):
        if not given.endswith((".yaml", ".yml")):
            raise InputError(f"--serve is neither a .yaml file nor a `vllm serve` line. {FORMS}")
        return {}, ["--config", str(Path(given).expanduser())]
    try:
        words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", given))
    except ValueError as error:
        raise InputError(f"--serve cannot be split into words: {error}. Check its quotes.") from None
    before = list(takewhile(lambda word: word in ("env", "exec") or re.match(r"\w+=", word), words))
    words = words[len(before) :]
    count = next((n for n in (2, 3) if COMMANDS.fullmatch(" ".join(words[:n]))), 0)
    if not count:
        raise InputError(f"--serve does not begin with `vllm serve`. {FORMS}")
    if for_shell := re.search(r"(?m)\$[{(]?[A-Za-z_]\w*|^(\d?>|[&|;<]+$)", "\n".join([*before, *words])):
        raise InputError(
            f"--serve holds {for_shell[0]}, which only a shell understands. Write it out, or leave it out."
        )
    return dict(word.split("=", 1) for word in before if "=" in word), words[count:]


def _settings(words: Sequence[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"model": words[0]} if words and not _is_flag(words[0]) else {}
    for at, word in enumerate(words):
        if not _is_flag(word):
            continue
        flag, has_value, own = word.lstrip("-").partition("=")
        values = [own] if has_value else list(takewhile(lambda one: not _is_flag(one), words[at + 1 :]))
        name, *path = flag.split(".")
        name, value = name.replace("-", "_"), _value(values[0]) if len(values) == 1 else values or True
        if name.startswith("no_") and not values:
            name, value = name[3:], False
        place, keys = found, [name, *path]
        for key in keys[:-1]:
            place[key] = place[key] if isinstance(place.get(key), dict) else {}
            place = place[key]
        place[keys[-1]] = values[0] if name in ("revision", "api_key") and len(values) == 1 else value
    return found


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        found = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"The server's config {path} cannot be read: {error.strerror}. Check its path."
        ) from None
    except yaml.YAMLError as error:
        # The error would quote the line, which may hold a key.
        line = f" at line {error.problem_mark.line + 1}" if getattr(error, "problem_mark", None) else ""
        raise InputError(f"The server's config {path} is not valid YAML{line}. Correct it.") from None
    if not isinstance(found, dict) or {"apiVersion", "services"} & found.keys():
        raise InputError(f"{path} is not a list of vLLM's arguments, as in `model: org/name`. {FORMS}")
    return {str(name).replace("-", "_"): _value(value) for name, value in found.items()}


def _flag(name: str, value: Any) -> Iterator[str]:
    yield f"--{'no-' * (value is False)}{name.replace('_', '-')}"
    if not isinstance(value, bool):
        values = value if isinstance(value, list) else [value]
        yield from (one if isinstance(one, str) else json.dumps(one) for one in values)


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


def _value(given: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(given)
    return given


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
