"""Whether a model that is too large for a float32 reference gets a measured verdict, and in how much memory.

python -m benchmarks.large FOLDER [--layers N] [--width N] [--reference-memory SIZE]

It writes a random Llama in bfloat16, by default of 6.7 billion parameters, and checks one running vLLM twice:
as it is, and with one MLP scaled by 1%.
"""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import psutil
import torch
from safetensors.torch import save_file

import harness
from benchmarks.patches import scale_output
from harness.core.result import Location
from harness.tiny.shared.text import write_text_model

VOCABULARY = 32000
PROMPTS = ["The tide", "A bee", "In May", "Two"]


def write_large(folder: Path, layers: int, width: int) -> None:
    """A file for each layer. Its matrices are stretches of one pool of random numbers, to save time."""
    write_text_model(folder, "llama")
    (folder / "model.safetensors").unlink()
    inner, generator = width * 43 // 16, torch.Generator().manual_seed(0)
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 128)
    (folder / "config.json").write_text(
        json.dumps(config | {"torch_dtype": "bfloat16", "vocab_size": VOCABULARY})
    )
    pool = torch.randn(2 * width * max(inner, VOCABULARY), generator=generator).bfloat16()

    def matrix(rows: int, columns: int, gain: float = 1.0) -> torch.Tensor:
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        return pool[start : start + rows * columns].view(rows, columns) * (gain / columns**0.5)

    def layer(name: str) -> dict[str, torch.Tensor]:
        shapes = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
        shapes |= {
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        found = {key: matrix(*shape) for key, shape in shapes.items()}
        found |= {f"{key}_layernorm": torch.ones(width).bfloat16() for key in ("input", "post_attention")}
        return {f"{name}.{key}.weight": value for key, value in found.items()}

    head = matrix(VOCABULARY, width, 3)
    head[config["vocab_size"] :] *= 0.1  # The tokenizer has no such tokens.
    head[:4] = 0  # Or an output might end at once.
    ends = {"model.embed_tokens.weight": matrix(VOCABULARY, width, width**0.5), "lm_head.weight": head}
    index = {}
    for number in range(layers + 1):
        tensors = layer(f"model.layers.{number}") if number < layers else ends
        tensors |= {"model.norm.weight": torch.ones(width).bfloat16()} if number == layers else {}
        save_file(tensors, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
        index |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


@contextmanager
def peak_memory() -> Iterator[dict[str, float]]:
    """In GB: the most that all of Transformers' processes held together, and the same for vLLM's.

    Pages that processes share count once, and those of mapped files count too.
    """
    peaks, done = {"hf": 0.0, "vllm": 0.0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            held = dict.fromkeys(peaks, 0.0)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    for name in (name for name in held if f"engines.{name}." in " ".join(child.cmdline())):
                        held[name] += child.memory_full_info().pss / 1e9
            peaks.update({name: max(peaks[name], now) for name, now in held.items()})

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    done.set()


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--layers", default=32)
@click.option("--width", default=4096)
@click.option("--reference-memory")
def main(folder: Path, layers: int, width: int, reference_memory: str | None) -> None:
    if not folder.exists():
        write_large(folder, layers, width)
    options = {"prompts": PROMPTS, "raw_prompts": True, "max_tokens": 8, "reference_memory": reference_memory}
    size = {
        "max_model_len": 256,
        "kv_cache_memory_bytes": 256 * 8 * 4 * width * layers,
        "enforce_eager": True,
    }
    results = []
    with harness.VllmRunner(folder, dtype="bfloat16", **size) as engine:
        for patch in (None, scale_output(f"layers.{layers // 2}.mlp", 1.01)):
            if patch:
                engine.apply_model(patch)
            with peak_memory() as peaks:
                results.append(result := harness.check(folder, candidate=engine, no_cache=True, **options))
            print(f"{result}\n{result.seconds:.0f} s. Peak GB: {peaks}\n", flush=True)
    healthy, faulty = results
    is_measured = healthy.allowance and healthy.allowance.source == "measured"
    sys.exit(not (healthy and is_measured and faulty.location == Location("decoder", layers // 2, "mlp")))


if __name__ == "__main__":
    main()
