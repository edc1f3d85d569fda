"""The models that the benchmarks and the tests run: real ones by name, and tiny ones written on demand."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.tiny import write_tiny

REAL = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolVLM": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "Pythia": "EleutherAI/pythia-70m",
    "Whisper": "openai/whisper-tiny",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "E5": "intfloat/e5-small-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "NER": "dslim/bert-base-NER",
}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
TINY_TEXT: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny llama": ("llama", {"num_hidden_layers": 4}),
    "tiny llama, 12k": ("llama", {"max_position_embeddings": 12288}),
    "tiny llama, 40k": ("llama", {"max_position_embeddings": 40960}),
    "tiny llama, 64 layers": ("llama", {"num_hidden_layers": 64}),
    "tiny llama, scaled rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "tiny mistral": ("mistral", {"sliding_window": 48}),
    "tiny qwen2": ("qwen2", {"num_hidden_layers": 3}),
    "tiny qwen3": ("qwen3", {}),
    "tiny gemma2": ("gemma2", {}),
    "tiny phi3": ("phi3", {}),
    "tiny olmo2": ("olmo2", {}),
    "tiny granite": ("granite", {"attention_multiplier": 0.18}),
    "tiny mixtral": ("mixtral", {**EXPERTS, "head_dim": 32}),
    "tiny qwen3-moe": ("qwen3_moe", {**EXPERTS, "num_experts": 8, "moe_intermediate_size": 128}),
    "tiny gpt-oss": ("gpt_oss", {**EXPERTS, "head_dim": 32, "sliding_window": 48}),
}


def model_path(name: str, folder: Path) -> str:
    """`name` is a key above, `tiny FAMILY`, `tiny TYPE:VARIANT` or `tiny TYPE, task TASK`."""
    if name in REAL:
        return REAL[name]
    path = folder / name.replace(",", "").replace(" ", "-").replace(":", "-")
    if not path.exists():
        if name in TINY_TEXT:
            from harness.tiny.shared.text import write_text_model

            write_text_model(path, TINY_TEXT[name][0], **TINY_TEXT[name][1])
        elif ", task " in name:
            model_type, task = name.removeprefix("tiny ").split(", task ")
            write_tiny(f"type:{model_type}", path, variant=task)
        elif ":" in name:
            model_type, variant = name.removeprefix("tiny ").split(":")
            write_tiny(f"type:{model_type}", path, variant=variant)
        else:
            write_tiny(name.removeprefix("tiny "), path)
    return str(path)
