"""Aims a built-in suite at what this model, and this pair of checkpoints, could get wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.cases.aimed.lengths import config_lengths
from harness.cases.aimed.templates import template_cases
from harness.cases.aimed.tokenizers import tokenizer_cases, tokenizers_differ
from harness.cases.edge import LONGEST_THRESHOLD, edge_cases, length_case, steered_cases, steering_base
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import Case
from harness.core.options import Options
from harness.engines.base import Engine
from harness.engines.context_limit import given_limit
from harness.families import Family
from harness.kinds.generate.requests import read_template
from harness.known.fitting import fitting_causes

LONGEST_CROSSED = 1024
"""A limit up to this is also crossed while decoding, which takes a second prompt of its length."""
ROOM_FOR_OUTPUT = 32


@dataclass(frozen=True)
class Aim:
    options: Options
    family: Family
    candidate: Checkpoint
    engines: Sequence[Engine]

    def cases(self, processor_args: Mapping[str, Any], spool: Path, notes: list[str]) -> list[Case]:
        """In this order, so that a recording of one side has the first of them."""
        causes = [cause for _, cause in fitting_causes(self.family.checkpoint)]
        named = {name for cause in causes for name in cause.cases}
        edges = edge_cases(self.family, processor_args, spool) if named else []
        found = [
            *self._lengths(self.family.checkpoint.text_config, notes),
            *(case for case in edges if case.name in named),
            *self._end_tokens(spool),
            *self._lengths({**self.candidate.text_config, **self._overrides}, notes),
            *self._contexts(),
            *self._templates(notes),
            *self._tokenizers(spool),
        ]
        return [replace(case, is_added=True) for case in {case.name: case for case in found}.values()]

    @property
    def limit(self) -> int | None:
        """The `max_model_len` that the user gave a side. A server is asked for it."""
        limits = (given_limit(engine, self.options.engine_args) for engine in self.engines)
        return min(filter(None, limits), default=None)

    @property
    def _overrides(self) -> dict[str, Any]:
        given = self.options.engine_args.get("hf_overrides")
        return {**given, **given.get("text_config", {})} if isinstance(given, dict) else {}

    @property
    def _read_with(self) -> Checkpoint:
        """Where the candidate's tokenizer and template come from."""
        named = self.options.engine_args.get("tokenizer")
        is_folder = isinstance(named, str) and Path(named).is_dir()
        return Checkpoint(str(named), Path(str(named))) if is_folder else self.candidate

    def _lengths(self, config: Mapping[str, Any], notes: list[str]) -> Iterator[Case]:
        if self.family.needs_media or not config_lengths(config):
            return
        limit = self.limit or self.candidate.long_rope_context or math.inf
        context = min(
            checkpoint.context or math.inf for checkpoint in (self.family.checkpoint, self.candidate)
        )
        for name, length in config_lengths(config).items():
            if length + 1 >= context:
                continue
            if length + 1 >= limit or length > LONGEST_THRESHOLD:
                why = (
                    f"vLLM's max_model_len is {limit}" if length + 1 >= limit else "the suite stops before it"
                )
                note = f"The {name} of {length} tokens was not reached: {why}."
                notes += [note] * (note not in notes)
                continue
            room = int(min(ROOM_FOR_OUTPUT, min(context, limit) - length - 1))
            yield replace(length_case("past", name, length), max_tokens=room)
            if length <= LONGEST_CROSSED:
                yield replace(length_case("crossing", name, length), max_tokens=room + 8)

    def _contexts(self) -> Iterator[Case]:
        """A prompt that the reference takes, and that the candidate's own config has no room for."""
        full, short = self.family.checkpoint.context or math.inf, self.candidate.context
        if short and short + 2 < min(full, LONGEST_THRESHOLD) and not (self.family.needs_media or self.limit):
            yield replace(length_case("past", "candidate's context", short), max_tokens=1)

    def _end_tokens(self, spool: Path) -> Iterator[Case]:
        """vLLM also stops at the tokenizer's end token, where Transformers reads only the config's."""
        reference = set(self.family.checkpoint.end_tokens)
        candidate = {*self.candidate.end_tokens, *self._read_with.tokenizer_end_tokens}
        size = self.family.checkpoint.text_config.get("vocab_size") or math.inf
        for token in sorted(reference ^ candidate):
            if 0 <= token < size:
                base = steering_base(self.family, spool)
                yield replace(base, name=f"output of end token {token}", allowed_ids=(token,), max_tokens=6)

    def _templates(self, notes: list[str]) -> Iterator[Case]:
        own = self.options.engine_args.get("chat_template")
        if isinstance(own, str) and "{" not in own:
            own = read_template(own)
        reference, candidate = self.family.checkpoint.named_templates, self._read_with.named_templates
        candidate = {"default": own} if isinstance(own, str) else candidate
        if reference == candidate or self.options.chat_template or not reference or self.family.needs_media:
            return
        found = []
        for name in ("default", "tool_use"):
            one, other = (texts.get(name) or texts.get("default", "") for texts in (reference, candidate))
            # Both engines take the template of that name for a request with tools.
            cases = template_cases(one, other)
            found += [
                case for case in cases if ("tools" in case.settings.get("chat", ())) == (name != "default")
            ]
        if not found:
            notes.append(
                "The two chat templates are written differently, and rendered all that was tried alike."
            )
        yield from found

    def _tokenizers(self, spool: Path) -> Iterator[Case]:
        if not tokenizers_differ(reference := self.family.checkpoint, self._read_with):
            return
        base = steering_base(self.family, spool)
        cases = [*tokenizer_cases(reference, self._read_with, base), *steered_cases(reference, base)]
        yield from (case for case in cases if not (case.raw and self.family.needs_media))
