"""What is special about each kind of model, and the registry that chooses among them.

A family is a module here, or a folder with a `family.py`. All of those are imported to find the families,
so what needs torch, such as a reference or a tiny checkpoint, goes in the folder's other files.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from harness.core.errors import InputError, loaded
from harness.families.base import Family

if TYPE_CHECKING:
    from harness.checkpoints.checkpoint import Checkpoint

__all__ = ["Family", "family_for", "register_family", "write_tiny"]

ENTRY_POINT_GROUP = "vllm_parity.families"
_NOT_FAMILIES = ("shared",)

_F = TypeVar("_F", bound=type[Family])
_registered: list[type[Family]] = []


def register_family(family: _F) -> _F:
    """Use `family` for the models whose `model_type` it lists. Works as a class decorator.

    It wins over the built-in families, those from entry points and those registered before it.
    """
    _validate(family)
    _registered.insert(0, family)
    return family


def family_for(checkpoint: Checkpoint) -> Family:
    """The family that the checkpoint's `model_type` selects, or the generic one."""
    model_type = checkpoint.config.get("model_type")
    chosen = next((family for family in all_families() if model_type in family.model_types), Family)
    return chosen(checkpoint)


def all_families() -> list[type[Family]]:
    """In order of precedence."""
    return [*_registered, *_installed(), *_built_in()]


@cache
def _built_in() -> list[type[Family]]:
    found = (info for info in pkgutil.iter_modules(__path__) if info.name not in _NOT_FAMILIES)
    names = [f"{info.name}.family" if info.ispkg else info.name for info in found]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [family for module in modules for family in _defined_in(module)]


@cache
def _installed() -> list[type[Family]]:
    """An entry point names a family, or a module that defines or registers some."""
    families = []
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        with loaded(point) as found:
            families += _defined_in(found) if isinstance(found, ModuleType) else [_validate(found)]
    return families


def _defined_in(module: ModuleType) -> list[type[Family]]:
    """A class that lists no model types of its own is a base for others."""
    own = (one for _, one in inspect.getmembers(module, inspect.isclass) if one.__module__ == module.__name__)
    return [_validate(one) for one in own if issubclass(one, Family) and vars(one).get("model_types")]


def _validate(family: object) -> type[Family]:
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise InputError(f"{family!r} is not a subclass of Family. Pass the class itself, not an instance.")
    types, limit = family.model_types, family.max_images
    rules = {
        'a `name` of its own, such as "my-model"': (
            isinstance(family.name, str) and family.name not in ("", Family.name)
        ),
        '`model_types` as a tuple of config.json\'s `model_type` values, such as ("my_model",)': (
            isinstance(types, tuple | list) and types and all(isinstance(item, str) for item in types)
        ),
        "`default_prompt` as text": isinstance(family.default_prompt, str),
        "`max_images` as None or a whole number of 0 or more": (
            limit is None or (isinstance(limit, int) and limit >= 0)
        ),
        "`engine_args` as a mapping": isinstance(family.engine_args, Mapping),
        "`prompt` as a method": callable(family.prompt),
        "`sanitize` as a method": callable(family.sanitize),
    }
    for need, met in rules.items():
        if not met:
            raise InputError(f"The family {family.__module__}.{family.__qualname__} needs {need}.")
    return family
