"""What a row may set beside its prompt. The names and meanings are those of vLLM's own requests."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from harness.cases.files.values import Object, Objects, Real, TokenIds, Whole, as_list, from_cell
from harness.core.errors import InputError

Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]
Penalty = Annotated[Real, Field(ge=-2, le=2)]
Biases = dict[Annotated[int, Field(ge=0)], Real]

DRAWING = ("temperature", "top_p", "top_k", "min_p", "seed")
"""Any of these makes the candidate sample, unless the temperature is 0."""

_GUIDED = "vLLM now ignores it. Give the same in 'structured_outputs'."
_BEAMS = "Beam search and best-of are not compared."
_ONE_ENGINE = "It has no counterpart in Transformers."
REFUSED = {
    "context": "Move its text into 'prompt'.",
    "input": "Move its text into 'prompt', or give the row the 'url' /v1/responses if it is such a request.",
    "instructions": "Give it as 'system'.",
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _GUIDED),
    **dict.fromkeys(("use_beam_search", "num_beams", "best_of"), _BEAMS),
    **dict.fromkeys(
        ("prompt_embeds", "media_io_kwargs", "watermarking", "repetition_detection"), _ONE_ENGINE
    ),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "lora_request"), _ONE_ENGINE),
    **dict.fromkeys(
        ("functions", "function_call"), "vLLM no longer reads it. Use 'tools' and 'tool_choice'."
    ),
    "tool_calls": "Put it in the assistant's message, in 'messages'.",
    "truncate_prompt_tokens": "Shorten the prompt itself.",
    "suffix": "vLLM does not fill in the middle. Write the model's own form in the prompt.",
    "do_sample": "vLLM does not read it. Give a 'temperature'.",
    "no_repeat_ngram_size": "vLLM does not read it.",
}
"""Fields that would change the prompt or the output, each with the reason or the remedy."""


class Chat(BaseModel):
    model_config = ConfigDict(defer_build=True)

    tools: Objects | None = None
    documents: Objects | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | dict[str, Any] | None, BeforeValidator(from_cell)
    ] = None


class Sampling(BaseModel):
    """A default here is the value at which the field does nothing."""

    model_config = ConfigDict(defer_build=True)

    temperature: Annotated[Real, Field(ge=0)] | None = None
    top_p: Annotated[Real, Field(gt=0, le=1)] | None = None
    top_k: Annotated[Whole, Field(ge=-1)] | None = None
    min_p: Annotated[Real, Field(ge=0, le=1)] | None = None
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**63)] | None = None
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[Biases, BeforeValidator(from_cell)] = {}
    min_tokens: Annotated[Whole, Field(ge=0)] = 0
    allowed_token_ids: TokenIds = []
    bad_words: Texts = []
    structured_outputs: Object = {}
    thinking_token_budget: Whole = -1
    vllm_xargs: Object = {}
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    spaces_between_special_tokens: bool = True


class Settings(Chat, Sampling):
    response_format: Object = {}
    mm_processor_kwargs: Object = {}
    stop_token_ids: TokenIds = []
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None

    def for_request(self) -> dict[str, Any]:
        """Those fields of a `Request` that the row sets."""
        chat = self.model_dump(include=set(Chat.model_fields), exclude_none=True)
        sampling = self.model_dump(mode="json", include=set(Sampling.model_fields), exclude_defaults=True)
        if self._has_format():
            sampling["response_format"] = self.response_format
        if chat.get("tool_choice") not in (None, "none", "auto"):
            sampling["tool_choice"] = chat.pop("tool_choice")  # It forces a call, and so constrains.
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError(
                "'continue_final_message' and 'add_generation_prompt' are both true. Set the latter to false."
            )
        fields = {"chat": chat, "sampling": sampling, "processor_args": self.mm_processor_kwargs}
        fields |= self.model_dump(include={"stop_token_ids", "skip_special_tokens", "add_special_tokens"})
        return {name: value for name, value in fields.items() if value not in (None, {}, [])}

    def _has_format(self) -> bool:
        kind, described = self.response_format.get("type"), self.response_format.get("json_schema")
        if not self.response_format or kind == "text":
            return False
        if kind in ("json_object", "structural_tag") or (
            kind == "json_schema" and isinstance(described, dict) and "schema" in described
        ):
            return True
        raise InputError(
            "'response_format' needs the 'type' text, json_object or structural_tag, or json_schema with "
            '{"json_schema": {"name": ..., "schema": ...}}.'
        )


def settled(sampling: dict[str, Any]) -> dict[str, Any]:
    """With a temperature exactly if it samples, and less what has no effect."""
    asked = {name: sampling[name] for name in DRAWING if name in sampling}
    rest = {name: value for name, value in sampling.items() if name not in asked}
    # vLLM is greedy below the first of these temperatures, and raises those up to the second.
    if not asked or (temperature := asked.pop("temperature", 1.0)) < 1e-5:
        return rest
    idle = {"top_p": (1,), "top_k": (-1, 0), "min_p": (0,), "seed": (-1,)}
    kept = {name: value for name, value in asked.items() if value not in idle[name]}
    return {"temperature": float(max(temperature, 0.01)), **kept, **rest}
