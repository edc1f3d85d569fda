"""A plugin that puts into vLLM the fault that `FAULT` names, so that a script meets it too."""

import os


def register():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    from benchmarks import patches
    from benchmarks.load_faults import LOAD_FAULTS

    others = {
        "penalty": patches.change_sampling(repetition_penalty=1.3),
        "extra token": patches.change_prompt(lambda ids: [ids[0], *ids]),
        "upper case": patches.change_text(str.upper),
    }
    if not (name := os.environ.get("FAULT")) or hasattr(LlamaForCausalLM, "is_faulty"):
        return
    patch, load = (
        others.get(name) or next(f.patch for f in LOAD_FAULTS if name in f.name),
        LlamaForCausalLM.load_weights,
    )

    def loading(model, weights):
        patch(model)
        return load(model, weights)

    LlamaForCausalLM.load_weights, LlamaForCausalLM.is_faulty = loading, True
