"""How each family's authors prepare images: the third opinion when the engines disagree."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prepared:
    """One image as a recipe prepares it."""

    pixels: np.ndarray
    """float32, in the order in which the model takes its values."""
    placeholders: int | None = None
    """How many placeholder tokens stand for it in the prompt."""
