"""The sentences that name why two prompts differ, or why two outputs end differently."""

from __future__ import annotations

SENTENCES = {
    "split_otherwise": "The tokenizer: both prompts read alike, and only their ids differ.",
    "tokenizer_files": "The tokenizer: the sides' tokenizer.json differ, and make these two prompts of one "
    "text.",
    "special_tokens": "A special token: the prompts differ only in {tokens}. A chat template or a tokenizer "
    "may add one.",
    "templates": "The chat template: the sides have different ones, and the same tokenizer.",
    "template_input": "The chat template: both sides have the same one and the same tokenizer, but it wrote "
    "other text. Check what each engine gives it, and whether it reads the clock.",
    "template_or_tokenizer": "The prompts differ as text, so compare the chat templates first. The sides are "
    "not known to tokenise alike, so the tokenizer may be the cause too.",
    "reference_end_token": "The end tokens differ: only {reference_name} has {token:token} (id {token}).",
    "candidate_end_token": "The end tokens differ: only {candidate_name} has {token:token} (id {token}).",
    "tokenizers_end_token": "That is the tokenizer's eos_token, which the generation config does not list.",
}
