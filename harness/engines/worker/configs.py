"""A whole config as flat data, so that the judge can tell which of its keys two sides resolved differently.

Engines rewrite parts of a config as they load it. So beside what it `resolved` to, a side reports what was
`stated` to it, in files and overrides, and only the keys that were stated differently are compared.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.secrets import hide
from harness.core.system.files import digest

ROPES = ("rope_scaling", "rope_parameters")
BESIDE_ROPE = ("rope_theta", "partial_rotary_factor")
"""Older configs have these next to the rope's other parameters, and newer ones among them."""
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
WHOLE = ("quantization_config", "compression_config", "id2label", "label2id", "auto_map", "vocabulary_map")
"""Mappings that are one setting each."""
LONGEST_VALUE = 2000


def config_report(
    config: Any, folder: str, overrides: Mapping[str, Any] | None = None, code: Iterable[str] = ()
) -> dict[str, Any]:
    """`code` are the files of the model that runs, if it is not Transformers' own."""
    stated, resolved = flat(_read(folder, "config.json")), flat(config)
    read = {word for file in {*_sources(config), *code} for word in re.findall(r"\w+", _text(file))}
    overridden = flat(overrides or {})
    report = {
        "stated": stated,
        "overrides": overridden,
        "processor files": flat({name: _read(folder, name) for name in PROCESSOR_FILES}),
        "resolved": resolved,
        "aliases": dict(getattr(config, "attribute_map", None) or {}),
        "unread": sorted({path.rpartition(".")[2] for path in (*stated, *overridden)} - read),
    }
    return hide(report)


def flat(config: Any, prefix: str = "") -> dict[str, Any]:
    """Each value under a dotted path. A rope's parameters are under `rope`, wherever the config has them."""
    data = config.to_dict() if hasattr(config, "to_dict") else config
    found: dict[str, Any] = {}
    for key, value in sorted(data.items(), key=lambda item: item[0] in ROPES):
        name = (
            "rope" if key in ROPES else f"rope.{key}" if key in BESIDE_ROPE and "rope." not in prefix else key
        )
        if (isinstance(value, Mapping) or hasattr(value, "to_dict")) and key not in WHOLE:
            found |= flat(value, f"{prefix}{name}.")
        elif key == "type" and "rope." in prefix:
            found.setdefault(f"{prefix}rope_type", value)
        elif key not in ROPES and not str(key).startswith("_"):
            found[f"{prefix}{name}"] = _as_data(value)
    return found


def _as_data(value: Any) -> Any:
    """A long table, such as an audio model's filters, is known by its digest."""

    def plain(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else getattr(item, "value", None) or str(item)

    text = json.dumps(value, default=plain, skipkeys=True)
    is_plain = len(text) <= LONGEST_VALUE and not re.search(r"\b(NaN|Infinity)\b", text)
    return (
        json.loads(text) if is_plain else text if len(text) < 80 else f"digest {digest(text.encode())[:12]}"
    )


def _sources(config: Any) -> Iterator[str]:
    """The files of its class and of those of its parts, with the modelling code next to them."""
    with suppress(TypeError):
        own = Path(inspect.getfile(type(config)))
        yield from map(str, [own, *own.parent.glob("modeling_*.py")])
    for part in vars(config).values():
        if hasattr(part, "model_type"):
            yield from _sources(part)


def _read(folder: str, name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(Path(folder, name).read_bytes())) if folder else {}
    return {}


def _text(file: str) -> str:
    with suppress(OSError):
        return Path(file).read_text(errors="replace")
    return ""
