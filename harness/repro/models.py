"""Smaller models that a script can build: a tiny twin with seeded weights, or a model's first layers."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.checking.plan import CheckPlan
from harness.checkpoints.checkpoint import Checkpoint
from harness.checkpoints.model_files import WEIGHT_SUFFIXES, loadable_files
from harness.core.errors import EngineError, InputError
from harness.core.result import Location
from harness.engines.base import Side
from harness.engines.hf.engine import TINY, HfEngine
from harness.families import family_for
from harness.repro.templates import render
from harness.tiny.shrinking.layers import renumbered
from harness.tiny.vision.description import tower_renames

ALREADY_TINY = 100 << 20
"""In bytes of weights. Such a model's twin has the same config."""


@dataclass(frozen=True)
class Recipe:
    """How a script builds its checkpoint."""

    name: str
    source: Checkpoint
    config: dict[str, Any]
    folder: Path
    """Where it is built for the trials. It has the tokenizer's and the processor's files from the start."""
    keeps_weights: bool = False

    @property
    def renames(self) -> dict[str, str]:
        return tower_renames(str((self.config.get("vision_config") or {}).get("model_type")))


def recipes(plan: CheckPlan, place: Location | None, folder: Path) -> Iterator[Recipe]:
    """The smallest first."""
    source = plan.family.checkpoint
    if source.adapters or source.identity != plan.candidate.checkpoint.identity:
        return
    twin = folder / "twin"
    if source.weight_bytes <= ALREADY_TINY and not source.quantised:
        _copy_small_files(source, twin)
    elif not _write_shrunk(plan, twin):
        twin = folder / "none"
    if config := Checkpoint("", twin).config:
        yield Recipe("a tiny twin", source, config, twin)
    layers = 1 + (place.layer or 0 if place and place.part == "decoder" else 0)
    if layers < source.layers and not source.quantised:
        _copy_small_files(source, folder / "first")
        config = first_layers(source.config, source.layers, layers)
        name = "its first layer" if layers == 1 else f"its first {layers} layers"
        yield Recipe(name, source, config, folder / "first", keeps_weights=True)


def first_layers(config: dict[str, Any], count: int, kept: int) -> dict[str, Any]:
    text = {"text_config": first_layers(own, count, kept)} if (own := config.get("text_config")) else {}
    return config | renumbered(config, {}, count, range(kept)) | text


def small_files(checkpoint: Checkpoint) -> list[Path]:
    files = loadable_files(checkpoint.folder)
    return [f for f in files if f.suffix not in WEIGHT_SUFFIXES and not f.name.endswith(".index.json")]


def _copy_small_files(source: Checkpoint, folder: Path) -> None:
    for file in small_files(source):
        (copy := folder / file.relative_to(source.folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _write_shrunk(plan: CheckPlan, folder: Path) -> bool:
    arguments = {"source": str(plan.family.checkpoint.folder), "folder": str(folder)}
    try:
        HfEngine().call(
            TINY, "shrink", plan.options.timeout, trusts=plan.options.trust_remote_code, **arguments
        )
    except (EngineError, InputError):  # No rule shrinks it.
        return False
    return True


def built(plan: CheckPlan, recipe: Recipe) -> CheckPlan | None:
    """The plan on that model, which the script's own code has built. None if it cannot be built."""
    trusts = plan.options.trust_remote_code
    code = render("build", recipe=recipe, trusts=trusts, takes_images=recipe.source.takes_images)
    engine = plan.reference.engine
    assert isinstance(engine, HfEngine)
    try:
        arguments = {"code": code, "config": json.dumps(recipe.config), "source": str(recipe.source.folder)}
        engine.call(TINY, "build_as_script", plan.options.timeout, folder=str(recipe.folder), **arguments)
    except EngineError:
        return None
    family = family_for(Checkpoint(recipe.name, recipe.folder))

    def moved(side: Side) -> Side:
        return replace(side, family=family, cached=False, streamed=False)

    reference = moved(plan.reference)
    return replace(
        plan, family=family, reference=reference, candidate=moved(plan.candidate), float32_reference=reference
    )
