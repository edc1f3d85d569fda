"""The built-in cases for pooling models."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from harness.checkpoints.tasks import PoolingModel
from harness.core.case import Schedule

LONGEST = {"quick": 512, "edge": 2048, "full": 8192}
"""The most tokens in a case. A model that takes more has its long text cut here."""
LONGEST_OVER_WORDS = 48
"""For a model that gives each token a score for each word."""
BLOCK_EDGES = (15, 16, 17, 63, 64, 65, 127, 128, 129)
MANY = {"edge": 40, "full": 200}

TEXTS = {
    "word": "Harbour",
    "question": "When does the first ferry leave for the island?",
    "answer": "The first boat sails at six, and there is one each hour until dusk.",
    "praise": "A warm, funny film that I would gladly watch again.",
    "complaint": "The soup was cold and nobody came to apologise.",
    "mixed": "Not bad, though the second half drags.",
    "names": "Maria Okafor left Lisbon in May to join Siemens in Munich.",
    "numbers": "Order 4471 shipped on 2024-03-09 and weighs 12.5 kg.",
    "code": "def area(r):\n    return 3.14159 * r ** 2",
    "accents": "Zoë's café in São Paulo serves crème brûlée.",
    "scripts": "東京は晴れです。 Завтра будет дождь. 🌧",
    "paragraph": "Bees find flowers by colour and by scent. A forager that returns with nectar dances on the "
    "comb, and the angle of her dance tells the others which way to fly. In winter the colony clusters "
    "around its queen and lives on the honey that it has stored.",
}
QUERIES = {
    "ferry": (TEXTS["question"], ("answer", "numbers", "complaint", "word")),
    "bees": ("How do bees tell each other where food is?", ("paragraph", "answer", "accents", "code")),
    "job": ("who works for siemens", ("names", "praise", "scripts", "mixed")),
}
ODD_TEXTS = {
    "empty": "",
    "spaces": "   ",
    "padded with spaces": "  \tthe tide turns\n\n",
    "capitals": "THE TIDE TURNS AT NOON",
    "one long word": "antidisestablishmentarianism" * 5,
    "combining marks": "Zoe\u0308's cafe\u0301 \ufb01nally opened",
    "invisible characters": "left\u200bright\u00a0up\u00addown\x07",
    "special tokens as text": "a [SEP] b [CLS] c </s> d <s> e [MASK] f",
    "one word repeated": "wave " * 30,
}
CONTRAST = ((TEXTS["praise"], TEXTS["praise"]), (TEXTS["names"] + " It was awful.", TEXTS["code"]))
"""Two inputs, each with a document, that any working model tells apart."""


@dataclass(frozen=True)
class PoolingCase:
    name: str
    text: str = ""
    document: str | None = None
    """With one, `text` is the query and the two are scored."""
    ids: tuple[int, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    """Under the names of vLLM's requests."""
    schedule: Schedule = "batch"
    is_request: bool = False
    """It came in the form of a request to vLLM, so nothing is added to it."""
    is_added: bool = False
    """See `Job.is_added`."""


def pooling_suite(suite: str, task: str, model: PoolingModel, cut: int) -> list[PoolingCase]:
    """`cut` is the `truncate_prompt_tokens` that asks for the model's own limit."""
    longest = LONGEST_OVER_WORDS if model.predicts_words else LONGEST[suite]
    limit = cut if cut > 0 else model.length_limit
    cut = cut if limit and limit <= longest else longest
    cases = list(_pairs() if task == "score" else (PoolingCase(*item) for item in TEXTS.items()))
    first, long_text = cases[1], _long_text(min(limit or longest, longest))
    # Tiny checkpoints and short limits leave no room even for these, so each may be cut.
    cases = [replace(case, settings={"truncate_prompt_tokens": cut}) for case in cases]
    cases.append(_with_text(first, "beyond the length limit", long_text, cut))
    cases += [
        replace(case, name=f"{case.name}, no activation", settings={**case.settings, "use_activation": False})
        for case in cases[2:6]
    ]
    for name in (name for name, text in model.prompts.items() if text):
        cases.append(replace(first, name=f"prompt {name}", settings={"prompt_name": name}))
    cases.append(_with_text(first, "cut to 12 tokens", TEXTS["paragraph"], 12))
    cases.append(replace(cases[1], name=f"{first.name}, alone", schedule="alone"))
    if suite != "quick":
        cases += _edges(suite, first, model, min(limit or longest, longest), cut)
    return sorted(cases, key=lambda case: case.is_added)


def _pairs() -> Iterator[PoolingCase]:
    for name, (query, documents) in QUERIES.items():
        yield from (PoolingCase(f"{name}: {key}", query, TEXTS[key]) for key in documents)


def _with_text(like: PoolingCase, name: str, text: str, cut: int) -> PoolingCase:
    """A pair gets the text as its document."""
    place: dict[str, Any] = {"text" if like.document is None else "document": text}
    return replace(like, name=name, settings={"truncate_prompt_tokens": cut}, **place)


def _long_text(tokens: int) -> str:
    """It has more words than that."""
    words = itertools.cycle(" ".join(TEXTS[key] for key in ("paragraph", "names", "answer")).split())
    return " ".join(itertools.islice(words, tokens + 16))


def _edges(suite: str, like: PoolingCase, model: PoolingModel, limit: int, cut: int) -> Iterator[PoolingCase]:
    for name, text in ODD_TEXTS.items():
        case = _with_text(like, name, text, cut)
        yield replace(case, is_added=case.document == "")
    for length in (length for length in (*BLOCK_EDGES, limit - 1) if length < limit):
        yield _with_text(like, f"{length} tokens", _long_text(length), length)
    words = _long_text(MANY[suite] + 24).split()
    for at in range(MANY[suite]):
        yield _with_text(like, f"one of many, {at + 1}", " ".join(words[at : at + 1 + at * 7 % 23]), cut)
    if like.document is not None:
        long_text, settings = _long_text(limit), {"truncate_prompt_tokens": cut}
        yield PoolingCase("long query", long_text, like.document, settings=settings)
        yield PoolingCase("long query and document", long_text, long_text[40:], settings=settings)
    else:
        yield replace(like, name="no special tokens", settings={"add_special_tokens": False})
        yield PoolingCase("token ids", ids=tuple(range(110, 130)))
        config = model.checkpoint.config
        if config.get("is_matryoshka") or config.get("matryoshka_dimensions"):
            size = min(config.get("matryoshka_dimensions") or [16])
            yield replace(like, name=f"{size} dimensions", settings={"dimensions": size})
    if not model.is_encoder:
        shared = _long_text(min(limit, 200) // 2)
        for name in ("answer", "names", "names"):
            yield replace(
                _with_text(like, f"warm cache, {name}", f"{shared} {TEXTS[name]}", cut), schedule="warm"
            )
        if not model.checkpoint.state_values:
            yield replace(_with_text(like, "split across steps", shared, cut), schedule="split")
