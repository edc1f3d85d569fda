"""The sentence for each code that a finding or a remark can have. No code reads these sentences back."""

from __future__ import annotations

import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from harness.core.result import IN_PROMPT, Finding, Location, Remark, Result, StageSummary
from harness.core.trace import around_difference
from harness.report.wording import blocks, load, pooling, prompts, serving
from harness.report.wording.video import VIDEO_SENTENCES, spell_frames

CELLS_NAMED = 12
LONGEST_SETTING = 160
ROLES = ("reference", "candidate")
BLOCKS = {"mlp": "MLP"}
EXCERPTS = {
    "prompt": None,
    "encoder_prompt": None,
    "tokenizer_ids": ("tokenizer.json", "Transformers"),
    "text": None,
    "tokenizer_text": ("tokenizer.json", "Transformers"),
}
"""The findings that quote both sides, each with the sides' names if those are not the engines'."""
_LENGTHS = "lengths: {reference_name} {reference_length}, {candidate_name} {candidate_length}"
_PARTING = f"part at token {{position}} ({_LENGTHS})"
_BOS = "BOS: the {side}'s prompt has one more {token:token} at its start."
_NOT_BEST = "token {position}: the {side} chose {token:token}, which is {size:.3g} nats below"
ONLY_DECODING = "this means only that the same ids decode alike"
UNCONFIRMED = (
    "This command was not seen to show the difference. It may lack something that only Python can pass."
)

RIVALS = {
    "twice": "the temperature applied twice",
    "greedy": "always the best token",
    "colder": "half of the temperature",
    "cooler": "0.8 times the temperature",
    "warmer": "1.25 times the temperature",
    "hotter": "double the temperature",
    "narrower": "a lower top_p",
    "fewer": "a top_k of 20",
}
"""Any other rival of a sampling rule is named after the setting that it ignores."""

SENTENCES = {
    **VIDEO_SENTENCES,
    # Findings. `reference_name` and `candidate_name` come from `side_names`.
    "refusal": "the {side} refuses this input and the {other} takes it: {words}",
    "adapter_refused": "the {side} refuses the adapter: {words}",
    "gate": "the {figure:figure} is {size:.4g}, and --{gate} is {limit:.6g}",
    "decode_gate": "in decode steps alone, the {figure:figure} is {size:.4g}, and --{gate} is {limit:.6g}",
    "decode_loss": "in decode steps, the KL is {size:.4g} nats, where --max-perplexity-ratio {limit:.6g} "
    "allows {allowed:.2g}. The perplexity itself covers only prefill",
    "setting": "the setting {name} differs, which can change the output: {reference_name} "
    "{reference:setting}, {candidate_name} {candidate:setting}",
    "prompt": f"the prompts {_PARTING}",
    "encoder_prompt": f"the encoder's prompts {_PARTING}",
    "pixel_shapes": "the tensors' shapes differ: {reference_name} {reference:shapes}, {candidate_name} "
    "{candidate:shapes}",
    "pixel_values": "{count:,} of {total:,} values differ, the worst by {size:.3g}: {reference_name} "
    "{reference:.4g}, {candidate_name} {candidate:.4g}",
    "code_count": "the two sides make different numbers of image tokens",
    "codes": "{size:.0f} of {total} VQ-GAN tokens of image {image} differ, at (row, column) {cells:cells}",
    "not_finite": "token {position}: the {sides:sides} gave NaN or infinity",
    "logprobs": "token {position} {token:token}{own:instead}: {reference_name} {reference:logprob}, "
    "{candidate_name} {candidate:logprob}",
    "rollouts_mean": "the mean error of all tokens is {size:.2g} nats, which is more than is allowed",
    "processed_level": "the processed logprobs of its tokens are typically {size:.2g} nats from the "
    "reference's, so they are normalised over other tokens",
    "not_allowed": "the {side} chose {token:token}, which was not allowed",
    "not_own_best": _NOT_BEST + " its own best, {best:token}",
    "not_others_best": _NOT_BEST + " the other side's best, {best:token}",
    "stray": "token {position}: the candidate chose {token:token}, which is {size:.3g} nats outside what the "
    "request's sampling allows",
    "forbidden": "token {position}: the candidate chose {token:token}, which the request rules out",
    "draws": "the {count} choices do not fit the requests' sampling, at odds of 10^{power:.0f} to 1. Of the "
    "rules tried, they fit best with {rival:rival}",
    "stop": "{candidate_name} {candidate:ending}, and {reference_name} {reference:ending}",
    "text": "the same ids read differently",
    "tokenizer_ids": "Transformers' tokenizer and the checkpoint's tokenizer.json part at token {position}",
    "tokenizer_text": "the same ids read differently by Transformers' tokenizer and the checkpoint's "
    "tokenizer.json",
    # Their causes.
    "replaced_pipeline": "vLLM loads its tokenizer through Transformers, so both sides agree. To have them "
    "use the file as it is, try PreTrainedTokenizerFast as the tokenizer_class in tokenizer_config.json.",
    "reports_processed": "Raw and processed logprobs were mixed up: the candidate's are those after "
    "sampling's settings. If it runs with logprobs_mode processed_logprobs, say so with --engine-arg "
    "logprobs_mode=processed_logprobs.",
    "reports_raw": "Raw and processed logprobs were mixed up: the candidate's are those before sampling's "
    "settings, although its logprobs_mode was given as processed_logprobs.",
    "stored_late": "The logprobs are one position off: each token has that of the token before it.",
    "stored_early": "The logprobs are one position off: each token has that of the token after it.",
    "stored_raw": "The temperature was applied on one side only, as raw and processed logprobs were mixed "
    "up: the stored ones are raw, which is vLLM's default. Draw with logprobs_mode processed_logprobs. If "
    "your trainer uses raw ones too, pass --engine-arg logprobs_mode=raw_logprobs.",
    "stored_tempered": "The temperature was applied on one side only, as raw and processed logprobs were "
    "mixed up: the stored ones are those after the temperature. Correct or remove the logprobs_mode.",
    "stored_processed": "Raw and processed logprobs were mixed up: the stored ones are those after the "
    "temperature, top_p and top_k. Correct or remove the logprobs_mode.",
    "stored_temperature": "A temperature was applied on one side only: the stored logprobs fit a "
    "temperature of about {temperature:.2f}. If the trainer uses that too, state it in the rows or as "
    "--temperature.",
    "error_left": "Allowing for that takes the mean error from {error:.2g} to {left:.2g} nats.",
    "stored_renormalised": "The stored logprobs are all a little too high, as they are after a top_p or a "
    "top_k that the file does not state. If there was one, give it as --top-p or --top-k.",
    "stale_weights": "Stale weights would fit: the errors go both ways, early and late, and no shift or "
    "temperature explains them. So would other changes to the whole model, such as quantisation or a coarser "
    "dtype than --dtype says.",
    "developer_turn": "The request has a developer turn. Unless the template knows that role, vLLM makes it "
    "a system turn and merges those, and Transformers passes it on.",
    "text_parts": "A message has text parts in a row. Where vLLM hands the template a string, it joins them "
    "with line feeds, and Transformers does not.",
    "reasoning_field": "A message has `reasoning`. vLLM also gives it to the template as "
    "`reasoning_content`, and Transformers does not.",
    "case_mean": "The case's mean error is {mean:.2g} nats, where {allowed:.2g} is allowed.",
    "requantised": "The candidate is quantised and the reference is not, or in another way, which changes "
    "logprobs by design. State how much you accept with --max-kl, --min-top1 or --max-perplexity-ratio.",
    "adapter_left_out": "The candidate's logprobs are those of the base model, so the adapter had no effect "
    "in it.",
    "near_gate": "The limit lies within the figure's range, so other cases might pass.",
    "doubled_bos": f"A doubled {_BOS}",
    "extra_bos": f"An extra {_BOS}",
    "placeholders": "The reference has {reference} image placeholders and the candidate {candidate}.",
    "both_follow": "Both sides are within resampling error of the authors' recipe ({what}).",
    "neither_follows": "Neither side follows the authors' recipe ({what}).",
    "one_follows": "The {side} follows the authors' recipe ({what}), and the {other} does not.",
    "resize_back_end": "A side's processor settings could not be read, so check its resample and image_mean. "
    "If they agree, it may be the resize back end: torchvision and Pillow round a level or two apart. "
    "--processor-arg backend=pil tells if that is it.",
    "processor_setting": "The image processors' {name} differs: {reference_name} {reference}, "
    "{candidate_name} {candidate}.",
    "other_back_end": "The resize back end, most likely: {reference_name} uses {reference} and "
    "{candidate_name} {candidate}, which round a level or two apart. --processor-arg backend=pil tells if "
    "that is it.",
    "other_resizer": "The two sides have other versions of Pillow or torchvision, which may resize a level "
    "or two apart.",
    "transparency": "Transparency: vLLM blends it onto white, and most processors of Transformers drop it.",
    "EXIF orientation": "EXIF orientation: vLLM turns the image upright, and Transformers does not.",
    "16-bit depth": "16-bit depth: Pillow clips such values where it converts them to RGB.",
    "only_batch": "It shows only in a batch: alone and on cold caches, this case agrees.",
    "only_warm": "It shows only on a warm cache: on cold caches, this case agrees.",
    "only_split": "It shows only when the prompt is split across steps: in one step, this case agrees.",
    # Why a case has no verdict.
    "in_case": "{name}: {why:said}",
    "not_reached": "the run ended before it",
    "asked_for_prompt": "asked for its prompt's logprobs, {why:said}",
    "may_be_routing": "its difference may come from routing",
    "broke": "the {side} broke on it: {words}",
    "logprobs_missing": "the {side} did not give logprobs for all of its tokens",
    "skipped": "it was not compared, since {words}. Shorten it, or leave it out",
    "unscored": "its tokens could not be scored: {words}",
    "no_tokens": "it gave no tokens",
    # Why a run has none.
    "no_cases": "Nothing was compared: there are no cases. Give a prompt, an image or a suite.",
    "cases_missing": "{count} of the cases were not compared, such as {name}. Run the check again.",
    "all_refused": "Nothing was compared: both sides refuse every case ({words}). Give inputs that the model "
    "takes.",
    "all_media_refused": "Both sides refuse every image or clip ({words}). Give one that the model takes.",
    "mostly_refused": "Too little was compared: both sides refuse {count} of {total} cases ({words}). Give "
    "inputs that the model takes.",
    "too_few_positions": "Too few positions to judge: {count}, where {dtype} needs {least}. Add cases, raise "
    "--max-tokens, or use prompts that the model answers at length.",
    "too_few_tokens": "Too few tokens to judge: {count}, where {dtype} needs {least}. Add rollouts.",
    "rollouts_missing": "Only {count} of the {total} rollouts were compared.",
    "too_noisy": "Rounding alone moves this model's logprobs by {noise:.2g} nats in {dtype}, which would "
    "hide even a lost layer. Use a finer --dtype, or state a --tolerance.",
    "noise_refuted": "The reference's scores of one text lay {noise:.2g} apart, which {dtype} rounding does "
    "not explain: run again, they did not behave the same. Its checkpoint or its code may have changed, or "
    "the model may be random. Run the check again with --no-cache.",
    "noise_unconfirmed": "The noise of {noise:.2g} is more than {dtype} rounding gives most models, and it "
    "could not be measured again. Put the checkpoint's weights on this machine, make the recording again, or "
    "state a --tolerance.",
    "routing": "{dtype} gives no verdict for this mixture of experts. Some logprobs differ, by up to "
    "{worst:.2g} nats, but so they do when rounding sends a token to another expert. Use --dtype float32, or "
    "state a --tolerance.",
    "routed_noise": "{dtype} gives no verdict for this mixture of experts. Rounding alone sends tokens to "
    "other experts, so an error of {allowed:.2g} nats would pass. Use --dtype float32, or state a "
    "--tolerance.",
    "flat": "The reference's logits are flat: its best token averages {best:.2f} nats, and a uniform guess "
    "{uniform:.2f}. Faults hide in such a model. Use trained weights, or `vllm-parity tiny`.",
    "not_probed": "The run did not show that the media matter to the model. Run the check again.",
    "idle_adapter": "The adapter {name} changes too little to be checked: it moves logprobs by {effect:.2g} "
    "nats, and an error of {allowed:.2g} would pass. Check that it was trained and saved. If it is only "
    "weak, use --dtype float32, or prompts like those that it was trained on.",
    "adapter_not_probed": "The run did not show that the adapter {name} changes anything. Give it a case "
    "that runs, and an engine that can score it.",
    "gate_undecided": "The {figure:figure} is {value:.4g}, but its range of {low:.4g} to {high:.4g} reaches "
    "past --{gate} {limit:.6g}. Add cases or raise --max-tokens to narrow it.",
    "decode_undecided": "In decode steps the {figure:figure} is {value:.4g}, where --{gate} allows "
    "{allowed:.4g}, but they are too few to be sure. Add cases or raise --max-tokens.",
    "few_decode_steps": "A gate must judge decoding too, and only {count} decode steps were compared, where "
    "it needs {least}. Add cases that the model answers at length, or raise --max-tokens.",
    "gate_unmeasured": "--{gate} could not be applied, since no case measures the {figure:figure}. Give "
    "cases that run. For a perplexity they must bring their answers.",
    "blind": "The reference's output does not depend on the {medium}: a very different one moved no logprob "
    "by {response} nats. Agreement would say nothing about that path. Check the checkpoint, the prompt's "
    "placeholders, and whether this version of the reference supports the model.",
    # Notes.
    "constrained": "The choice of tokens was not checked in {count} of the cases, since only vLLM can apply "
    "{names}. Their logprobs were compared.",
    "rule_unchecked": "The choice of tokens was not checked in {count} of the cases. With sampling or "
    "penalties, that takes Transformers as a live reference.",
    "few_draws": "The {count} choices were too few to show that {names} had its full effect. For that, add "
    "cases or raise --max-tokens.",
    "rounding_explains": "These errors and ratios are what {dtype} rounding explains.",
    "renormalised": "The logprobs were compared as renormalised after top_p and top_k. A trainer that "
    "applies only the temperature will see lower ones.",
    "compared_raw": "Raw logprobs were compared, as stated. A trainer that divides its logits by the "
    "temperature will see others.",
    "rollouts_shown": "The figures cover all {total} rollouts. The cases are {count} of them: a sample, on "
    "which the noise is measured, and the worst.",
    "some_rollouts": "Only some rollouts differ by themselves: {count} of a random {total}.",
    "inside_character": "The text was not compared in {count} of the cases, whose token ids end inside a "
    "character. vLLM then repeats the prompt's last characters in its output.",
    "shared_out": "In {count} of the cases vLLM's logprobs leave tokens out, so both sides' are compared "
    "and shown as shares of the tokens that it reported, at a temperature of 1.",
    "no_decoding": "No case generates, so the gate says nothing of decoding.",
    "case_refused": "Both sides refuse it: {words}",
    "case_cut": "Neither side can score the other's tokens, so only the first {count} were compared.",
    "some_refused": "Both sides refuse {count} of the cases, so those were not compared.",
    "some_cut": "In {count} cases the outputs part and neither side can score the other's, so the rest was "
    "not compared.",
    "no_prompts": "The logprobs of the prompts' own tokens were not compared. That takes two live engines, a "
    "model with no separate encoder, and a prompt that both sides tokenise alike.",
    "prompts_refused": "The logprobs of some prompts' own tokens were not compared: {words}",
    "tokenizer_overridden": "The tokenizer departs from tokenizer.json, as tokenizer_config.json asks it to.",
    "not_split": "The candidate's prefill budget cannot be lowered, so no prompt was split across steps.",
    "front_end_pixels": "In {count} cases the tensors that reached vLLM's model could not be seen, so the "
    "pixels stage used those that its processor made. A later change to them shows only in the logprobs.",
    "transformers_back_end": "vLLM ran this model on Transformers' own modelling code. Agreement covers "
    "vLLM's attention, cache, loading, inputs and sampling, and is no second opinion on the model's code.",
    "same_engine": "Both sides are the same engine with the same settings, so this shows only that it "
    "repeats itself.",
    # Differences that have been seen before.
    "only_base": "The adapters agree, and only requests with no adapter differ. On a CPU, vLLM 0.32.0 gives "
    "those the adapter in its last slot. If that is the cause, a max_loras above the number of adapters "
    "avoids it.",
    "last_slot": "This request has no adapter, and runs while adapters fill all of vLLM's LoRA slots.",
    "known": "This model has a known difference, which may be all or part of what was found: {title}. See "
    "{name} in docs/known-differences.md.",
    "recognised": "A known difference: {title}. See {name} in docs/known-differences.md. --known default "
    "accepts it, and fails on any other.",
    "unseen": "This fits the known difference {name}, which had not been seen with {versions}.",
    "uneven_videos": "A known fault may be the cause: vLLM 0.32.0 crashes on a batch of {family} whose "
    "videos have different numbers of frames. Serving with max_num_seqs=1 avoids it, and so does giving "
    "every video as many frames.",
    "not_listed": "--known does not list {count} of the {total} findings, or lists them with another size or "
    "place. Once you understand them, save this check with --json and give that file as --known.",
    "gate_not_listed": "--known accepts no failed gate. To accept more, change the gate's limit.",
    "known_but_unearned": "Every difference is known, but the rest of the check earns no pass: {why}",
    "model_unjudged": "The model stage has no verdict. Use --dtype float32, or state a --tolerance.",
    "new_baseline": "This run recorded a baseline of {recorded} and checked it against itself. It was not "
    "compared with {other}, so the baseline keeps any fault that it has now. To compare, run the tests "
    "without --parity-record.",
    **pooling.SENTENCES,
    **blocks.SENTENCES,
    **load.SENTENCES,
    **serving.SENTENCES,
    **prompts.SENTENCES,
    "quoted": "{words}",
    "change": "{name}: {old:setting} -> {new:setting}",
}


def sentence(remark: Remark, tokens: Mapping[int, str] | None = None, size: float | None = None) -> str:
    return _Speller(tokens or {}, size).format(SENTENCES[remark.code], **remark.facts)


def in_words(finding: Finding, tokens: Mapping[int, str], names: tuple[str, str] = ROLES) -> Finding:
    """The finding with its sentences. `tokens` has the text of each id, and `names` are `side_names`."""
    named = {"reference_name": names[0], "candidate_name": names[1]}
    facts = {"own": None, **finding.facts, "position": finding.position, "size": finding.size, **named}
    said = sentence(Remark(facts.get("as_in_output", finding.code), facts), tokens, finding.size)
    lines, excerpts = ["prompt " * (finding.code == IN_PROMPT) + said], {}
    if finding.code in EXCERPTS:
        sides = [facts[role] for role in ROLES]
        quoted = _text_excerpts(*sides) if isinstance(sides[0], str) else [_excerpt(s, tokens) for s in sides]
        excerpts = dict(zip(EXCERPTS[finding.code] or names, quoted, strict=True))
        lines += aligned({f"{name}:": "{}[{}]{}".format(*parts) for name, parts in excerpts.items()})
    remarks = list(finding.remarks)
    causes = [sentence(Remark(remark.code, named | remark.facts), tokens) for remark in remarks]
    return replace(finding, message="\n".join(lines), causes=causes, remarks=remarks, excerpts=excerpts)


def side_names(result: Result) -> tuple[str, str]:
    """The shortest names that tell the reference from the candidate."""
    if (reference := result.reference) and (candidate := result.candidate):
        for names in ((reference.engine, candidate.engine), (reference.label, candidate.label)):
            if all(names) and names[0] != names[1]:
                return names
    return ROLES


def same_ids_only(result: Result) -> bool:
    """Whether `text same` stands beside a difference, where it might be read as "both write the same"."""
    return result.stage is not None and result.stages.get("text", StageSummary()).status == "same"


def place(location: Location) -> str:
    """Such as `decoder layer 17, MLP, down_proj`."""
    part = location.part if location.layer is None else f"{location.part} layer {location.layer}"
    block = BLOCKS.get(location.block or "", location.block)
    return ", ".join(filter(None, ["vision tower" if part == "vision" else part, block, location.step]))


def aligned(rows: Mapping[str, str]) -> list[str]:
    """A line for each label and its value, with the values one below the other."""
    return [f"{label:<{max(map(len, rows))}} {value}" for label, value in rows.items()]


def _excerpt(parts: Sequence[Sequence[int]], tokens: Mapping[int, str]) -> tuple[str, str, str]:
    runs = ([(token, len(list(run))) for token, run in groupby(ids)] for ids in parts)
    spell = _Speller(tokens, None).token
    before, inside, after = ([spell(token) + f"x{n}" * (n > 1) for token, n in part] for part in runs)
    shown = inside if len(inside) <= 12 else [*inside[:8], "...", *inside[-3:]]
    return " ".join([*before[-3:], ""]), " ".join(shown), " ".join(["", *after[:3]])


def _text_excerpts(*texts: str) -> list[tuple[str, str, str]]:
    return [
        (f"'{repr(a)[1:-1]}", repr(b)[1:-1], f"{repr(c)[1:-1]}'") for a, b, c in around_difference(*texts)
    ]


class _Speller(string.Formatter):
    """A field such as `{best:token}` is spelled by the method of that name."""

    def __init__(self, tokens: Mapping[int, str], size: float | None) -> None:
        self._tokens, self._size = tokens, size

    def format_field(self, value: Any, spec: str) -> str:
        return getattr(self, spec)(value) if spec.isalpha() else format(value, spec)

    def token(self, token: int) -> str:
        text = self._tokens.get(token, "\ufffd")
        return repr(text if text.strip("\ufffd") else f"<{token}>")  # Parts of characters all look alike.

    def said(self, remark: Remark) -> str:
        return sentence(remark, self._tokens)

    def instead(self, own: int | None) -> str:
        return "" if own is None else f" (in place of {self.token(own)})"

    def logprob(self, known: tuple[float, bool]) -> str:
        """With enough digits to show the finding's size."""
        digits = min(7, max(2, 1 - math.floor(math.log10(self._size or 1))))
        return f"{'' if known[1] else 'at most '}{known[0]:.{digits}f}"

    def ending(self, end: tuple[str, int, int | None]) -> str:
        why, count, token = end
        if why == "unfinished":
            return "would go on"
        if why == "end token" and token is not None:
            why = f"at the end token {self.token(token)}, id {token}"
        why = {"length": "at the limit on tokens", "stop string": "at a stop string"}.get(why, why)
        return f"stops after {count} token{'s' * (count != 1)}, {why}"

    def row(self, position: int | None) -> str:
        return "" if position is None else f"token {position}: "

    def figure(self, name: str) -> str:
        return {"kl": "KL", "top1_agreement": "top-1 agreement"}.get(name, name.replace("_", " "))

    def rival(self, name: str) -> str:
        return RIVALS.get(name, f"{name} ignored")

    def shapes(self, shapes: Sequence[Sequence[int]]) -> str:
        return " + ".join("x".join(map(str, shape)) for shape in shapes)

    frames = staticmethod(spell_frames)
    place = staticmethod(place)
    asked = staticmethod(serving.spell_asked)
    quote = staticmethod(serving.spell_quote)
    defaults = staticmethod(serving.spell_defaults)

    def cells(self, cells: Sequence[Sequence[int]]) -> str:
        return ", ".join(
            [str(tuple(cell)) for cell in cells[:CELLS_NAMED]] + ["..."] * (len(cells) > CELLS_NAMED)
        )

    def sides(self, names: Sequence[str]) -> str:
        return " and the ".join(names)

    def setting(self, value: Any) -> str:
        text = "none" if value in (None, "") else str(value)
        return text if len(text) <= LONGEST_SETTING else f"{text[:LONGEST_SETTING]}..."
