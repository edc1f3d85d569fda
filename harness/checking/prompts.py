"""Reads two prompts that differ back into text, and names the cause as far as that shows it."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.checkpoints.checkpoint import Checkpoint
from harness.core.evidence import Observation
from harness.core.request import Pool, Request
from harness.core.result import Remark
from harness.engines.base import Capability, Side

SHORTEST_RUN = 4
"""A special token that stands so often in a row is shown once, with its count."""
OWN_TOKENIZER = ("tokenizer", "tokenizer_mode", "tokenizer_revision")
"""With these arguments, vLLM may not use the checkpoint's tokenizer.json."""
MISTRAL_FILES = ("tekken.json", "tokenizer.model.v*")
"""With these files, it may not either."""


class PromptReader:
    def __init__(self, reference: Side, candidate: Side) -> None:
        self._sides = (reference, candidate)

    def read(self, seen: Observation) -> Observation:
        """With its `prompts` and their cause, if a tokenizer.json on each side knows every id."""
        traces = (seen.pair.reference, seen.pair.candidate)
        ids = [trace.prompt_ids for trace in traces]
        if ids[0] == ids[1]:
            ids = [trace.encoder_ids or [] for trace in traces]
        sides = list(zip(self._tokenizers, ids, strict=True))
        if not all(tokenizer and own and _knows(tokenizer, own) for tokenizer, own in sides):
            return seen
        texts = [tokenizer.decode(own, skip_special_tokens=False) for tokenizer, own in sides]
        is_disputed = any(trace.disputed_ids for trace in traces)
        cause = self._cause(seen.job.request, ids, texts, is_disputed)
        reference, candidate = map(_without_runs, texts, self._special)
        return replace(seen, prompts=(reference, candidate), prompt_cause=cause)

    def _cause(
        self, request: Request, ids: list[list[int]], texts: list[str], is_disputed: bool
    ) -> Remark | None:
        if texts[0] == texts[1]:
            return Remark("split_otherwise")
        if request.files or request.length or request.prompt_ids or isinstance(request.ask, Pool):
            return None  # Placeholders, padding and truncation change a prompt too.
        if tokens := self._odd_special_tokens(ids):
            return Remark("special_tokens", {"tokens": ", ".join(map(repr, tokens))})
        if self._files_explain(ids, texts):
            return Remark("tokenizer_files")
        if request.messages is None:
            return None
        if is_disputed or not self._tokenize_alike:
            return Remark("template_or_tokenizer")
        templates = [
            request.chat.get("chat_template")
            or side.engine_args.get("chat_template")
            or side.checkpoint.named_templates
            for side in self._sides
        ]
        return Remark("template_input" if templates[0] == templates[1] else "templates")

    def _odd_special_tokens(self, ids: list[list[int]]) -> list[str]:
        """If all else agrees, the special tokens that do not stand in the same places on both sides."""
        ordinary: list[list[tuple[int, str]]] = [[], []]
        places: list[dict[str, list[int]]] = [{}, {}]
        for side, own in enumerate(ids):
            for token in own:
                if token in self._special[side]:
                    places[side].setdefault(self._special[side][token], []).append(len(ordinary[side]))
                else:
                    ordinary[side].append((token, self._tokenizers[side].id_to_token(token)))
        odd = [name for name in places[0] | places[1] if places[0].get(name) != places[1].get(name)]
        return odd if ordinary[0] == ordinary[1] else []

    def _files_explain(self, ids: list[list[int]], texts: list[str]) -> bool:
        """Whether one text gives each side's ids, by that side's tokenizer.json."""
        return any(
            [tokenizer.encode(text, add_special_tokens=False).ids for tokenizer in self._tokenizers] == ids
            for text in texts
        )

    @cached_property
    def _tokenizers(self) -> list[Any]:
        return [side.checkpoint.tokenizer for side in self._sides]

    @cached_property
    def _special(self) -> list[dict[int, str]]:
        added = (tokenizer.get_added_tokens_decoder() for tokenizer in self._tokenizers)
        return [{token: one.content for token, one in own.items() if one.special} for own in added]

    @cached_property
    def _tokenize_alike(self) -> bool:
        """Whether both sides are known to put a text through the same tokenizer, and through nothing else."""
        reference, candidate = self._sides
        return (
            all(map(_uses_its_files, self._sides))
            # Another environment may build another tokenizer of the same files. A lent engine names none.
            and all(getattr(side.engine, "where", "unknown") is None for side in self._sides)
            and _tokenizer_files(reference.checkpoint) == _tokenizer_files(candidate.checkpoint)
        )


def _knows(tokenizer: Any, ids: list[int]) -> bool:
    return all(token >= 0 and tokenizer.id_to_token(token) is not None for token in set(ids))


def _uses_its_files(side: Side) -> bool:
    checkpoint = side.checkpoint
    return side.can(Capability.LOAD) and not (
        checkpoint.takes_images
        or side.family.takes_audio
        or any(name in side.engine_args for name in OWN_TOKENIZER)
        or any(any(checkpoint.folder.glob(pattern)) for pattern in MISTRAL_FILES)
    )


def _tokenizer_files(checkpoint: Checkpoint) -> list[Any]:
    """The model's type is among them, since it can choose the tokenizer's class."""
    config = {**checkpoint.read("tokenizer_config.json"), "chat_template": None}
    others = map(checkpoint.read, ("tokenizer.json", "special_tokens_map.json", "added_tokens.json"))
    return [checkpoint.config.get("model_type"), config, *others]


def _without_runs(text: str, special: dict[int, str]) -> str:
    for token in (token for token in special.values() if token and token * SHORTEST_RUN in text):
        run = re.compile(f"({re.escape(token)}){{{SHORTEST_RUN},}}")
        text = run.sub(lambda found: f"{found[1]}×{len(found[0]) // len(found[1])}", text)
    return text
