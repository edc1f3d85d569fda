def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("WrenForCausalLM", "wren_port.model:WrenForCausalLM")
