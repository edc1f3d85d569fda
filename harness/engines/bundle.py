"""A ZIP file of one JSON document and the files that it names, each checked against a digest."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.system.files import atomic_file, digest, store
from harness.core.trace import Trace

DOCUMENT = "document.json"
DIGEST = "document.digest"
LARGEST_MEMBER = 2 << 30


class Damaged(Exception):
    pass


def write_bundle(path: Path, document: Any, files: Iterable[str], *, compress: bool) -> None:
    """`files` are named after their content."""
    data = json.dumps(document).encode()
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic_file(path) as file, zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr(DOCUMENT, data)
        archive.writestr(DIGEST, digest(data))
        for name, source in sorted({Path(source).name: source for source in files}.items()):
            archive.write(source, f"files/{name}")


def read_bundle(path: Path, folder: Path | None) -> Any:
    """The document. Its files are put in `folder`, if one is given."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            raise Damaged("it is not a whole ZIP file") from None
        data = _member(archive, DOCUMENT)
        if _member(archive, DIGEST) != digest(data).encode():
            raise Damaged(f"{DOCUMENT} does not match its digest")
        for name in archive.namelist():
            match = re.fullmatch(r"files/([0-9a-f]{32})(\.\w+)", name)
            if folder and match and store(folder, _member(archive, name), match[2]).stem != match[1]:
                raise Damaged(f"{name} does not match its digest")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise Damaged(f"{DOCUMENT} is not JSON") from None


def portable(trace: Trace) -> dict[str, Any]:
    """A trace that names its files without their folder."""
    return replace(trace, pixels=trace.pixels and [Path(path).name for path in trace.pixels]).to_json()


def in_folder(names: Iterable[str], folder: Path) -> list[str]:
    paths = [folder / Path(name).name for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise Damaged(f"it lacks the file {missing[0]}")
    return [str(path) for path in paths]


def restore(data: dict[str, Any], folder: Path | None) -> Trace:
    trace = Trace.from_json(data)
    return replace(trace, pixels=in_folder(trace.pixels, folder) if trace.pixels and folder else None)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        if archive.getinfo(name).file_size > LARGEST_MEMBER:
            raise Damaged(f"{name} is too large")
        return archive.read(name)
    except (KeyError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError):
        raise Damaged(f"{name} is missing or unreadable") from None
