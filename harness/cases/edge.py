"""The `edge` suite: inputs of the kinds that have set off real bugs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from PIL import Image

from harness.cases.assets import IMAGE_ASSETS, SPEECH
from harness.cases.templates import rendered, template_options, template_variables
from harness.checkpoints.checkpoint import Checkpoint, rope_of
from harness.core.case import IMAGE_MARK as MARK
from harness.core.case import Case, Picture, Turn
from harness.media.audio import prepare_audio, read_wav

AWKWARD_SIZES = ((161, 184), (488, 183), (11, 3), (1, 1))
KV_BLOCK = 128
"""vLLM's block on a CPU, and a multiple of its blocks on GPUs."""
LONGEST_THRESHOLD = 8192
PLACES = {"below": -1, "at": 0, "past": 1, "crossing": -8}
BOATS = "Count the boats, the gulls and the nets in the harbour, then go on."
SHARED_PREFIX = (
    "The ferry leaves the north pier at seven, calls at three islands, and is back by dusk unless fog holds "
    "it. Tickets are sold on board, bicycles travel free, and dogs must stay on the lower deck. "
) * 4
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "The time of the next high tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "The port's name."}},
            "required": ["port"],
        },
    },
}


class Model(Protocol):
    """What the suites ask of a model's family."""

    checkpoint: Checkpoint
    max_images: ClassVar[int | None]
    needs_media: ClassVar[bool]
    takes_audio: ClassVar[bool]
    takes_conversations: ClassVar[bool]

    def edge_sizes(self, processor_args: Mapping[str, Any]) -> list[tuple[int, int]]: ...


def edge_cases(
    family: Model, processor_args: Mapping[str, Any], spool: Path, template: str = ""
) -> list[Case]:
    """`template` is the user's chat template, if there is one."""
    cases: list[Case] = []
    if family.takes_audio:
        cases += _clips(spool)
    if family.checkpoint.takes_images:
        cases += [*_sizes(family, processor_args), *_image_places(family), *_image_schedules()]
    if not family.needs_media:
        cases += [*conversation_cases(), *_lengths(family.checkpoint), *_text_schedules()]
    cases += steered_cases(family.checkpoint, steering_base(family, spool))
    if not family.needs_media:
        requests = request_cases(template or family.checkpoint.chat_templates)
        cases += [replace(case, is_added=True) for case in requests]
    return cases


def steering_base(family: Model, spool: Path) -> Case:
    """A plain case for any kind of model, whose output can then be narrowed to chosen tokens."""
    if not family.needs_media:
        return _ask("", "Say something.")
    return next(_clips(spool) if family.takes_audio else _sizes(family, {}))


def length_case(place: str, name: str, length: int) -> Case:
    """A prompt that ends at one of `PLACES` around a limit."""
    return _ask(f"{place} the {name} of {length}", BOATS, length=max(1, length + PLACES[place]))


def sized_picture(width: int, height: int) -> Picture:
    """An image with detail at every scale, which is cheap to make at any size."""
    return Picture(f"{width}x{height}", partial(_pattern, width, height))


def length_thresholds(checkpoint: Checkpoint) -> dict[str, int]:
    """The lengths at which the model's computation changes."""
    config = checkpoint.text_config
    found = {
        "window": config.get("sliding_window") if config.get("use_sliding_window", True) else None,
        "attention chunk": config.get("attention_chunk_size"),
        "rope threshold": {**config, **rope_of(config)}.get("original_max_position_embeddings"),
        "KV block": KV_BLOCK,
    }
    room = (checkpoint.context or math.inf) - 32
    return {name: length for name, length in found.items() if isinstance(length, int) and 0 < length < room}


def _pattern(width: int, height: int) -> Image.Image:
    x, y = np.meshgrid(np.arange(width, dtype=np.uint32), np.arange(height, dtype=np.uint32), sparse=True)
    channels = (x * 255 // width + y % 7 * 9, y * 255 // height + x % 5 * 11, (x // 3 ^ y // 2) * 5 + 40)
    return Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))


def _ask(name: str, text: str, *pictures: Picture, **fields: Any) -> Case:
    return Case(name, (Turn("user", text),), pictures, **fields)


def _clips(spool: Path) -> Iterator[Case]:
    samples, rate = read_wav(str(prepare_audio(SPEECH, spool)))
    clips = {
        "speech twice": np.tile(samples, 2),
        "a tenth of a second": samples[rate : rate + rate // 10],
        "silence": np.zeros(rate, np.float32),
        "30 seconds": np.resize(samples, 30 * rate),
    }
    for name, clip in clips.items():
        yield _ask(name, "", audio=prepare_audio((clip, rate), spool))


def _sizes(family: Model, processor_args: Mapping[str, Any]) -> Iterator[Case]:
    config = {**family.checkpoint.image_processor_config, **processor_args}
    size = config["size"] if isinstance(config.get("size"), dict) else {}
    limit = config.get("max_pixels") or size.get("longest_edge") or 1500
    side = math.isqrt(limit) if limit > 20_000 else limit  # Some processors count pixels, and some a side.
    sizes = [turned for w, h in (*AWKWARD_SIZES, (side * 5 // 4, side + 9)) for turned in ((w, h), (h, w))]
    for width, height in dict.fromkeys([*sizes, *family.edge_sizes(processor_args)]):
        yield _ask(f"size {width}x{height}", MARK, sized_picture(width, height))


def _image_places(family: Model) -> Iterator[Case]:
    if not family.takes_conversations:
        return
    sign, blossom = (asset.picture for asset in IMAGE_ASSETS)
    cases = [
        _ask("text before an image", f"Describe what follows.{MARK}", sign),
        _ask("text around an image", f"Here is a photo.{MARK}What does it show?", blossom),
    ]
    if family.max_images != 1:
        between = f"First:{MARK}Second:{MARK}How do they differ?"
        cases.append(_ask("text between images", between, sign, blossom))
        turns = (
            Turn("user", f"{MARK}What is this?"),
            Turn("assistant", "A red road sign."),
            Turn("user", f"{MARK}And this? Describe it fully."),
        )
        cases.append(Case("an image in each turn", turns, (sign, blossom)))
    yield from (replace(case, size_factor=0.3) for case in cases)


def _image_schedules() -> Iterator[Case]:
    picture = sized_picture(300, 200)
    yield _ask("image in a batch", MARK, picture)
    yield _ask("image alone", MARK, picture, schedule="alone")
    yield _ask("image split across steps", MARK, picture, schedule="split")
    data = _pattern(96, 64).tobytes()
    alike = {
        "black": partial(Image.new, "RGB", (96, 64), "black"),
        "white after black": partial(Image.new, "RGB", (96, 64), "white"),
        "wide": partial(Image.frombytes, "RGB", (96, 64), data),
        "the same bytes, tall": partial(Image.frombytes, "RGB", (64, 96), data),
        "the same image again": partial(Image.frombytes, "RGB", (64, 96), data),
    }
    for name, draw in alike.items():
        yield _ask(name, MARK, Picture(name, draw), schedule="warm")


def conversation_cases() -> Iterator[Case]:
    question = Turn("user", "How does a compass work?")
    yield Case("system message", (Turn("system", "You answer like a ship's captain."), question))
    earlier = (Turn("user", "My name is Ada."), Turn("assistant", "Hello, Ada."))
    yield Case("several turns", (*earlier, question))
    yield _ask("natural end", "Answer with one word: what colour is snow?", max_tokens=96)
    yield _ask("stop string", "Name some rivers, and the seas that they reach.", stop=(" the", "e ", ","))
    yield _ask("runs of spaces", "Keep this table as it is:\n\na    b\t\tc  \n   1       2 .\n")
    yield _ask("multi-byte text", "Repeat exactly: naïve 東京 Привет مرحبا 🦜👩‍🔬")


def request_cases(template: str) -> Iterator[Case]:
    """What requests set beside plain messages."""
    yield _ask("raw prompt", "The tide table for Brest says that", raw=True)
    yield _ask("one-token prompt", "A", raw=True, settings={"add_special_tokens": False})
    if not template:
        return
    question, read = Turn("user", "When is high tide in Brest?"), template_variables(template)
    begun = (question, Turn("assistant", "High tide is at"))
    yield Case("continued turn", begun, settings={"chat": {"continue_final_message": True}})
    if "tools" in read:
        # Mistral's templates take only ids of nine characters.
        function = {"name": "tide", "arguments": '{"port": "Brest"}'}
        call = {"id": "call00001", "type": "function", "function": function}
        called = Turn("assistant", "", fields={"tool_calls": [call]})
        result = Turn("tool", "14:05", fields={"tool_call_id": call["id"]})
        offered = {"chat": {"tools": [TOOL], "tool_choice": "none"}}
        yield Case("tools on offer", (question,), settings=offered)
        yield Case("a tool call and its result", (question, called, result), settings=offered)
    for name, value in template_options(template):
        key = {name: value} if name == "documents" else {"chat_template_kwargs": {name: value}}
        label = f"template option {name}" + (f" {str(value).lower()}" if isinstance(value, bool) else "")
        if rendered(template, (question,), {name: value}) is not None:
            yield Case(label, (question,), settings={"chat": key})


def _lengths(checkpoint: Checkpoint) -> Iterator[Case]:
    for name, length in length_thresholds(checkpoint).items():
        if length <= LONGEST_THRESHOLD:
            yield from (length_case(place, name, length) for place in PLACES)
    yield _ask("long prompt", BOATS, length=min(700, (checkpoint.context or 800) - 100))


def _text_schedules() -> Iterator[Case]:
    first, second = f"{SHARED_PREFIX}When does it leave?", f"{SHARED_PREFIX}May I bring a dog, and where?"
    yield _ask("shared prefix in a batch", first)
    yield _ask("its neighbour in the batch", second)
    yield _ask("shared prefix alone", first, schedule="alone")
    yield _ask("prompt split across steps", first, schedule="split")
    for name, text in (("cold request", first), ("the same request again", first), ("warm prefix", second)):
        yield _ask(name, text, schedule="warm")


def steered_cases(checkpoint: Checkpoint, base: Case) -> Iterator[Case]:
    """A model seldom gives these tokens by itself, so its choice is narrowed to them."""
    groups = {f"end token {token}": [token] for token in checkpoint.end_tokens}
    if tokenizer := checkpoint.tokenizer:
        added = tokenizer.get_added_tokens_decoder()
        config = checkpoint.config
        placeholders = {value for key, value in config.items() if "token" in key and isinstance(value, int)}
        usable = [token for token in sorted(added) if token not in placeholders | {*checkpoint.end_tokens}]
        usable = [token for token in usable if "IMGIMG" not in added[token].content]
        groups["added tokens"] = [token for token in usable if not added[token].special][:4]
        groups["special tokens"] = [token for token in usable if added[token].special][:1]
        for name, text in (("spaces", "    "), ("spaced stops", " ."), ("multi-byte tokens", "é東🦜")):
            groups[name] = tokenizer.encode(text, add_special_tokens=False).ids
    for name, tokens in groups.items():
        if tokens:
            yield replace(
                base, name=f"output of {name}", allowed_ids=tuple(sorted(set(tokens))), max_tokens=6
            )
