"""How often `--explain` names the right place, for faults that are placed at random.

    python -m benchmarks.locations [--seed N] [--each N] [--dtype DTYPE] [--verbose] [TYPE[:VARIANT] ...]

Each architecture is a tiny checkpoint on which the engines agree. A fault is a change to one tensor in the
candidate's copy, or to one step of a running vLLM that has no tensor. Where it lies is told from its name
alone, by tables that share nothing with the product's.
"""

from __future__ import annotations

import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from safetensors import safe_open

import harness
from benchmarks import edits, patches
from harness.runtime.pool import shared_pool
from harness.survey.run import LONG_PROMPT
from harness.tiny import write_tiny

TEXT = "llama qwen2 qwen3 gemma2 gemma3_text phi3 phi olmo2 granite gpt2 gpt_neox opt starcoder2 glm4"
EXPERTS = "mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoeshared"
LATENT = "deepseek_v2:rope_yarn deepseek_v3:rope_yarn"
RECURRENT = "nemotron_h falcon_h1 granitemoehybrid"
VISION = "llava qwen2_5_vl idefics3"
ARCHITECTURES = f"{TEXT} {EXPERTS} {LATENT} {RECURRENT} {VISION}".split()

STEPS = {
    r"shared_(experts?|mlp)": ("mlp", "shared_expert"),
    r"\.(gate|router)\.": ("mlp", "router"),
    r"\.experts\.|moe\.(in|out)put_linear": ("mlp", "experts"),
    r"(mixer|mamba)\.(conv1d|A_log|D$|dt_bias)": ("mixer", "core"),
    r"(mixer|mamba)\.norm\.": ("mixer", "gated_norm"),
    r"(mixer|mamba)\.(in_proj|out_proj)": ("mixer", r"\2"),
    r"(query_key_value|c_attn|qkv(_proj)?)\.": ("attention", "qkv_proj"),
    r"(attn|attention|mixer)\.(o_proj|out_proj|dense|c_proj|proj)\.": ("attention", "o_proj"),
    r"\.sinks": ("attention", "core"),
    r"(attn|attention|mixer)\.((?:q|k|v|kv)_\w+)\.": ("attention", r"\2"),
    r"(gate_up_proj|gate_proj)\.": ("mlp", r"\1"),
    r"(up_proj|fc1|c_fc|dense_h_to_4h)\.": ("mlp", "up_proj"),
    r"(down_proj|fc2|c_proj|dense_4h_to_h)\.": ("mlp", "down_proj"),
    r"(input_layernorm|ln_1|norm1|self_attn_layer_norm|\d\.norm)\.": ("first", "norm"),
    r"post_self_attn_layernorm": ("attention", "post_norm"),
    r"post_(feedforward|mlp)_layernorm": ("mlp", "post_norm"),
    r"post_attention_layernorm|pre_(feedforward|ff)_layernorm|ln_2|norm2|final_layer_norm": ("mlp", "norm"),
}
"""By a tensor's name in a checkpoint. The first pattern that matches counts."""
_LAYER = re.compile(r"\.(?:layers|h|blocks)\.(\d+)\.")
_TENSOR = re.compile("As loaded on|computes as if")

Place = tuple[str, int | None, str | None, str | None]


@dataclass(frozen=True)
class Placed:
    name: str
    place: Place
    edit: edits.Edit | None = None
    patch: patches.Patch | None = None


def place_of(name: str, names: list[str]) -> Place | None:
    """None for a tensor outside the layers."""
    if not (layer := _LAYER.search(name)):
        return None
    beside = " ".join(other for other in names if other.startswith(name[: layer.end()]))
    match, (block, step) = next((m, to) for pattern, to in STEPS.items() if (m := re.search(pattern, name)))
    if "post_attention_layernorm" in name and "post_feedforward" in beside:
        block, step = "attention", "post_norm"
    if block == "first":
        block = (
            "mixer"
            if "conv1d" in beside
            else "attention"
            if re.search("attn|attention|q_proj", beside)
            else "mlp"
        )
    return "vision" if "vis" in name else "decoder", int(layer[1]), block, match.expand(step)


def _damage(kind: str, name: str, seed: int, weights: dict[str, Any]) -> None:
    tensor, generator = weights[name], torch.Generator().manual_seed(seed)
    if kind == "lost":
        tensor.zero_()
    elif kind == "transposed":
        weights[name] = tensor.T.contiguous()
    elif kind == "noisy":
        tensor += 0.05 * tensor.abs().mean() * torch.randn(tensor.shape, generator=generator)
    elif kind == "half scaled":
        tensor[: len(tensor) // 2] *= 1.3
    else:
        tensor *= 1.1


def _scaled_step(layer: int, ending: str, model: Any) -> None:
    """Changes one layer's step. Layers may share their rope, so it acts only while that layer runs."""
    [owner] = [
        m for n, m in model.named_modules() if re.search(rf"(layers|h)\.{layer}$", n) and "vis" not in n
    ]
    step = next(m for n, m in owner.named_modules(remove_duplicate=False) if re.search(ending, n))
    running: list[bool] = []
    owner.register_forward_pre_hook(lambda *_: running.append(True))
    owner.register_forward_hook(lambda *_: running.clear())

    def scaled(forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if running:  # Only some values, since a norm that follows would undo a scale of them all.
            (output[0] if isinstance(output, tuple) else output)[..., ::2] *= 1.2
        return output

    step.forward = partial(scaled, step.forward)


def faults_of(folder: Path, count: int, choose: random.Random) -> Iterator[Placed]:
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    places = {name: place for name in sorted(shapes) if (place := place_of(name, list(shapes)))}
    by_step: dict[Any, list[Any]] = {}
    for name, place in places.items():
        by_step.setdefault((place[0], *place[2:]), []).append(name)
    hooks = {
        ("attention", "rope"): r"rotary_emb$",
        ("attention", "core"): r"\.attn$",
        ("mlp", "activation"): r"\.(act|act_fn)$|^activation_fn$",
    }
    # Each step is as likely as any other, however many tensors it has.
    kinds = [*by_step, *hooks]
    for kind in choose.sample(kinds, len(kinds))[:count]:
        if kind in by_step:
            name = choose.choice(by_step[kind])
            is_square = len(shapes[name]) == 2 and shapes[name][0] == shapes[name][1]
            damage = choose.choice(["lost", "noisy", "scaled", "half scaled", *["transposed"] * is_square])
            edit = edits.change_weights(partial(_damage, damage, name, choose.randrange(1 << 30)))
            yield Placed(f"{name} {damage}", places[name], edit=edit)
            continue
        needs = (kind[0], "o_proj" if kind[0] == "attention" else "down_proj")
        if layers := sorted({p[1] for p in places.values() if p[0] == "decoder" and p[2:] == needs}):
            layer = choose.choice(layers)
            patch = partial(_scaled_step, layer, hooks[kind])
            yield Placed(f"{kind[1]} of layer {layer} scaled", ("decoder", layer, *kind), patch=patch)


def check(fault: Placed, folder: Path, dtype: str) -> Any:
    """None if this architecture has no module for the fault."""
    has_images = any(folder.glob("*processor_config.json"))
    cases = (
        {"size_factors": [0.25], "only": ["stop_sign x0.25"]} if has_images else {"prompts": [LONG_PROMPT]}
    )
    options = {**cases, "max_tokens": 4 if dtype == "float32" else 32, "dtype": dtype, "explain": True}
    if fault.edit:
        with tempfile.TemporaryDirectory() as scratch:
            fault.edit(broken := shutil.copytree(folder, Path(scratch, "broken")))
            return harness.check(folder, candidate_model=broken, **options)
    with harness.VllmRunner(folder, dtype=dtype, enforce_eager=True) as engine:
        try:
            engine.apply_model(fault.patch)
        except harness.EngineError:
            return None
        return harness.check(folder, candidate=engine, **options)


def grade(result: Any, place: Place) -> str:
    """A less exact answer is not wrong."""
    if result.stage != "model":
        return "not caught" if result.verdict == "equivalent" else "no verdict"
    found = tuple(vars(result.location).values()) if result.location else (None,) * 4
    if any(one is not None and one != other for one, other in zip(found, place, strict=True)):
        return "WRONG"
    return "step" if found == place else "block" if found[:3] == place[:3] else "unsure"


@click.command(help=__doc__)
@click.option("--seed", default=1)
@click.option("--each", default=6, help="Faults for each architecture.")
@click.option("--dtype", default="float32")
@click.option("--verbose", is_flag=True, help="Print the explanation of each fault that has no right step.")
@click.argument("types", nargs=-1)
def main(seed: int, each: int, dtype: str, verbose: bool, types: tuple[str, ...]) -> None:
    counts: Counter[str] = Counter()
    for architecture in types or ARCHITECTURES:
        model_type, _, variant = architecture.partition(":")
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(
                write_tiny(f"type:{model_type}", Path(scratch, model_type), variant=variant or None)
            )
            for fault in faults_of(folder, each, random.Random(f"{seed} {architecture}")):
                if (result := check(fault, folder, dtype)) is None:
                    continue
                counts[outcome := grade(result, fault.place)] += 1
                said = result.explanation
                counts["tensor named"] += bool(
                    fault.edit and said and any(map(_TENSOR.search, said.evidence))
                )
                counts["tensor faults"] += bool(fault.edit and result.stage == "model")
                found = " ".join(map(str, vars(result.location).values())) if result.location else "-"
                print(f"| {architecture} | {fault.name} | {found} | {outcome} |", flush=True)
                if verbose and outcome != "step":
                    print(*([said.summary, *said.evidence] if said else [result]), sep="\n    ", flush=True)
        shared_pool().stop_idle()
    print(dict(counts))
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
