"""Measures whether a tiny checkpoint hides any of its tensors from a check.

    python -m benchmarks.hidden_tensors [--factor X] [--seed N] [--confirm N] [MODEL_TYPE ...]

Each architecture gets the survey's check against vLLM, which gives its tokens and its allowance. If the two
agree, one tensor of each kind is drawn, where a kind is a name without its layer and expert numbers. The
tensor is scaled, Transformers scores the same tokens again, and the change is caught if the mean or the worst
error of the top logprobs passes the allowance. The prompts' own logprobs, which a check compares too, are
left out, so this catches no more than a check would.

A norm cancels the scale of the matrix before it, whatever the checkpoint. So a tensor that is missed is tried
again with only a random half of its entries scaled. `--confirm` repeats some trials as whole checks, with the
scaled checkpoint in vLLM.
"""

from __future__ import annotations

import random
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from safetensors import safe_open

import harness
from benchmarks.edits import change_weights
from harness.compare.values import measure
from harness.core.result import Result
from harness.core.trace import Logprobs
from harness.families.shared import loading
from harness.survey.catalogue import catalogue
from harness.survey.run import CASES
from harness.tiny import write_tiny
from harness.tiny.shared.weights import normal

TOP = 5
OPTIONS = {**CASES["text"], "dtype": "float32", "num_logprobs": TOP}


@dataclass(frozen=True)
class Trial:
    model_type: str
    tensor: str
    in_half: bool
    caught: bool


def kind_of(tensor: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", tensor)


def draw_tensors(folder: Path, seed: int) -> list[str]:
    kinds: dict[str, list[str]] = {}
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in sorted(file.keys()):
            if file.get_tensor(name).is_floating_point():
                kinds.setdefault(kind_of(name), []).append(name)
    return [random.Random(f"{seed} {kind}").choice(names) for kind, names in kinds.items()]


def scaled_copy(folder: Path, tensor: str, factor: float, in_half: bool) -> Path:
    def scale(weights: dict[str, Any]) -> None:
        chosen = normal(tensor, weights[tensor].shape, 0) > 0 if in_half else torch.tensor(True)
        weights[tensor] = torch.where(chosen, weights[tensor] * factor, weights[tensor])

    copy = Path(shutil.copytree(folder, folder.with_name(f"{folder.name}-scaled"), dirs_exist_ok=True))
    change_weights(scale)(copy)
    return copy


def logprobs(folder: Path, outputs: Sequence[list[int]]) -> torch.Tensor:
    """Transformers' logprobs at each position of the outputs, one for each of the survey's prompts."""
    _, tokenizer, model = loading.load(str(folder), torch.float32, loading.Asked(trust_remote_code=False))
    rows = []
    for prompt, output in zip(OPTIONS["prompts"], outputs, strict=True):
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        with torch.no_grad():
            logits = model(torch.tensor([ids + output[:-1]], device=model.device), use_cache=False).logits
        rows.append(logits[0, -len(output) :].log_softmax(-1))
    return torch.cat(rows).cpu()


def is_caught(plain: torch.Tensor, changed: torch.Tensor, result: Result) -> bool:
    def rows(values: torch.Tensor, most: int) -> Logprobs:
        best = values.topk(most)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return Logprobs.from_rows([dict(zip(ids, found, strict=True)) for ids, found in pairs])

    assert result.allowance
    errors = measure(rows(plain, plain.shape[1]), rows(changed, TOP), TOP)
    return errors.mean > result.allowance.mean or errors.worst > result.allowance.worst


def try_tensors(folder: Path, result: Result, factor: float, seed: int) -> Iterator[Trial]:
    outputs = [case.token_ids for case in result.cases]
    plain = logprobs(folder, outputs)
    reported = np.concatenate([case.reference_top.values[:, 0] for case in result.cases])
    if not np.allclose(plain.max(-1).values, reported, atol=1e-3):
        click.echo(f"{folder.name}: left out, as a plain forward pass is not what the check's reference ran")
        return
    for tensor in draw_tensors(folder, seed):
        for in_half in (False, True):
            caught = is_caught(plain, logprobs(scaled_copy(folder, tensor, factor, in_half), outputs), result)
            yield Trial(folder.name, tensor, in_half, caught)
            if caught:
                break


def confirm(trial: Trial, folder: Path, factor: float) -> bool:
    """Whether a whole check says `different` when vLLM has the scaled tensor."""
    copy = scaled_copy(folder, trial.tensor, factor, trial.in_half)
    return harness.check(folder, candidate_model=copy, **OPTIONS).verdict == "different"


def summarise(trials: Sequence[Trial], factor: float) -> None:
    whole = [trial for trial in trials if not trial.in_half]
    hidden = [trial for trial in trials if trial.in_half and not trial.caught]
    types = len({trial.model_type for trial in trials})
    click.echo(f"{len(whole)} tensors of {types} architectures, scaled by {factor}")
    for how, count in (
        ("whole", sum(t.caught for t in whole)),
        ("whole or in half", len(whole) - len(hidden)),
    ):
        click.echo(f"  caught when scaled {how}: {count} ({count / max(1, len(whole)):.1%})")
    for kind, count in Counter(".".join(kind_of(t.tensor).split(".")[-2:]) for t in hidden).most_common():
        owners = [t.model_type for t in hidden if kind_of(t.tensor).endswith(kind)]
        click.echo(f"  missed {count} of the kind {kind}: {', '.join(owners)}")


@click.command(help=__doc__)
@click.argument("model_types", nargs=-1)
@click.option("--factor", default=1.1, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--confirm", "confirmations", default=20, show_default=True)
def main(model_types: tuple[str, ...], factor: float, seed: int, confirmations: int) -> None:
    transformers.utils.logging.disable_progress_bar()
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in catalogue(model_types, "text", {}):
            if row.reason:
                continue
            folder = write_tiny(f"type:{row.model_type}", Path(scratch, row.model_type))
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
