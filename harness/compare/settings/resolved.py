"""The settings that two sides resolved differently, and which of those can change an output.

Each is named. One that can change an output is a finding even if no case showed it, since the cases are
only a sample. See docs/verdict.md.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from harness.compare.settings import config_keys as keys
from harness.compare.settings.config_keys import leaf, same
from harness.compare.settings.setups import differing_settings
from harness.core.evidence import Evidence
from harness.core.reported import CONFIG, KEYS_OF, PIXEL_SETTINGS, PROCESSOR
from harness.core.result import Finding, Setup, Stage

SETTING = "setting"
"""The code of such a finding."""
STRETCHED = ("dynamic", "longrope", "yarn")
"""Ropes that may take their scale from the context's length."""


@dataclass(frozen=True)
class Difference:
    name: str
    reference: Any
    candidate: Any
    stage: Stage | None = None
    """Where it can change an output. None if it cannot, or if the outputs are sure to show it."""
    beyond: int = 0
    """It acts only in a text of more tokens than this."""


def differences(evidence: Evidence) -> list[Difference]:
    if not (evidence.reference and evidence.candidate):
        return []
    sides = _Sides(evidence, evidence.reference, evidence.candidate)
    named = list(sides.named())
    return [*named, *sides.of_config(named), *sides.of_processors(named)]


def setting_findings(evidence: Evidence, found: list[Difference], runs_model: bool) -> Iterator[Finding]:
    """A gate or a tolerance accepts a changed model, but only as far as the cases reach."""
    is_accepted = bool(evidence.terms.gates) or evidence.terms.tolerance is not None
    pairs = (seen.pair for seen in evidence.observations if seen.pair.ran)
    longest = max((len(pair.reference.prompt_ids) + len(pair.tokens) - 1 for pair in pairs), default=0)
    for one in found:
        if one.stage is None or (one.stage in ("model", "sampling") and not runs_model):
            continue
        if not (is_accepted and one.stage == "model" and (not one.beyond or longest > one.beyond)):
            facts = {"name": one.name, "reference": one.reference, "candidate": one.candidate}
            yield Finding(one.stage, code=SETTING, facts=facts)


def without_configs(setup: Setup | None) -> Setup | None:
    """A result names the differences, and does not keep both configs whole."""
    return setup and replace(
        setup, settings={name: v for name, v in setup.settings.items() if name not in (CONFIG, PROCESSOR)}
    )


@dataclass
class _Sides:
    evidence: Evidence
    reference: Setup
    candidate: Setup

    def named(self) -> Iterator[Difference]:
        """Among the settings that each side reports under a name of ours. Older recordings have these too."""
        for name, one, other in differing_settings(self.reference.settings, self.candidate.settings):
            found = Difference(name, one, other)
            if None in (one, other) and self._is_renamed(name):
                continue
            if name == "end tokens":
                yield from self._end_tokens(found)
            elif name == "window":
                yield self._window(found)
            elif name == "rope scaling":
                yield replace(found, stage="model", beyond=self._rope_threshold(one, other))
            elif name in KEYS_OF:
                stated = [key for key in KEYS_OF[name] if key in self._touched] or KEYS_OF[name]
                yield replace(found, stage="model" if any(map(self._acts, stated)) else None)
            else:
                key = name.removeprefix("processor ")
                yield replace(found, stage="pixels" if key != name and self._changes_pixels(key) else None)

    def of_config(self, named: list[Difference]) -> Iterator[Difference]:
        """Among all other keys. One that both were told alike differs only by an engine's own rewriting."""
        one, other = self._resolved
        is_converted = one.get("model_type") != other.get("model_type")
        said = {key for found in named for key in KEYS_OF.get(found.name, ())}
        for path in sorted(one | other) if one and other else ():
            key, is_rope = leaf(path), "rope." in path
            default = keys.ROPE_DEFAULTS.get(key) if is_rope else None
            values = [default if side.get(path) is None else side[path] for side in (one, other)]
            if key not in self._touched or keys.BOOKKEEPING.fullmatch(key) or same(*values):
                continue
            if key in said or (is_rope and "rope_scaling" in said):
                continue
            found = Difference(path, values[0], values[1])
            if (path in one and path in other) or (is_rope and not is_converted):
                yield self._key(found, is_rope)
            elif not is_converted:
                # With a value that may be the code's default, or at a level where it is not read.
                is_idle = any(value in (0, 1) for value in values)
                is_misplaced = key in map(leaf, other if path in one else one)
                yield found if is_idle or is_misplaced else self._key(found, is_rope)

    def of_processors(self, named: list[Difference]) -> Iterator[Difference]:
        one, other = (side.settings.get(PROCESSOR) or {} for side in (self.reference, self.candidate))
        said = {found.name.removeprefix("processor ") for found in named}
        for path in sorted(one | other) if one and other else ():
            key = leaf(path)
            values = one.get(path), other.get(path)
            if key not in self._processor_touched - said or keys.BOOKKEEPING.fullmatch(key) or same(*values):
                continue
            is_known = None not in values or key in self._processor_arguments
            yield Difference(path, *values, "pixels" if is_known and self._changes_pixels(key) else None)

    def _is_renamed(self, name: str) -> bool:
        """Whether a side lacks a key that both were told alike, as a config class of vLLM's own may."""
        own = {*KEYS_OF.get(name, ())} - {"rope_scaling"}
        lacks = [bool(side) and own.isdisjoint(map(leaf, side)) for side in self._resolved]
        return bool(own) and any(lacks) and own.isdisjoint(self._touched)

    def _key(self, found: Difference, is_rope: bool) -> Difference:
        key, values = leaf(found.name), (found.reference, found.candidate)
        numbers = [value for value in values if isinstance(value, int)]
        if is_rope:
            return replace(found, stage="model")
        if key in keys.CONTEXTS:
            if len(numbers) == 2 and found.candidate < found.reference:
                return replace(found, stage="prompt")
            return replace(found, stage="model") if self._rope_types & {*STRETCHED} else found
        if not self._acts(key) or (None in values and keys.SHAPE.fullmatch(key)):
            return found
        if key in KEYS_OF["window"] or key == "attention_chunk_size":
            return self._window(found)
        return replace(found, stage="model")

    def _acts(self, key: str) -> bool:
        """Whether the key can change what the model computes in a way that the cases might not show."""
        if keys.IDLE.fullmatch(key) or keys.SEEN_ELSEWHERE.fullmatch(key):
            return False
        may_be_absorbed = key != "layer_types" and (keys.SHAPE.fullmatch(key) or keys.SCALE.fullmatch(key))
        if self.evidence.other_weights and may_be_absorbed:
            return False
        having = [c for c in self._configs if key in map(leaf, c.get("resolved", ()))]
        is_unread = bool(having) and all(key in config["unread"] for config in having)
        return key in keys.READ_BY_ENGINE or not is_unread

    def _window(self, found: Difference) -> Difference:
        """One that spans the whole context is none. Older versions also report one that is switched off."""
        held = [(leaf(path), value) for side in self._resolved for path, value in side.items()]
        context = max((v for key, v in held if key in keys.CONTEXTS and isinstance(v, int)), default=None)
        if self._rope_types & {"linear", "dynamic"}:
            context = None
        is_off = {value for key, value in held if key == "use_sliding_window"} == {False}
        sizes = [size for size in (found.reference, found.candidate) if isinstance(size, int) and size > 0]
        is_overridden = any("sliding_window" in map(leaf, c.get("overrides", ())) for c in self._configs)
        if not sizes or (context and min(sizes) >= context) or (is_off and not is_overridden):
            return found
        return replace(found, stage="model", beyond=min(sizes))

    def _rope_threshold(self, *scalings: dict[str, Any] | None) -> int:
        """The length from which a rope that changes along the text differs. 0 if it does from the start."""
        one, other = (scaling or {} for scaling in scalings)
        if {key for key in one | other if not same(one.get(key), other.get(key))} == {"long_factor"}:
            key = "original_max_position_embeddings"
        elif "dynamic" in self._rope_types and self._rope_types <= {"dynamic", "default"}:
            key = "max_position_embeddings"
        else:
            return 0
        return min((v for side in self._resolved for p, v in side.items() if leaf(p) == key and v), default=0)

    def _end_tokens(self, found: Difference) -> Iterator[Difference]:
        """A side that loads no weights has not read its generation config. A pooling model ends nothing."""
        terms = self.evidence.terms
        if terms.method not in ("inputs only", "pooling"):
            odd = {*(found.reference or ())} ^ {*(found.candidate or ())}
            can_occur = any(0 <= token < (terms.vocabulary or token + 1) for token in odd)
            yield replace(found, stage="sampling" if can_occur else None)

    def _changes_pixels(self, key: str) -> bool:
        """A rescaling changes every image, so pixels that were compared have the last word on it."""
        was_compared = any(seen.pixels_compared for seen in self.evidence.observations)
        is_shown = key == "backend" or (was_compared and key in PIXEL_SETTINGS and key != "resample")
        return key in self._processor_touched and not is_shown

    @cached_property
    def _configs(self) -> list[Mapping[str, Any]]:
        return [side.settings.get(CONFIG) or {} for side in (self.reference, self.candidate)]

    @cached_property
    def _resolved(self) -> list[dict[str, Any]]:
        return [config.get("resolved", {}) for config in self._configs]

    @cached_property
    def _rope_types(self) -> set[str]:
        found = (str(v) for side in self._resolved for path, v in side.items() if leaf(path) == "rope_type")
        return {keys.SYNONYMS.get(name, name) for name in found}

    @cached_property
    def _touched(self) -> set[str]:
        """The keys that the sides were told differently, in their files or by overrides."""
        files = [config.get("stated", {}) for config in self._configs]
        if not all(files):  # One side's files then stand for both.
            files = [files[0] or files[1] or {}] * 2
        told = ({**own, **c.get("overrides", {})} for own, c in zip(files, self._configs, strict=True))
        touched = _unequal(*told)
        aliases = {k: v for config in self._configs for k, v in config.get("aliases", {}).items()}
        touched |= {aliases[key] for key in touched & aliases.keys()}
        return touched | ({"layer_types"} if any(map(keys.SETS_LAYER_TYPES.fullmatch, touched)) else set())

    @cached_property
    def _processor_arguments(self) -> set[str]:
        """Those that the sides were given differently."""
        given = (side.arguments for side in (self.reference, self.candidate))
        both = ((a.get("processor", {}), a.get("engine", {}).get("mm_processor_kwargs") or {}) for a in given)
        return _unequal(*({**of_processor, **of_engine} for of_processor, of_engine in both))

    @cached_property
    def _processor_touched(self) -> set[str]:
        files = [config.get("processor files") for config in self._configs]
        return self._processor_arguments | (_unequal(*files) if all(files) else set())


def _unequal(*sides: Any) -> set[str]:
    """The last part of each path at which two mappings differ, at any depth."""
    one, other = sides
    found = set()
    for path in one | other:
        values = [side.get(path) for side in sides]
        if any(isinstance(value, dict) for value in values) and not path.endswith("ion_config"):
            found |= _unequal(*(value if isinstance(value, dict) else {} for value in values))
        if not same(*values):
            found.add(leaf(path))
    return found
