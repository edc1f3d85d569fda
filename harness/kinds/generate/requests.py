"""From a case to its jobs: the requests that both engines get, in the model's prompt form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from harness.cases.files.settings import settled
from harness.cases.suites import TOKENS
from harness.cases.templates import parse_template, template_variables
from harness.core.case import (
    IMAGE_MARK,
    MORE_THAN_TEXT,
    OWN_ANSWER,
    OWN_TOKENS,
    VIDEO_MARK,
    VIDEO_TAG,
    Case,
    Turn,
)
from harness.core.errors import InputError
from harness.core.job import Job
from harness.core.options import Options
from harness.core.request import WHOLE_PROMPT, Request, Score
from harness.core.secrets import without_credentials
from harness.families import Family
from harness.families.base import chat_messages
from harness.kinds.generate.videos import check_video_fit, loader_settings, most_picked
from harness.media.audio import prepare_audio
from harness.media.clips import clip_preparer
from harness.media.image import picture_preparer

VIDEO_PROMPT = "Describe this video in detail."
_ENDINGS = ("continue_final_message", "add_generation_prompt")


class JobMaker:
    def __init__(self, options: Options, family: Family, spool: Path) -> None:
        self._options, self._family, self._spool = options, family, spool
        self._prepare = picture_preparer(options.raw_images, spool)
        self.video_quirks: set[str] = set()
        self._prepare_clip = clip_preparer(
            spool, self.video_quirks, partial(most_picked, family, options.engine_args)
        )
        self.unread: set[str] = set()
        """Fields of messages that no template was there to read."""
        self.template = read_template(options.chat_template) if options.chat_template else ""
        if options.raw_prompts and (self.template or options.template_args):
            raise InputError("--raw-prompts uses no chat template. Leave out it, or the template's options.")

    def jobs(self, case: Case, score_answers: bool) -> Iterator[Job]:
        """One job for each answer that the case brings, and one that generates after its last question."""
        _check_fit(case, self._family)
        case = replace(case, raw=case.raw or self._options.raw_prompts)
        if case.videos:
            check_video_fit(case, self._family, self.template)
        default = VIDEO_PROMPT if case.videos else self._family.default_prompt
        turns = [
            turn if case.audio or case.prompt_ids else _with_default(turn, default) for turn in case.turns
        ]
        # A case that has such turns has an answer of its own only at its end, so all of its jobs need them.
        own = (at for at, turn in enumerate(turns) if turn.text == OWN_ANSWER)
        earlier = [self._job(case.name, case, turns[:at], None).request for at in own]
        for at in (at for at, token in enumerate(case.prompt_ids) if token == OWN_TOKENS):
            earlier.append(
                self._job(case.name, replace(case, prompt_ids=case.prompt_ids[:at]), turns, None).request
            )
        if case.scores_prompt:
            job = self._job(case.name, case, turns, None)
            yield replace(
                job, request=replace(job.request, ask=Score(prompt_positions=[WHOLE_PROMPT])), is_added=True
            )
            return
        chat = case.settings.get("chat", {})
        # A request that says how its prompt ends has no answer of its own at the end.
        is_open = chat.get("continue_final_message") or chat.get("add_generation_prompt") is False
        for at, turn in enumerate(turns[: len(turns) - bool(is_open)]):
            is_refusal = not turn.text and "refusal" in turn.fields
            if score_answers and at and turn.is_answer and not is_refusal:
                job = self._job(f"{case.name}, answer in turn {at + 1}", case, turns[:at], turn.text)
                yield replace(job, earlier=earlier)
        is_answered = turns[-1].is_answer and not is_open
        if len(turns) > is_answered:
            job = self._job(case.name, case, turns[: len(turns) - is_answered], None)
            yield replace(job, is_added=is_answered or case.is_added, earlier=earlier)

    def _job(self, name: str, case: Case, asked: Sequence[Turn], answer: str | None) -> Job:
        count = sum(turn.text.count(IMAGE_MARK) for turn in asked)
        shown = [self._prepare(picture, case.size_factor) for picture in case.images[:count]]
        shown_as = "\n".join(f"{t.role}: {t.text}" for t in asked) if len(asked) > 1 else asked[0].text
        request = replace(self._request(case, asked, answer), images=[str(path) for path, _ in shown])
        if clips := case.videos[: sum(turn.text.count(VIDEO_MARK) for turn in asked)]:
            videos = [str(self._prepare_clip(clip, case.frame_count, case.size_factor)) for clip in clips]
            request = replace(
                request, videos=videos, video_sampling=loader_settings(self._options.engine_args)
            )
        return Job(
            index=0,
            name=name,
            request=request,
            schedule=case.schedule,
            prompt=f"token ids {list(case.prompt_ids)}"
            if case.prompt_ids and not case.arrival
            else shown_as.replace(VIDEO_MARK, VIDEO_TAG),
            images=[*(picture.name for picture in case.images[: len(shown)]), *(clip.name for clip in clips)],
            size_factor=case.size_factor if shown or clips else None,
            quirks=sorted({quirk for _, quirks in shown for quirk in quirks}),
            raw=self._options.raw_images,
            arrival=case.arrival if case.schedule == "traffic" else None,
            sample=case.sample,
        )

    def _request(self, case: Case, asked: Sequence[Turn], answer: str | None) -> Request:
        options, family = self._options, self._family
        # A row's own value wins over a flag. A flag's seed is set once the cases are numbered.
        flags = {**options.sampling, **({} if options.seed is None else {"seed": -1})}
        sampling = settled({**flags, **case.settings.get("sampling", {})}) if answer is None else {}
        least = sampling.get("min_tokens", 0)
        budgets = [budget for budget in (case.max_tokens, options.max_tokens) if budget]
        budget = min(budgets, default=TOKENS[options.suite or "quick"] + least)
        if least > budget:
            raise InputError(f"{case.name} has min_tokens {least}, and at most {budget} tokens. Allow more.")
        fields = {
            "decoder_prompt": family.decoder_prompt(),
            "audio": [str(prepare_audio(case.audio, self._spool))] if case.audio else [],
            "num_logprobs": options.num_logprobs or 5,
            "skip_special_tokens": family.skip_special_tokens,
            **case.settings,
            **self._form(case, asked, answer is not None),
            "sampling": sampling,
        }
        limits = {"max_tokens": budget, "stop": list(case.stop), "allowed_ids": list(case.allowed_ids)}
        return Request.of(**{**limits, "answer": answer, "length": case.length, **fields})

    def _form(self, case: Case, asked: Sequence[Turn], is_answered: bool) -> dict[str, Any]:
        """The fields that make the prompt."""
        family = self._family
        if case.raw and case.prompt_ids:
            return {"prompt_ids": list(case.prompt_ids)}
        if case.raw:
            return {"prompt": self._raw(case, asked[0].text)}
        chat = {k: v for k, v in case.settings.get("chat", {}).items() if not (is_answered and k in _ENDINGS)}
        if arguments := {**self._options.template_args, **chat.get("chat_template_kwargs", {})}:
            chat["chat_template_kwargs"] = arguments
        if self.template:
            chat.setdefault("chat_template", self.template)
        # Each of the two is kept only where it departs from vLLM's default.
        if chat.pop("continue_final_message", False):
            chat |= {"continue_final_message": True, "add_generation_prompt": False}
        if chat.get("add_generation_prompt"):
            del chat["add_generation_prompt"]
        needs = [*chat, *(f"a {turn.role} turn" for turn in asked if turn.role in ("developer", "tool"))]
        fields = [name for turn in asked for name in turn.fields]
        needs += [name for name in fields if name in MORE_THAN_TEXT]
        has_own = "chat_template" in chat and family.takes_conversations
        plain = [
            replace(turn, role="system") if turn.role in ("developer", "tool") else turn for turn in asked
        ]
        if has_own or (prompt := family.prompt(plain)) is None:
            return {"messages": chat_messages(asked), "chat": chat}
        if needs:
            remedy = "Give one with --chat-template" if family.takes_conversations else "Leave it out"
            raise InputError(
                f"{case.name} has {needs[0]}, which needs a chat template, and the prompts of "
                f"{family.checkpoint.name} go through none. {remedy}."
            )
        self.unread.update(fields)
        return {"prompt": prompt.replace(VIDEO_MARK, family.video_placeholder()) if case.videos else prompt}

    def _raw(self, case: Case, text: str) -> str:
        """An image's mark becomes the model's placeholder, unless the text has those already."""
        token = self._family.placeholder_id()
        if case.videos:
            video = self._family.video_placeholder()
            own = self._family.checkpoint.video_token_id
            has_own = (self._family.checkpoint.token_text(own) if own else video) in text
            text = text.replace(VIDEO_MARK, "" if has_own else video)
        if not case.images or token is None:
            return text
        placeholder = self._family.checkpoint.token_text(token)
        has_own = placeholder != IMAGE_MARK and placeholder in text
        return text.replace(IMAGE_MARK, "" if has_own else placeholder)


def _with_default(turn: Turn, prompt: str) -> Turn:
    has_text = turn.text.replace(IMAGE_MARK, "").replace(VIDEO_MARK, "")
    return replace(turn, text=turn.text + prompt) if turn.role == "user" and not has_text else turn


def numbered(jobs: Sequence[Job], options: Options) -> list[Job]:
    """Requests with one seed would share their random numbers, so the flag's is another for each case.

    A turn that a later one builds on is run for both, and so needs a seed even where none was given.
    """
    built_on = {request.key() for job in jobs for request in job.earlier if request.samples}
    seeds: dict[str, int] = {}

    # There the flag draws the traffic itself.
    in_traffic = {at for at, job in enumerate(jobs) if job.arrival}

    def seeded(request: Request, index: int) -> Request:
        if not request.samples or "seed" in request.sampling:
            return request
        if (key := request.key()) in built_on:
            index = seeds.setdefault(key, index)
        elif options.seed is None or index in in_traffic:
            return request.generating(draw=index + 1)
        return request.generating(sampling={**request.sampling, "seed": (options.seed or 0) + index})

    return [
        replace(job, index=at, request=seeded(job.request, at), earlier=[seeded(r, at) for r in job.earlier])
        for at, job in enumerate(jobs)
    ]


def read_template(path: str | Path) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
        # As vLLM and Transformers read one: in text mode, which makes each line end a line feed.
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
        parse_template(text)
    except OSError as error:
        shown = without_credentials(path)
        raise InputError(f"Chat template {shown} cannot be read: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError:
        raise InputError(f"Chat template {path} is not UTF-8 text. Save it as UTF-8.") from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"Chat template {path}, line {error.lineno}: {error.message} Correct it.") from None
    if "\0" in text or "messages" not in text or text.lstrip().startswith('{"'):
        raise InputError(
            f"{path} is not a chat template, which reads `messages`. Give a Jinja file in UTF-8."
        )
    return text


def template_notes(jobs: Sequence[Job], family: Family) -> Iterator[str]:
    """What was given to both sides' templates, and has no effect."""
    given: dict[str, set[str]] = {}
    for chat in (job.request.chat for job in jobs if job.request.chat):
        names = {*chat.get("chat_template_kwargs", ())} | {
            "tools",
            "documents",
            "reasoning_effort",
        } & chat.keys()
        given.setdefault(chat.get("chat_template") or family.checkpoint.chat_templates, set()).update(names)
    if unread := sorted({name for text, names in given.items() for name in names - template_variables(text)}):
        yield f"The chat template does not read {', '.join(unread)}, so that changed neither side's prompt."


def _check_fit(case: Case, family: Family) -> None:
    model = family.checkpoint.name
    if case.images and not family.checkpoint.takes_images:
        raise InputError(
            f"{case.name} has an image, and {model} takes none. Leave it out, or name a vision model."
        )
    if case.audio and not family.takes_audio:
        raise InputError(
            f"{case.name} has audio, and {model} takes none. Leave it out, or name a speech model."
        )
    if family.max_images is not None and len(case.images) > family.max_images:
        raise InputError(
            f"{case.name} has {len(case.images)} images. Give {model} at most {family.max_images}."
        )
    if family.needs_media and not (case.images or case.audio or case.videos):
        remedy = "--audio" if family.takes_audio else "--image"
        raise InputError(f"{case.name} is text alone, which {model} cannot run. Give {remedy}.")
    sampling, size = case.settings.get("sampling", {}), family.checkpoint.text_config.get("vocab_size")
    ids = [*case.prompt_ids, *case.settings.get("stop_token_ids", ()), *sampling.get("allowed_token_ids", ())]
    if size and (largest := max([0, *ids, *map(int, sampling.get("logit_bias", ()))])) >= size:
        raise InputError(f"{case.name} has the token id {largest}, and {model} has {size}. Use its own ids.")
