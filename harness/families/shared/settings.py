"""What a recipe needs to know of a checkpoint's image processor."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

_ALWAYS_ON = ("do_resize", "do_rescale", "do_normalize")
_NOT_FOR_THE_RECIPE = ("backend", "use_fast")
"""These choose an implementation, which a recipe is there to judge."""


def flat_args(processor_args: Mapping[str, Any]) -> dict[str, Any]:
    """A processor takes its image arguments bare or under `images_kwargs`."""
    args = {**processor_args, **processor_args.get("images_kwargs", {})}
    return {key: value for key, value in args.items() if key not in ("images_kwargs", *_NOT_FOR_THE_RECIPE)}


def recipe_settings(
    config: Mapping[str, Any], processor_args: Mapping[str, Any], understood: Collection[str]
) -> dict[str, Any] | None:
    """The processor's config with a user's arguments, or None if they ask for what the recipe lacks.

    No opinion is better than one that blames an engine for obeying the user.
    """
    args = flat_args(processor_args)
    if not config or any(key not in understood for key in args):
        return None
    if any(config.get(step) is False for step in _ALWAYS_ON):
        return None
    return {key: value for key, value in {**config, **args}.items() if value is not None}
