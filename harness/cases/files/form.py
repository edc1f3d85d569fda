"""What a kind of check declares about its rows, and the gathering of a row's keys into its fields.

Each key is applied, or refused with a reason, or named as set aside.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from harness.cases.files.text import MAX_BYTES
from harness.cases.files.values import TO_IGNORE, is_blank, names_media, plain_name
from harness.core.errors import InputError
from harness.core.secrets import hide, without_credentials

Model = TypeVar("Model", bound=BaseModel)


class Fields(NamedTuple):
    values: dict[str, Any]
    keys: dict[str, str]
    """The key that the user gave each field, also where its value is blank."""
    set_aside: list[str]


@dataclass(frozen=True, kw_only=True)
class Form:
    """A key matches a name here whatever its case and spacing. One that starts with _ is ignored."""

    names: Mapping[str, Sequence[str]]
    """Each field's aliases."""
    numbered: Mapping[str, str] = field(default_factory=dict)
    """Aliases that a number may follow, as in `image_2`, each with its field."""
    meaning: Callable[[str, str, dict[str, Any]], str | None] = lambda field, key, row: field
    """The field that an alias stands for in this row, where that depends on the row."""
    label: str = "id"
    """The field for which a row may give several values. The last stands."""
    may_be_empty: Collection[str] = ()
    """Fields for which an empty text or list is a value, unless it is a table's blank cell."""
    content: frozenset[str]
    """A table's header names one of these fields."""
    header: str
    """An example of one."""
    envelopes: Sequence[str]
    """Keys of objects whose own keys count as the row's, from the outermost on."""
    envelope_wins: bool = True
    refused: Mapping[str, str] = field(default_factory=dict)
    """Names that cannot be applied, each with the reason or the remedy."""
    idle: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The values, as lower-case text, at which one of those does nothing and is only set aside."""
    names_media: Callable[[Any], bool] = names_media
    media_remedy: str
    often_misspelt: Sequence[str] = ()
    closeness: float = 0.8
    never_misspelt: str = ""
    """A pattern for the plain names that are close to one of those, and mean something else."""
    has_pairs: bool = False
    """Whether a list of two texts is a row."""
    holds: str = "cases"
    max_bytes: float = MAX_BYTES

    def field_of(self, key: str) -> str | None:
        """The field that a key or a column's heading stands for."""
        if key.startswith("_"):
            return None
        plain = plain_name(key)
        return self._fields.get(plain) or self.numbered.get(re.sub(r"\d{1,3}$", "", plain))

    def unwrapped(self, row: dict[str, Any]) -> dict[str, Any]:
        row = dict(row)
        for name in self.envelopes:
            if isinstance(row.get(name), dict):
                inner = row.pop(name)
                row = row | inner if self.envelope_wins else inner | row
        return row

    def gather(self, row: dict[str, Any], is_table: bool = False) -> Fields:
        values, keys, set_aside = found = Fields({}, {}, [])
        for key, value in row.items():
            name = self.field_of(key)
            name = name and self.meaning(name, key, row)
            if is_blank(value) and (is_table or name not in self.may_be_empty or value not in ("", [])):
                keys.setdefault(name or "", key)
            elif name is None:
                if not key.startswith("_"):
                    self._check_unknown(key, value)
                    set_aside.append(key)
            elif name != self.label and values.get(name, value) != value:
                raise InputError(f"{keys[name]!r} and {key!r} are the same field. Keep one.")
            else:
                values[name], keys[name] = value, key
        return found

    @cached_property
    def _fields(self) -> dict[str, str]:
        return {plain_name(alias): name for name, aliases in self.names.items() for alias in aliases}

    @cached_property
    def _refused(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.refused}

    @cached_property
    def _misspelt(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.often_misspelt}

    def _check_unknown(self, key: str, value: Any) -> None:
        """Other keys are the user's own notes, unless they look like a part of the request."""
        plain = plain_name(key)
        refused = self._refused.get(plain)
        if refused and str(value).lower() not in self.idle.get(refused, ()):
            raise InputError(f"The field {key!r} is not supported. {self.refused[refused]} {TO_IGNORE}")
        if self.names_media(value):
            raise InputError(f"The unknown field {key!r} names a media file. {self.media_remedy} {TO_IGNORE}")
        if refused or re.fullmatch(self.never_misspelt, plain):
            return
        if close := difflib.get_close_matches(plain, self._misspelt, 1, self.closeness):
            raise InputError(f"Unknown field {key!r}. Did you mean {self._misspelt[close[0]]!r}? {TO_IGNORE}")


def validated(model: type[Model], values: dict[str, Any], keys: dict[str, str]) -> Model:
    """An error names a field by its key in `keys`, as the user wrote it."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(_describe(error, keys)) from None


def _describe(error: ValidationError, keys: dict[str, str]) -> str:
    first = error.errors()[0]
    field, *inner = first["loc"] or ("the row",)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in inner)
    place = keys.get(str(field), str(field)) + "".join(steps)
    if first["type"] == "value_error":
        return f"{place}: " * bool(first["loc"]) + str(first["ctx"]["error"])
    if first["type"] == "missing":
        return f"{place} is missing. Add it."
    expected = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    given = without_credentials(first["input"]) if isinstance(first["input"], str) else hide(first["input"])
    return f"{place} is {repr(given)[:60]}. {expected}."
