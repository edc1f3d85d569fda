"""Measures whether a tiny vision checkpoint hides any of its tensors from a check.

    python -m benchmarks.hidden_vision_tensors [--factor X] [--seed N] [--confirm N] [MODEL_TYPE ...]

The method is that of `benchmarks.hidden_tensors`, on the survey's cases with images. The tensors of the
vision tower and the projector are drawn like the others. One that is missed is also scaled by -3, whole and
in half. If that is missed too, it is named and left out of the share. Read those names: each should be a
tensor that the architecture never uses, such as a layer after the one that gives the features.
"""

from __future__ import annotations

import random
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers

import harness
from benchmarks.hidden_tensors import TOP, Trial, draw_tensors, is_caught, scaled_copy, summarise
from harness.checking.plan import make_plan
from harness.core.options import Options
from harness.core.result import Result
from harness.engines.hf.worker import inputs as hf_inputs
from harness.families.shared import loading
from harness.survey.run import CASES
from harness.tiny.vision import MODEL_TYPES, write_vision

OPTIONS = {**CASES["vision"], "dtype": "float32", "num_logprobs": TOP}
GROSS_FACTOR = -3.0

Scored = tuple[dict[str, Any], int]
"""A model's inputs that end in an output, and the length of that output."""


def scored_inputs(folder: Path, result: Result) -> list[Scored]:
    config, processor, _ = loading.load(str(folder), torch.float32, loading.Asked(False, weights=False))
    found = []
    with tempfile.TemporaryDirectory() as spool:
        plan = make_plan(Options(str(folder), **OPTIONS), Path(spool))
        arguments = plan.reference.processor_args
        for job, case in zip(plan.jobs, result.cases, strict=True):
            inputs, _ = hf_inputs.prepare(processor, processor.tokenizer, job.request, arguments)
            found.append(
                (hf_inputs.extend(inputs, case.token_ids[:-1], config.model_type), len(case.token_ids))
            )
    return found


def logprobs(folder: Path, cases: list[Scored]) -> torch.Tensor:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    rows = []
    for inputs, length in cases:
        with torch.no_grad():
            logits = model(**hf_inputs.to_model(inputs, model.device, torch.float32), use_cache=False).logits
        rows.append(logits[0, -length:].log_softmax(-1))
    return torch.cat(rows)


def try_tensors(folder: Path, result: Result, factor: float, seed: int) -> Iterator[Trial]:
    """Trials of the tensors that some logprob depends on. The others are named as they are found."""
    cases = scored_inputs(folder, result)
    plain = logprobs(folder, cases)
    reported = np.concatenate([case.reference_top.values[:, 0] for case in result.cases])
    if not np.allclose(plain.max(-1).values, reported, atol=1e-3):
        raise click.ClickException(f"For {folder.name}, a plain forward pass is not what the reference ran.")

    def trial(tensor: str, scale: float, in_half: bool) -> Trial:
        changed = logprobs(scaled_copy(folder, tensor, scale, in_half), cases)
        return Trial(folder.name, tensor, in_half, is_caught(plain, changed, result))

    for tensor in draw_tensors(folder, seed):
        if (whole := trial(tensor, factor, False)).caught:
            yield whole
        elif trial(tensor, GROSS_FACTOR, False).caught or trial(tensor, GROSS_FACTOR, True).caught:
            yield from (whole, trial(tensor, factor, True))
        else:
            click.echo(f"{folder.name}: no logprob depends on {tensor}")


def confirm(trial: Trial, folder: Path, factor: float) -> bool:
    """Whether a whole check says `different` when vLLM has the scaled tensor."""
    copy = scaled_copy(folder, trial.tensor, factor, trial.in_half)
    return harness.check(folder, candidate_model=copy, **OPTIONS).verdict == "different"


@click.command(help=__doc__)
@click.argument("model_types", nargs=-1, type=click.Choice(sorted(MODEL_TYPES)))
@click.option("--factor", default=1.1, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--confirm", "confirmations", default=20, show_default=True)
def main(model_types: tuple[str, ...], factor: float, seed: int, confirmations: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in model_types or MODEL_TYPES:
            folder = Path(scratch, model_type)
            folder.mkdir()
            write_vision(model_type, folder, 0)
            if result := harness.check(folder, **OPTIONS):
                trials += try_tensors(folder, result, factor, seed)
        summarise(trials, factor)
        again = random.Random(seed).sample(trials, min(confirmations, len(trials)))
        outcomes = Counter((t.caught, confirm(t, Path(scratch, t.model_type), factor)) for t in again)
    for (cheaply, in_vllm), count in sorted(outcomes.items()):
        first, second = ("caught" if caught else "missed" for caught in (cheaply, in_vllm))
        click.echo(f"  {count} that were {first} here were {second} by a whole check against vLLM")


if __name__ == "__main__":
    main()
