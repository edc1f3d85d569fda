"""Has `--repro` write a script for each known fault that a tiny checkpoint shows on this machine.

python -m benchmarks.repros FOLDER [--match TEXT]
"""

from __future__ import annotations

import re
import sys
import tempfile
from pathlib import Path

import click

import harness
from benchmarks.detection import row
from harness.engines.hf.engine import TINY, HfEngine
from harness.known.files import read_known
from harness.report.wording.reducing import extent
from harness.runtime.devices import has_nvidia_gpu
from harness.runtime.pool import shared_pool
from harness.survey.run import CASES

LONGEST = 79
OWN_ROW = {
    "dropped-mlp-bias": "falcon_h1",
    "cpu-rope-3d": "lfm2",
    "latent-norm-epsilon": "minicpm3",
    "tied-head-ignored": "olmoe",
}
"""The first row of these causes has a second fault too."""


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--match", default="")
def main(folder: Path, match: str) -> None:
    rows = [
        one
        for one in read_known("default").architectures
        if one.verdict == "different" and one.kind != "pooling"
    ]
    rows = [one for one in rows if one.device != "gpu" or has_nvidia_gpu()]
    chosen = {one.cause: one for one in reversed(rows)}
    chosen |= {one.cause: one for one in reversed(rows) if OWN_ROW.get(one.cause) == one.model_type}
    row("cause", "model", "lines", "seconds", "what is left")
    written = 0
    for cause, known in sorted(item for item in chosen.items() if re.search(match, item[0])):
        script = folder / f"{cause.replace('-', '_')}.py"
        with tempfile.TemporaryDirectory() as scratch:
            model = f"{scratch}/{known.model_type}"
            HfEngine().call(
                TINY, "write", 300, model_type=known.model_type, variant=known.variant, folder=model
            )
            result = harness.check(model, repro=script, no_cache=True, **CASES[known.kind])
            shared_pool().stop_idle()
        reduced = result.reduced
        lines = len(script.read_text().splitlines()) if reduced and reduced.script else None
        written += bool(lines and lines <= LONGEST)
        words = f"{extent(reduced)} {reduced.reason}" if reduced else " ".join(result.errors + result.notes)
        row(cause, known.model_type, lines, round(result.seconds), words)
    print(f"{written} scripts of at most {LONGEST} lines were run, and showed their fault.")
    sys.exit(not written)


if __name__ == "__main__":
    main()
