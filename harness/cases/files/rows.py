"""From one row of a case file to its cases."""

from __future__ import annotations

import base64
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from harness.cases.clips import check_marks, with_video_marks
from harness.cases.files.fields import Row
from harness.cases.files.messages import Message
from harness.cases.files.values import TO_IGNORE
from harness.core.case import IMAGE_MARK, OWN_ANSWER, VIDEO_MARK, VIDEO_TAG, Case, Clip, Picture, Turn
from harness.core.errors import InputError
from harness.core.secrets import without_credentials
from harness.core.system.files import digest

_NUMBERED = re.compile(r"<image[ _](\d{1,3})>")
MOST_TURNS, MOST_ANSWERS = 100, 500
"""Each is a case that holds all before it, so the work grows with the square of their number."""


def with_marks(text: str, count: int) -> str:
    """`text` with a mark for each of `count` images: its own marks, or else new ones at the start."""
    if IMAGE_MARK not in text:
        return IMAGE_MARK * count + text
    check_marks(text.count(IMAGE_MARK), count)
    return text


def cases_from_row(row: Row, folder: Path, default_name: str) -> list[Case]:
    """A case for each of its `turns`, and for each of its `n` outputs. Files are found, but not decoded."""
    forms = [name for name in ("messages", "turns") if getattr(row, name)]
    if row.prompt or row.prompt_token_ids:
        forms.insert(0, "prompt")
    if len(forms) > 1:
        raise InputError(f"The row has both a {forms[0]} and a conversation. Keep one.")
    if row.history and (row.messages or row.turns):
        raise InputError("The row has both a 'history' and a conversation. Give it all as 'messages'.")
    _check_turns(row)
    _check_text(row)
    name = row.name.strip() or row.id.strip() or default_name
    asked = {name: row}
    said = row.messages
    if row.turns:
        said = [
            _message(*turn) for text in row.turns for turn in (("assistant", OWN_ANSWER), ("user", text))
        ][1:]
    ends = [at for at, message in enumerate(said) if any(part.text == OWN_ANSWER for part in message.content)]
    if row.turns or ends:
        _check_count(len(ends) + 1)
        cuts = (
            {"messages": said[:end], "answer": row.answer * (end == len(said))} for end in [*ends, len(said)]
        )
        asked = {f"{name}, turn {count}": row.model_copy(update=cut) for count, cut in enumerate(cuts, 1)}
    cases = [_case(label, each, folder) for label, each in asked.items()]
    scored = [replace(cases[0], name=f"{name}, prompt", scores_prompt=True, max_tokens=1)] * row.scores_prompt
    if row.scores_prompt and (len(cases) > 1 or cases[0].images or cases[0].audio or cases[0].videos):
        raise InputError(
            "A prompt's own logprobs are compared only for one turn of text. Remove 'prompt_logprobs'."
        )
    if row.max_tokens == 0 and not scored:
        raise InputError(
            "max_tokens is 0, and the row does not ask for 'echo' with 'logprobs'. Allow a token."
        )
    if row.n > 1:
        cases = [_nth(case, number, row.n) for case in cases for number in range(row.n)]
    return cases * (row.max_tokens != 0) + scored


def set_aside(row: Row) -> list[str]:
    """The names of its fields that reach neither side."""
    in_parts = [key for message in row.messages for part in message.content for key in part.others]
    return [*row.set_aside, *in_parts, *["prompt"] * bool(row.prompt and row.prompt_token_ids)]


def pictures_of(references: Sequence[str], folder: Path) -> list[Picture]:
    return [_picture(reference, folder) for cell in references for reference in _split(cell, folder)]


def _case(name: str, row: Row, folder: Path) -> Case:
    listed, settings = pictures_of(row.images, folder), row.for_request()
    is_raw = row.raw or bool(row.prompt_token_ids)
    if is_raw and (row.messages or row.history or row.system or "chat" in settings):
        raise InputError(
            "A raw prompt goes through no chat template, so the row can have no conversation, system turn "
            "or template option. Write those into the prompt, or make it a chat request."
        )
    if row.prompt_token_ids and (listed or row.audio or row.videos or row.options):
        raise InputError(
            "Token ids cannot come with images, audio, video or options. Give the prompt as text."
        )
    messages, listed = _with_numbered_images(_messages(row), listed, row.image_numbers)
    images: tuple[Picture, ...] = ()
    if is_raw and not listed:
        turns = tuple(Turn(each.role, each.content[0].text or "") for each in messages)
    else:
        turns, images = _conversation(messages, listed, folder)
    turns, videos = _with_videos(turns, messages, row.videos, folder)
    audio = _locate(row.audio, folder, "Audio") if row.audio else None
    has_text = row.prompt if is_raw else any(turn.text.strip() for turn in turns if turn.role == "user")
    if not (images or audio or videos or has_text or row.prompt_token_ids):
        raise InputError("The row has no prompt, image or audio. Add one, or remove the row.")
    case = Case(name, turns, images, audio, max_tokens=row.max_tokens, stop=tuple(row.stop), videos=videos)
    return replace(case, raw=is_raw, prompt_ids=tuple(row.prompt_token_ids), settings=settings)


def _nth(case: Case, number: int, n: int) -> Case:
    """Each of a request's outputs is judged by itself. vLLM gives each the next seed."""
    sampling = dict(case.settings.get("sampling", {}))
    if sampling.get("seed", -1) != -1:
        sampling["seed"] += number
    settings = {**case.settings, "sampling": sampling}
    return replace(case, name=f"{case.name}, output {number + 1}", settings=settings, sample=(number, n))


def _check_count(turns: int) -> None:
    if turns > MOST_TURNS:
        raise InputError(
            f"The row has {turns:,} 'turns', and each is a case that repeats all before it. Split "
            f"it into rows of at most {MOST_TURNS}. If they are separate questions, give each its own row."
        )


def _check_turns(row: Row) -> None:
    _check_count(len(row.turns))
    answers = len(row.history) + sum(message.role == "assistant" for message in row.messages)
    if answers > MOST_ANSWERS:
        raise InputError(
            f"The conversation has {answers:,} answers, and each is a case that repeats all before it. "
            f"Split it into rows of at most {MOST_ANSWERS}."
        )


def _check_text(row: Row) -> None:
    try:
        json.dumps(row.model_dump(), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("The text holds half of a surrogate pair, such as \\ud83d. Remove it.") from None


def _message(role: str, text: str) -> Message:
    return Message.model_validate({"role": role, "content": text})


def _messages(row: Row) -> list[Message]:
    messages = list(row.messages) or [_message("user", row.prompt)]
    asking = [at for at, each in enumerate(messages) if each.role == "user"]
    if not asking:
        raise InputError("The conversation has no turn from the user. Add one.")
    if row.options:
        if row.turns:
            raise InputError(f"Choices need a 'question'. With 'turns', write them into one. {TO_IGNORE}")
        is_labelled = all(not a or re.match(rf"\(?{re.escape(a)}[.):]", b) for a, b in row.options.items())
        lines = [text if is_labelled else f"{label}. {text}" for label, text in row.options.items()]
        messages = [_message("user", "\n".join([row.prompt, *lines]))]
    for question, answer in reversed(row.history):
        messages[:0] = [_message("user", question), _message("assistant", answer)]
    if row.system:
        messages.insert(0, _message("system", row.system))
    if row.answer:
        if messages[-1].role == "assistant":
            raise InputError("The row has both an 'answer' and a last turn from the assistant. Keep one.")
        if row.continue_final_message or row.add_generation_prompt is not None:
            raise InputError("An 'answer' always follows the assistant's header. Remove it, or the option.")
        messages.append(_message("assistant", row.answer))
    return messages


def _with_numbered_images(
    messages: list[Message], listed: list[Picture], numbers: list[int]
) -> tuple[list[Message], list[Picture]]:
    """Each mark such as `<image 2>` becomes a plain one. Images that no mark names go first."""
    parts = [part for message in messages if message.role == "user" for part in message.content if part.text]
    named = [int(number) for part in parts for number in _NUMBERED.findall(part.text or "")]
    if not (named and listed):
        return messages, listed
    by_number = dict(
        zip(numbers, listed, strict=True) if len(numbers) == len(listed) else enumerate(listed, 1)
    )
    if absent := [number for number in named if number not in by_number]:
        raise InputError(f"The prompt has <image {absent[0]}>, and the row has no such image. Add it.")
    unnamed = [number for number in by_number if number not in named]
    marked = {id(part): _NUMBERED.sub(IMAGE_MARK, part.text or "") for part in parts}
    marked[id(parts[0])] = IMAGE_MARK * len(unnamed) + marked[id(parts[0])]

    def changed(message: Message) -> Message:
        content = [p.model_copy(update={"text": marked.get(id(p), p.text)}) for p in message.content]
        return message.model_copy(update={"content": content})

    return list(map(changed, messages)), [by_number[number] for number in (*unnamed, *named)]


def _conversation(
    messages: list[Message], listed: list[Picture], folder: Path
) -> tuple[tuple[Turn, ...], tuple[Picture, ...]]:
    """The turns, and their images in order: those that parts name, and `listed` for the other marks."""
    flat = [_flatten(message, folder) for message in messages]
    open_marks = sum(picture is None for _, pictures in flat for picture in pictures)
    if open_marks:
        check_marks(open_marks, len(listed))
    else:
        first = [message.role for message in messages].index("user")
        (start, *rest), pictures = flat[first]
        flat[first] = [IMAGE_MARK * len(listed) + start, *rest], [None] * len(listed) + pictures
    remaining = iter(listed)
    turns = tuple(
        Turn(message.role, "\n".join(pieces), tuple(pieces) if len(pieces) > 1 else (), message.others)
        for message, (pieces, _) in zip(messages, flat, strict=True)
    )
    return turns, tuple(picture or next(remaining) for _, pictures in flat for picture in pictures)


def _with_videos(
    turns: tuple[Turn, ...], messages: list[Message], cells: list[str], folder: Path
) -> tuple[tuple[Turn, ...], tuple[Clip, ...]]:
    """The turns with a mark for each video, and the videos in order, as `_conversation` does for images."""
    listed = [reference for cell in cells for reference in _split(cell, folder)]
    parts = [part for message in messages for part in message.content]
    turns = with_video_marks(turns, len(listed), sum(part.is_video and not part.video for part in parts))
    places: list[str | None] = []
    for part in parts:
        if part.is_video:
            places.append(part.video)
        elif listed:
            places += [None] * (part.text or "").count(VIDEO_TAG)
    if None not in places:
        first = next(at for at, turn in enumerate(turns) if turn.role == "user")
        earlier = sum(turn.text.count(VIDEO_MARK) for turn in turns[:first])
        places[earlier:earlier] = [None] * len(listed)
    remaining = iter(listed)
    return turns, tuple(Clip(*_named(place or next(remaining), folder, "Video")) for place in places)


def _flatten(message: Message, folder: Path) -> tuple[list[str], list[Picture | None]]:
    """A message's `Turn.pieces`, and the image at each of its marks where the message itself names one."""
    pieces, after_text = [""], False
    pictures: list[Picture | None] = []
    for part in message.content:
        if part.is_video:
            pieces[-1] += VIDEO_MARK
        elif part.text is None:
            pieces[-1] += IMAGE_MARK
            pictures.append(_picture(part.image, folder) if part.image else None)
        else:
            pieces += [""] * after_text
            pieces[-1] += part.text
            pictures += [None] * part.text.count(IMAGE_MARK)
        after_text = part.text is not None
    return pieces, pictures


def _split(cell: str, folder: Path) -> list[str]:
    """A table's cell may list several files."""
    if re.match(r"\s*(data:|(?!file:)\w{2,}://)", cell, re.IGNORECASE) or _find(cell, folder):
        return [cell]
    return [piece for piece in re.split(r"[;|,\n]", cell) if piece.strip()] or [cell]


def _picture(reference: str, folder: Path) -> Picture:
    return Picture(*_named(reference, folder, "Image"))


def _named(reference: str, folder: Path, kind: str) -> tuple[str, Path | bytes]:
    """A name for the file or the data URL, and its path or bytes."""
    reference = reference.strip()
    if reference[:5].lower() != "data:":
        path = _locate(reference, folder, kind)
        return path.stem, path
    header, _, payload = reference.partition(",")
    if header.lower().startswith("data:video/jpeg"):
        raise InputError("A video is a list of JPEG frames, which is not read. Give a video file.")
    payload = "".join(unquote(payload).split()).rstrip("=")
    try:
        data = base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except ValueError:
        data = b""
    if not (data and header.lower().endswith(";base64")):
        owner, form = ("An image", "image/png") if kind == "Image" else ("A video", "video/mp4")
        raise InputError(f"{owner}'s data URL is not valid base64. Write it as data:{form};base64,DATA.")
    return f"inline-{digest(data)[:8]}", data


def _locate(reference: str, folder: Path, kind: str) -> Path:
    if path := _find(reference, folder):
        return path
    shown = without_credentials(reference.strip())[:200]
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
