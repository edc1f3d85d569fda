"""Checkpoints with a config, a tokenizer and a template, which can be planned for and never run."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def write_checkpoint(folder, config=None, template=TEMPLATE, merges=(), added=(), lowers=False):
    folder.mkdir(exist_ok=True)
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    if lowers:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_special_tokens(["<s>", "</s>", *added])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": 320, "max_position_embeddings": 4096, "hidden_size": 64, "num_hidden_layers": 2}
    kind = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps({**kind, **sizes, **(config or {})}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "model.safetensors").write_bytes(b"no weights")
    return folder
