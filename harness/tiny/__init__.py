"""Small, seeded, random checkpoints of real architectures."""

from __future__ import annotations

import filecmp
import inspect
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from harness.core.errors import InputError
from harness.families import Family, all_families


def write_tiny(
    source: str | Path,
    folder: Path | str,
    seed: int = 0,
    variant: str | None = None,
    *,
    trust_remote_code: bool = False,
) -> Path:
    """Write a tiny checkpoint as `folder`, which appears whole or not at all.

    `source` is a family's name, a `model_type`, or a checkpoint's folder or Hub name, tried in that order.
    `type:` before a model type passes over a family of the same name. `variant` turns on one thing that the
    config has off. With `trust_remote_code`, the code that a checkpoint brings is run, and kept. A folder
    that holds this very checkpoint already is left as it is.
    """
    if seed < 0:
        raise InputError(f"The seed {seed} is negative. Give 0 or more.")
    target = Path(folder).expanduser().resolve()
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        is_written = (target / "config.json").is_file()
        if target.exists() and not is_written and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{folder} exists and is not an empty folder. Name a new or empty one.")
        write = _writer(source, variant, trust_remote_code)
        partial.mkdir(parents=True)
        write(partial, seed)
        if is_written:
            if not _same_files(partial, target):
                raise InputError(
                    f"{folder} is not an empty folder, and holds another checkpoint or further files. "
                    "Remove it, or name a new or empty one."
                )
        elif target == Path.cwd():
            # Replacing the working directory would strand the user's shell in a deleted one.
            for path in sorted(partial.iterdir(), key=lambda path: path.name == "config.json"):
                path.replace(target / path.name)
        else:
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error}). Name another folder.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return target


def _same_files(one: Path, other: Path) -> bool:
    if not (one.is_dir() and other.is_dir()):
        return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
    names = {path.name for folder in (one, other) for path in folder.iterdir()}
    return all(_same_files(one / name, other / name) for name in names)


def _writer(source: str | Path, variant: str | None, trust_remote_code: bool) -> Callable[[Path, int], None]:
    families = _tiny_writers()
    if isinstance(source, str) and source in families and variant is None:
        return families[source].write_tiny
    from harness.tiny.sources import writer_for

    return writer_for(source, variant, sorted(families), trust_remote_code)


def _tiny_writers() -> dict[str, type[Family]]:
    inherited = inspect.getattr_static(Family, "write_tiny")
    own = [
        f for f in all_families() if f.tiny_writer or inspect.getattr_static(f, "write_tiny") is not inherited
    ]
    return {family.name: family for family in reversed(own)}
