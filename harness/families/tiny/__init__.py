"""Writers of tiny checkpoints: real architectures with seeded random weights.

Configs are written as plain JSON in the spelling of the Hub's checkpoints. What Transformers saves is
spelled for its own version, and older engines misread or refuse it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(data, indent=2, sort_keys=True) + "\n", encoding="utf-8")
