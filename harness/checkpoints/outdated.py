"""Recognises the failure of a checkpoint's own code that was written for Transformers 4."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path
from types import FrameType

VERSION_4 = "4.56.2"
AS_REFERENCE = f"pass --reference hf@{VERSION_4}"
REMOTE = "transformers_modules."
"""How the name of each module of remote code begins."""
SYMPTOMS = (AttributeError, KeyError, TypeError)
"""What a renamed attribute, a dropped key of a config or a changed signature ends in."""


def advice(error: BaseException, remedy: str, imports_only: bool = False) -> str:
    """Where the code failed, and the remedy. Empty for any other error, such as a missing package."""
    version = str(getattr(sys.modules.get("transformers"), "__version__", "4"))
    while error.__cause__ is not None:
        error = error.__cause__
    is_gone = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "transformers"
    if version.startswith("4") or not (is_gone or (isinstance(error, SYMPTOMS) and not imports_only)):
        return ""
    frames = list(traceback.walk_tb(error.__traceback__))
    places = [
        f" in line {line} of {Path(frame.f_code.co_filename).name}"
        for frame, line in frames
        if str(frame.f_globals.get("__name__")).startswith(REMOTE)
    ]
    if not places and not any(_is_inherited(frame) for frame, _ in frames):
        return ""
    return (
        f"The checkpoint's own code failed{''.join(places[-1:])}, under Transformers {version}. If it was "
        f"written for Transformers 4, {remedy}."
    )


def _is_inherited(frame: FrameType) -> bool:
    """Whether it runs a method of Transformers on an object of the remote code."""
    return type(frame.f_locals.get("self")).__module__.startswith(REMOTE)
