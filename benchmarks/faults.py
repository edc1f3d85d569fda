"""The faults, each with the stage and the place at which it ought to be found."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import harness
from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.models import model_path

ONE_TILE = {"size": {"longest_edge": 512}}


@dataclass(frozen=True)
class Fault:
    name: str
    model: str
    where: str
    """A stage, or for the `model` stage a location: `part`, or `part layer block`.
    It is `model` where no module is at fault."""
    patch: p.Patch | None = None
    edit: e.Edit | None = None
    suite: str | None = "quick"
    both: e.Edit | None = None
    """Changes the checkpoint that both sides load."""
    options: dict[str, Any] = field(default_factory=dict)
    engine_args: dict[str, Any] = field(default_factory=dict)
    """For the engine that is patched."""

    @property
    def stage(self) -> str:
        return self.where if self.where in ("prompt", "pixels", "sampling", "text") else "model"

    def check(self, models: Path, dtype: str = "float32", run: Any = harness.check, **options: Any) -> Any:
        model = model_path(self.model, models)
        processor_args = ONE_TILE if self.model == "SmolVLM" else {}
        options = {"dtype": dtype, "suite": self.suite, "processor_args": processor_args, **options}
        with tempfile.TemporaryDirectory() as folder:
            if self.both:
                model = str(shutil.copytree(model, Path(folder, "both")))
                self.both(Path(model))
            if self.edit:
                options["candidate_model"] = shutil.copytree(model, Path(folder, "broken"))
                self.edit(options["candidate_model"])
            if not self.patch:
                return run(model, **options, **self.options)
            # A hook does nothing in a compiled model.
            arguments = {"enforce_eager": True, "mm_processor_kwargs": processor_args, **self.engine_args}
            with harness.VllmRunner(model, dtype=dtype, **arguments) as engine:
                return self.patched(engine, partial(run, model, **options, **self.options))

    def patched(self, engine: Any, check: Any) -> Any:
        """A hook that never ran would count as a fault that was missed."""
        engine.apply_model(self.patch)
        if (result := check(candidate=engine)) and (places := engine.apply_model(p.unused)[0]):
            raise LookupError(f"{self.name} was not placed: this vLLM never called {', '.join(places)}")
        return result


def where_found(result: Any) -> str | None:
    """A result's location in the form of `Fault.where`."""
    place = result.location
    parts = (place.part, place.layer, place.block) if place else ()
    return " ".join(str(part) for part in parts if part is not None) or None


LM, VLM, LLAMA, LLAVA = "SmolLM2", "SmolVLM", "tiny llama", "tiny llava"
FIRST = "decoder 0 attention"
PROCESSOR = "preprocessor_config.json"

FAULTS = [
    Fault("norm epsilon 1e-6 for 1e-5", LM, FIRST, p.norm_epsilon),
    Fault("embeddings x 1.02", LM, "embedding", p.scale_output("embed_tokens", 1.02)),
    Fault("attention scale x 1.05", LM, FIRST, p.attention_scale),
    Fault(
        "one head dead",
        LM,
        "decoder 15 attention",
        p.change_inputs("layers.15.self_attn.o_proj", p.dead_head),
    ),
    Fault("keys and values in fp8", LM, FIRST, p.keys_and_values_in_fp8),
    Fault("extra BOS", LM, "prompt", p.change_prompt(lambda ids: [ids[0], *ids])),
    Fault("rope theta x 0.5", LM, FIRST, p.rope_theta(0.5)),
    Fault(
        "one attention block dropped", LM, "decoder 10 attention", p.scale_output("layers.10.self_attn", 0)
    ),
    Fault("rope theta x 0.1", LM, FIRST, p.rope_theta(0.1)),
    Fault("logits x 0.8", LM, "head", p.set_on("logits_processor", "scale", 0.8)),
    Fault("one MLP dropped", LM, "decoder 20 mlp", p.scale_output("layers.20.mlp", 0)),
    Fault("logit soft cap 30", LM, "head", p.set_on("logits_processor", "soft_cap", 30.0)),
    Fault("repetition penalty 1.05", LM, "sampling", p.change_sampling(repetition_penalty=1.05)),
    Fault("window off by one", "tiny mistral", FIRST, edit=e.set_config(sliding_window=47)),
    Fault("rope scaling ignored", "tiny llama, scaled rope", FIRST, edit=e.set_config(rope_scaling=None)),
    Fault(
        "a bias lost",
        "tiny qwen2",
        "decoder 1 attention",
        edit=e.scale_weight("layers.1.self_attn.v_proj.bias", 0),
    ),
    Fault("head wrongly tied", LLAMA, "head", edit=e.tie_head),
    Fault("exact GELU for tanh, text", "tiny gemma2", "decoder 0 mlp", p.exact_gelu(vision=False)),
    Fault(
        "an MLP x 1.2 only in decode steps",
        LLAMA,
        "decoder 2 mlp",
        p.scale_output("layers.2.mlp", 1.2, p.decoding),
    ),
    Fault("positions one late in decode steps", LLAMA, FIRST, p.late_positions),
    Fault(
        "attention x 1.2 only in batches",
        LLAMA,
        "decoder 1 attention",
        p.scale_output("layers.1.self_attn", 1.2, p.batched),
    ),
    Fault(
        "attention lost only past 512 tokens",
        LLAMA,
        "decoder 3 attention",
        p.scale_past(3, 512, 0),
        suite="edge",
    ),
    Fault(
        "one weight matrix x 1.01",
        LLAMA,
        "decoder 2 mlp",
        edit=e.scale_weight("layers.2.mlp.down_proj.weight", 1.01),
    ),
    Fault(
        "gate and up swapped",
        LLAMA,
        "decoder 3 mlp",
        edit=e.swap_weights("model.layers.3.mlp.gate_proj.weight", "model.layers.3.mlp.up_proj.weight"),
    ),
    Fault(
        "an MLP's norm x 1.05",
        LLAMA,
        "decoder 1 mlp",
        edit=e.scale_weight("layers.1.post_attention_layernorm.weight", 1.05),
    ),
    Fault("final norm x 1.01", LLAMA, "head", edit=e.scale_weight("model.norm.weight", 1.01)),
    Fault(
        "query norm x 1.1",
        "tiny qwen3",
        "decoder 1 attention",
        edit=e.scale_weight("layers.1.self_attn.q_norm.weight", 1.1),
    ),
    Fault("rope pairs interleaved", LLAMA, FIRST, p.interleaved_rope),
    Fault("prompt's last token lost", LLAMA, "prompt", p.change_prompt(lambda ids: ids[:-1])),
    Fault("chat template changed", LLAMA, "prompt", edit=e.replace_text("assistant", "model")),
    Fault("second best when close", LLAMA, "sampling", p.second_best),
    Fault("one token short", LLAMA, "sampling", p.change_sampling(max_tokens=lambda count: count - 1)),
    Fault("end token ignored", LLAMA, "sampling", p.change_sampling(ignore_eos=True), suite="edge"),
    Fault(
        "runs of spaces collapsed",
        LLAMA,
        "text",
        p.change_text(lambda text: text.replace("  ", " ")),
        suite="edge",
    ),
    Fault(
        "special tokens printed", LLAMA, "text", p.change_sampling(skip_special_tokens=False), suite="edge"
    ),
    Fault(
        "multi-byte text mangled", LLAMA, "text", p.change_text(lambda text: text.encode().decode("latin-1"))
    ),
    Fault("channels in BGR order", VLM, "pixels", p.change_media(lambda pixels: pixels.flip(-3))),
    Fault("exact GELU for tanh, vision", VLM, "vision 0 mlp", p.exact_gelu(vision=True)),
    Fault(
        "a vision attention block dropped",
        VLM,
        "vision 5 attention",
        p.scale_output("layers.5.self_attn", 0, vision=True),
    ),
    Fault("projector x 1.1", VLM, "projector", p.scale_output("connector", 1.1)),
    Fault("one placeholder too few", LLAVA, "prompt", p.one_placeholder_fewer),
    Fault("bilinear for bicubic", LLAVA, "pixels", edit=e.set_config(PROCESSOR, resample=2)),
    Fault("wrong normalisation", LLAVA, "pixels", edit=e.set_config(PROCESSOR, image_mean=[0.5] * 3)),
    Fault(
        "image cache keyed by size", LLAVA, "pixels", p.image_key(lambda image: str(image.size)), suite="edge"
    ),
    Fault(
        "image cache keyed by bytes alone",
        LLAVA,
        "pixels",
        p.image_key(lambda image: image.tobytes()),
        suite="edge",
    ),
    Fault("wrong vision feature layer", LLAVA, "vision", edit=e.set_config(vision_feature_layer=-1)),
    Fault(
        "an extra vision norm", LLAVA, "vision", p.change_output("vision_tower", p.layer_norm, vision=True)
    ),
    Fault("exact GELU for quick", LLAVA, "vision 0 mlp", p.exact_gelu(vision=True)),
    Fault("vision positions lost", LLAVA, "vision", edit=e.scale_weight("position_embedding.weight", 0)),
    Fault(
        "a vision bias lost", LLAVA, "vision 2 mlp", edit=e.scale_weight("encoder.layers.2.mlp.fc2.bias", 0)
    ),
    Fault(
        "vision queries x 1.2",
        LLAVA,
        "vision 1 attention",
        edit=e.scale_weight("encoder.layers.1.self_attn.q_proj.weight", 1.2),
    ),
    Fault("projector's bias lost", LLAVA, "projector", edit=e.scale_weight("linear_2.bias", 0)),
    Fault("text embeddings x 1.02", LLAVA, "embedding", p.scale_output("embed_tokens", 1.02)),
    Fault("an MLP x 1.1 behind an image", LLAVA, "decoder 1 mlp", p.scale_output("layers.1.mlp", 1.1)),
    Fault("row separator lost", "tiny llava-next", "projector", edit=e.scale_weight("image_newline", 0)),
    Fault("rope sections reordered", "tiny qwen2-vl", FIRST, edit=e.set_config(mrope_section=[6, 6, 4])),
    Fault(
        "a vision MLP x 1.1",
        "tiny qwen2-vl",
        "vision 1 mlp",
        p.scale_output("blocks.1.mlp", 1.1, vision=True),
    ),
]
