"""The `load` suite: seeded traffic that drives an engine to its long, cached and crowded paths."""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.cases.passages import PASSAGES
from harness.checkpoints.checkpoint import Checkpoint
from harness.core.case import OWN_TOKENS, Arrival, Case, Turn

BLOCK = 128
"""vLLM's block of KV cache on a CPU, and a multiple of its blocks on GPUs."""
SMALL_CACHE = 8 * BLOCK
OUTPUT = 24
SHARING = 9
"""From eight requests with one prefix, vLLM may attend to that prefix for all of them at once."""
BEFORE_A_RUNG = 8
"""A prompt ends this far below a rung of the ladder, so that decoding crosses it."""
RULES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k": {"temperature": 0.8, "top_k": 3},
    "repetition penalty": {"repetition_penalty": 1.6},
    "top-p": {"temperature": 1.2, "top_p": 0.6},
    "frequency penalty": {"frequency_penalty": 1.5, "presence_penalty": 1.0},
    "sampled": {"temperature": 1.0},
    "repeating": {"frequency_penalty": -1.5},
}
"""None has `min_p` or `logit_bias`, which vLLM refuses with speculative decoding. As with most
clients, none has a seed."""


@dataclass(frozen=True)
class Size:
    top_rung: int
    busy: int
    burst: int
    long_output: int


SIZES = {"full": Size(8192, 14, 36, 140), "load": Size(32768, 28, 68, 272)}


class Traffic:
    """`limit` is the most tokens that a request may have. Prompts are token ids, so lengths are exact."""

    def __init__(self, checkpoint: Checkpoint, limit: int | None, seed: int) -> None:
        self._limit, self._random = limit or 1 << 20, random.Random(seed)
        self._start, self._sentences = _sentences(checkpoint)
        self._names: Counter[str] = Counter()

    def cheapest(self) -> list[Case]:
        """A prompt that is read in pieces beside a decoding one, and another that finds it in the cache."""
        wave, shared = Arrival("traffic", budget=48), self._prompt(BLOCK + 4)
        return [
            self._case(wave, "short", self._repeated(16), 12),
            self._case(wave, "read in pieces", shared + self._text(6), 8),
            self._case(replace(wave, step=4), "cached prefix", shared + self._text(9), 8),
        ]

    def waves(self, size: Size, media: Sequence[Case]) -> list[Case]:
        """`media` are cases with images or audio, which join the busy steps."""
        busy = list(self._busy(size))
        alone = [replace(c, name=f"{c.name}, alone", schedule="alone") for c in busy[:12:3]]
        seeded = self._case(Arrival("seeded"), "n of 4", self._prompt(6), OUTPUT, "sampled")
        return [
            *self._ladder(size),
            *self._prefixes(),
            *self._shapes(),
            *busy,
            *self.staggered(media),
            *self._burst(size),
            *self._drafts(),
            *self._crowded(),
            *self._evicted(),
            *self._fan(seeded, self._random.randrange(1 << 30)),
            *alone,
        ]

    def staggered(self, cases: Sequence[Case]) -> Iterator[Case]:
        for case in cases:
            arrival = Arrival("busy", self._random.randrange(OUTPUT), budget=96)
            name, tokens = self._name("busy", case.name), self._random.randint(8, OUTPUT)
            settings = {**case.settings, "sampling": {"temperature": 0}}
            yield replace(
                case, name=name, schedule="traffic", arrival=arrival, max_tokens=tokens, settings=settings
            )

    def _ladder(self, size: Size) -> Iterator[Case]:
        """All are cut from one text. The longest comes first and cold, and the others then come together."""
        top, wave = min(self._limit, size.top_rung + 512), Arrival("lengths")
        text = self._prompt(max(1, top - OUTPUT))
        yield self._case(wave, f"up to {top} tokens", text, OUTPUT)
        question = text[: len(text) * 7 // 8] + self._text(5)
        yield self._case(replace(wave, waits=True), "short question after a long prefix", question, OUTPUT)
        for rung in (1 << power for power in range(8, top.bit_length()) if (1 << power) + OUTPUT < top):
            yield self._case(wave, f"crossing {rung}", text[: rung - BEFORE_A_RUNG], OUTPUT)
        yield self._case(replace(wave, step=2), "short beside long", self._prompt(9), OUTPUT)
        for number in range(SHARING):
            question = text[: 5 * BLOCK] + self._text(3 + number)
            yield self._case(replace(wave, waits=not number), "one of many with a prefix", question, 8)

    def _shapes(self) -> Iterator[Case]:
        """Alone, a prompt or its last piece that has the shape of a decode step, with or without drafts."""
        wave = Arrival("shapes", waits=True, budget=16)
        for length in (*range(1, 7), *range(17, 21)):
            yield self._case(wave, f"{length} tokens", self._prompt(length), 6)

    def _prefixes(self) -> Iterator[Case]:
        """One after another, on the cache that those before have left."""
        wave = Arrival("prefixes", waits=True, budget=96)
        first, second = self._prompt(BLOCK), self._text(BLOCK)
        whole, other = first + second + self._text(7), self._prompt(BLOCK)
        prompts = {
            "cold": whole,
            "again": whole,
            "whole blocks": first + second,
            "one token more": whole[: 2 * BLOCK + 1],
            "parting before a block ends": whole[: 2 * BLOCK - 1] + self._text(9),
            "another first block": other + self._text(7),
            "the same second block after it": other + whole[BLOCK:],
        }
        yield from (self._case(wave, name, ids, 8) for name, ids in prompts.items())
        yield self._case(replace(wave, withdrawn=2), "aborted half read", self._prompt(3 * BLOCK + 9), 8)
        if self._limit >= 3 * BLOCK:
            # Each answer fills a block, so the next turn reads what was cached while decoding.
            history = self._prompt(BLOCK - 16)
            for turn in range(1, 4):
                yield self._case(wave, f"conversation, turn {turn}", history, OUTPUT)
                history = [*history, OWN_TOKENS, *self._text(BLOCK - OUTPUT if turn == 1 else 20)]

    def _busy(self, size: Size) -> Iterator[Case]:
        """Requests of every kind come and go, while long prompts are read in pieces."""
        wave, choose, rules = Arrival("busy", budget=96), self._random, list(RULES)
        for number in range(size.busy):
            length = choose.randint(150, 420) if number % 4 == 2 else choose.randint(3, 60)
            arrival = replace(wave, step=choose.randrange(2 * OUTPUT), withdrawn=3 * (number % 5 == 2))
            rule = rules[number % len(rules)] if number % 3 else "greedy"
            yield self._case(arrival, rule, self._prompt(length), choose.randint(8, 32), rule)
        for step in (0, 4, 9, 15, 22):
            steered = self._case(replace(wave, step=step), "few tokens allowed", self._prompt(12), 10)
            yield replace(steered, allowed_ids=tuple(sorted({*self._text(6)})))
        yield self._case(wave, "long output", self._prompt(20), size.long_output)
        yield self._case(wave, "long penalised output", self._prompt(20), 80, "frequency penalty")
        yield replace(
            self._case(replace(wave, step=3), "stop string", self._prompt(30), OUTPUT), stop=("e", ",")
        )
        yield from self._fan(
            self._case(replace(wave, step=5), "n of 4", self._prompt(BLOCK + 9), 16, "sampled")
        )

    def _fan(self, case: Case, seed: int | None = None) -> Iterator[Case]:
        for number in range(4):
            sampling = case.settings["sampling"] | ({} if seed is None else {"seed": seed + number})
            name = f"{case.name}, sample {number + 1}"
            yield replace(case, name=name, settings={"sampling": sampling}, sample=(number, 4))

    def _burst(self, size: Size) -> Iterator[Case]:
        """All come at once and end one or two at a time, so the batch passes each size of CUDA graph."""
        for number in self._random.sample(range(size.burst), size.burst):
            prompt = self._prompt(1 + number % 23)
            yield self._case(Arrival("burst"), "greedy", prompt, 4 + number * OUTPUT // size.burst)

    def _drafts(self) -> Iterator[Case]:
        """Text that repeats gets drafts. A model that is urged to repeat accepts them, and others may not."""
        for number, rule in enumerate(
            ("greedy", "repeating", "greedy", "top-k", "repeating", "repetition penalty")
        ):
            prompt = self._repeated(self._random.randint(90, BLOCK - 6))
            yield self._case(Arrival("drafts", number), rule, prompt, OUTPUT + number, rule)

    def _crowded(self) -> Iterator[Case]:
        """The prompts fill the cache, so some requests are preempted when the others grow."""
        wave = Arrival("crowded", room=SMALL_CACHE)
        # The last to come are the first to be preempted, and a penalty has a history to lose.
        plain = ("greedy", "top-p", "sampled", "greedy")
        for rule in (*plain, "repetition penalty", "top-k", "repeating", "frequency penalty"):
            yield self._case(wave, rule, self._prompt(BLOCK - self._random.randint(4, 12)), OUTPUT, rule)

    def _evicted(self) -> Iterator[Case]:
        wave = Arrival("evicted", waits=True, room=SMALL_CACHE)
        prefixes = [self._prompt(2 * BLOCK + 20) for _ in range(4)]
        yield from (self._case(wave, "first use", ids, 4) for ids in prefixes)
        yield from (self._case(wave, "used again", ids + self._text(6), 8) for ids in prefixes[:2])

    def _case(self, arrival: Arrival, name: str, ids: list[int], tokens: int, rule: str = "greedy") -> Case:
        tokens = min(tokens, max(1, self._limit // 2))
        ids, sampling = ids[: self._limit - tokens], {"temperature": 0, "ignore_eos": True, **RULES[rule]}
        shown = f"{len(ids):,} tokens of shuffled sentences" + ", with its own answers" * (OWN_TOKENS in ids)
        return Case(
            self._name(arrival.wave, name),
            (Turn("user", shown),),
            max_tokens=tokens,
            schedule="traffic",
            raw=True,
            prompt_ids=tuple(ids),
            settings={"sampling": sampling},
            arrival=arrival,
        )

    def _name(self, wave: str, name: str) -> str:
        self._names[wave] += 1
        return f"{wave} {self._names[wave]} ({name})"

    def _text(self, length: int) -> list[int]:
        ids = self._random.choice(self._sentences)[self._random.randrange(4) :]
        while len(ids) < length:
            ids += self._random.choice(self._sentences)
        return ids[:length]

    def _prompt(self, length: int) -> list[int]:
        return (self._start + self._text(length))[:length]

    def _repeated(self, length: int) -> list[int]:
        return (self._start + self._text(self._random.randint(5, 11)) * length)[:length]


def _sentences(checkpoint: Checkpoint) -> tuple[list[int], list[list[int]]]:
    """The tokens that begin every prompt, and those of some sentences."""
    texts = [text for pair in PASSAGES.values() for text in pair if text.isascii()]
    sentences = [f" {one}" for text in texts for one in re.split(r"(?<=[.?]) +", text)]
    if not (tokenizer := checkpoint.tokenizer):
        # It has no tokenizer.json. Special tokens lie at the ends of a vocabulary.
        size, choose = checkpoint.text_config.get("vocab_size", 256), random.Random(0)
        return [], [[choose.randrange(size // 8, size // 4 + 1) for _ in range(16)] for _ in sentences]
    whole, encoded = tokenizer.encode("a"), (tokenizer.encode(s, add_special_tokens=False) for s in sentences)
    start = whole.ids[: [*whole.special_tokens_mask, 0].index(0)]
    return start, [one.ids[: sum(one.attention_mask)] for one in encoded]
