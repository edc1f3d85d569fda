"""From one row of a case file to a case."""

from __future__ import annotations

import base64
import os
import re
import unicodedata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from harness.cases.fields import Message, Row, parse_row
from harness.core.case import IMAGE_MARK, Case, Picture, Turn
from harness.core.errors import InputError
from harness.core.files import digest


def with_marks(text: str, count: int) -> str:
    """`text` with a mark for each of `count` images: its own marks, or else new ones at the start."""
    if IMAGE_MARK not in text:
        return IMAGE_MARK * count + text
    _check_marks(text.count(IMAGE_MARK), count)
    return text


def case_from_row(data: Any, folder: Path, default_name: str) -> Case:
    """Files are looked for from `folder`, but not decoded."""
    row = parse_row(data)
    listed = [_picture(reference, folder) for cell in row.images for reference in _split(cell, folder)]
    turns, images = _conversation(_messages(row), listed, folder)
    audio = _locate(row.audio, folder, "Audio") if row.audio else None
    if not (images or audio or any(turn.text.strip() for turn in turns if turn.role == "user")):
        raise InputError("The row has no prompt, image or audio. Add one, or remove the row.")
    name = row.name.strip() or row.id.strip() or default_name
    try:
        "".join([row.name, row.id, *row.stop, *(turn.text for turn in turns)]).encode()
    except UnicodeEncodeError:
        raise InputError("The text holds half of a surrogate pair, such as \\ud83d. Remove it.") from None
    return Case(name, turns, images, audio, max_tokens=row.max_tokens, stop=tuple(row.stop))


def _check_marks(marks: int, images: int) -> None:
    if marks != images:
        raise InputError(
            f"The prompt has {marks} {IMAGE_MARK} mark{'s' * (marks != 1)} for {images} "
            f"image{'s' * (images != 1)}. Give one mark for each image, or none to put the images first."
        )


def _messages(row: Row) -> list[Message]:
    def message(role: str, text: str) -> Message:
        return Message.model_validate({"role": role, "content": text})

    if row.prompt and row.messages:
        raise InputError("The row has both a prompt and a conversation. Keep one.")
    messages = list(row.messages) or [message("user", row.prompt)]
    if not any(each.role == "user" for each in messages):
        raise InputError("The conversation has no turn from the user. Add one.")
    if row.system:
        messages.insert(0, message("system", row.system))
    if row.answer:
        if messages[-1].role == "assistant":
            raise InputError("The row has both an 'answer' and a last turn from the assistant. Keep one.")
        messages.append(message("assistant", row.answer))
    return messages


def _conversation(
    messages: list[Message], listed: list[Picture], folder: Path
) -> tuple[tuple[Turn, ...], tuple[Picture, ...]]:
    """The turns, and their images in order: those that parts name, and `listed` for the other marks."""
    flat = [_flatten(message, folder) for message in messages]
    open_marks = sum(picture is None for _, pictures in flat for picture in pictures)
    if open_marks:
        _check_marks(open_marks, len(listed))
    else:
        first = [message.role for message in messages].index("user")
        text, pictures = flat[first]
        flat[first] = IMAGE_MARK * len(listed) + text, [None] * len(listed) + pictures
    remaining = iter(listed)
    turns = tuple(Turn(message.role, text) for message, (text, _) in zip(messages, flat, strict=True))
    return turns, tuple(picture or next(remaining) for _, pictures in flat for picture in pictures)


def _flatten(message: Message, folder: Path) -> tuple[str, list[Picture | None]]:
    """A message's text, and the image at each of its marks where the message itself names one."""
    text, after_text = "", False
    pictures: list[Picture | None] = []
    for part in message.content:
        if part.text is None:
            text += IMAGE_MARK
            pictures.append(_picture(part.image, folder) if part.image else None)
        else:
            text += "\n" * after_text + part.text
            pictures += [None] * part.text.count(IMAGE_MARK)
        after_text = part.text is not None
    return text, pictures


def _split(cell: str, folder: Path) -> list[str]:
    """A table's cell may list several files."""
    if re.match(r"\s*(data|https?):", cell, re.IGNORECASE) or _find(cell, folder):
        return [cell]
    return [piece for piece in re.split(r"[;|,\n]", cell) if piece.strip()] or [cell]


def _picture(reference: str, folder: Path) -> Picture:
    reference = reference.strip()
    if reference[:5].lower() != "data:":
        path = _locate(reference, folder, "Image")
        return Picture(path.stem, path)
    header, _, payload = reference.partition(",")
    payload = "".join(unquote(payload).split()).rstrip("=")
    try:
        data = base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except ValueError:
        data = b""
    if not (data and header.lower().endswith(";base64")):
        raise InputError("An image's data URL is not valid base64. Write it as data:image/png;base64,DATA.")
    return Picture(f"inline-{digest(data)[:8]}", data)


def _locate(reference: str, folder: Path, kind: str) -> Path:
    if path := _find(reference, folder):
        return path
    shown = reference.strip()[:200]
    if re.match(r"(?!file:)\w{2,}://|data:", shown, re.IGNORECASE):
        raise InputError(
            f"{kind} {shown!r} is a URL, which is never fetched. Save the file and give its path."
        )
    raise InputError(f"{kind} {shown!r} does not exist. Give its path from {folder}, or an absolute one.")


def _find(reference: str, folder: Path) -> Path | None:
    """The file, also where its path was written on Windows, or with accents composed as on a Mac."""
    reference = reference.strip()
    if reference.lower().startswith("file://"):
        reference = unquote(reference[len("file://") :])
    slashed = reference.replace("\\", "/")
    for spelling in (reference, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))):
        # os.path answers False for a name that is too long, where pathlib raises.
        if "\0" not in spelling and os.path.isfile(path := folder / os.path.expanduser(spelling)):
            return path
    return None
