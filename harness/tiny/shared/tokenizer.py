"""A byte-level tokenizer of about 300 tokens, and a chat template for it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from harness.core.system.files import write_json

CONTEXT = 4096
BOS, PAD, EOS, UNK = "<s>", "<pad>", "</s>", "<unk>"
PLAIN_ADDED = ("<think>", "</think>")
"""Added but not special: the kind of token that detokenizers treat differently."""

# With merges, text that is tokenised in pieces gives other ids than text tokenised whole.
_MERGES = "Ġ t,Ġ a,Ġ i,h e,i n,e r,o n,r e,a t,e s,Ġt he,in g,Ġi s,Ġ Ġ,Ċ Ċ"

_CHAT_TEMPLATE = """\
{{- START -}}
{%- if tools -%}{{- OPEN + 'tools\\n' -}}{{- tools | tojson -}}{{- CLOSE + '\\n' -}}{%- endif -%}
{%- if documents -%}{{- OPEN + 'documents\\n' -}}{{- documents | tojson -}}{{- CLOSE + '\\n' -}}{%- endif -%}
{%- for message in messages -%}
  {{- OPEN + message['role'] + '\\n' -}}
  {%- if message['reasoning_content'] -%}
    {{- '<think>' + message['reasoning_content'] + '</think>' -}}
  {%- endif -%}
  {%- if message['content'] is string -%}
    {{- message['content'] -}}
  {%- else -%}
    {%- for part in message['content'] -%}
      {%- if part['type'] == 'text' -%}{{- part['text'] -}}{%- else -%}{{- IMAGE -}}{%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {%- for call in message['tool_calls'] or [] -%}
    {{- call['function']['name'] -}}{{- call['function']['arguments'] | tojson -}}
  {%- endfor -%}
  {{- CLOSE + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- OPEN + 'assistant\\n' -}}
  {%- if enable_thinking is defined and not enable_thinking -%}{{- '<think></think>' -}}{%- endif -%}
{%- endif -%}
"""


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    special_ids: list[int]
    bos_id: int
    eos_id: int
    pad_id: int

    @property
    def token_config(self) -> dict[str, int]:
        """The entries that config.json and generation_config.json share."""
        return {"bos_token_id": self.bos_id, "eos_token_id": self.eos_id, "pad_token_id": self.pad_id}


def chat_template(
    *, image: str = "<image>", video: str = "", start: str = BOS, opening: str = "### ", close: str = EOS
) -> str:
    """A template for any role, whose content is text or a list of text, image and video parts.

    It prints tools, their calls, documents and reasoning, and has the option `enable_thinking`.
    """
    template = _CHAT_TEMPLATE
    if video:
        template = template.replace("IMAGE", "VIDEO if part['type'] == 'video' else IMAGE")
    texts = {"START": start, "OPEN": opening, "CLOSE": close, "IMAGE": image, "VIDEO": video}
    for name, text in texts.items():
        template = template.replace(name, json.dumps(text))
    return template


def write_tokenizer(
    folder: Path,
    *,
    special: Sequence[str] = (),
    added: Sequence[str] = PLAIN_ADDED,
    form: str = f"{BOS} $A",
    pair_form: str | None = None,
    template: str | None = None,
    as_qwen: bool = False,
    **config: Any,
) -> Vocabulary:
    """Write tokenizer.json and tokenizer_config.json, which takes `config`, and any chat template.

    The ids are BOS, PAD, EOS and UNK (0 to 3), the bytes, the merges, `added` and then `special`.
    `form` says which special tokens go around an encoded text, `$A`, and `pair_form` around two.
    Transformers splits text Qwen's way for Qwen's models, whatever the file says, so `as_qwen` says the same.
    """
    merges = [(left, right) for left, right in map(str.split, _MERGES.split(","))]
    pieces = [BOS, PAD, EOS, UNK, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if as_qwen:
        from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

        words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    specials = [BOS, PAD, EOS, UNK, *special]
    tokenizer.add_special_tokens(specials)
    ids = tokenizer.get_vocab()
    around = [(token, ids[token]) for token in specials if token in form.split()]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=form, pair=pair_form, special_tokens=around
    )
    saved = json.loads(tokenizer.to_str())
    saved["model"]["merges"] = _MERGES.split(",")  # As text, which older releases of tokenizers read too.
    write_json(folder / "tokenizer.json", saved)

    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "unk_token": UNK,
        "additional_special_tokens": list(special),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": CONTEXT,
        **config,
    }
    write_json(folder / "tokenizer_config.json", config)
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    bos, eos, pad = (ids[config[f"{name}_token"]] for name in ("bos", "eos", "pad"))
    return Vocabulary(ids, [ids[token] for token in specials], bos, eos, pad)
