"""Runs each of Transformers' blocks on the input that vLLM gave its own, so that rounding cannot pile up.

A case is followed twice. The 16-bit model writes what its blocks make of those inputs. The float32 model
then sets that and vLLM's outputs against its own. `follow` walks the model, `routes` sends each token to
the experts that vLLM chose, `rivals` tries other formulas, and `figures` measures.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.trace import Trace
from harness.engines.hf.worker.blocks.follow import Follower
from harness.engines.hf.worker.blocks.joints import Joints
from harness.engines.worker.row_files import RowFiles
from harness.engines.worker.structure import Structure
from harness.runtime.worker.serve import describe_error


def follow_case(
    model: Any,
    parts: Structure,
    run: Callable[[], Trace],
    is_media: list[bool] | None,
    *,
    folder: str,
    name: str,
    own_folder: str,
    is_rounded: bool,
    skipped: list[str],
    scales: dict[str, float],
) -> dict[str, Any]:
    """`folder` has what vLLM wrote for the request `name`, and `own_folder` what these two passes write.

    `is_media` has an entry for each token of the prompt. It is None if the media's tokens are not known.
    """
    candidate, own = RowFiles.open(Path(folder)), Path(own_folder)
    rounded = RowFiles.open(own) if (own / "index.json").exists() else RowFiles(own, candidate.dtype)
    joints = Joints(candidate, name, rounded, is_rounded, skipped, scales)
    try:
        with Follower(model, parts, joints, is_media):
            trace = run()
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        if "out of memory" in str(error):
            raise
        traceback.print_exc()  # A layer of an unforeseen form. The model itself has run this case before.
        return {"failure": describe_error(error)}
    if is_rounded:
        rounded.close()
    for number, span in enumerate(joints.spans):
        np.savez(path := own / f"span {number}.npz", **span["columns"])
        span["columns"] = str(path)
    return {"trace": trace, "spans": joints.spans, "left_over": joints.blocks}
