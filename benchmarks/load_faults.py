"""Faults that need a length, a batch or a history. One that names a public report has its trigger.

A bare number is an issue or a pull request of vllm-project/vllm. All run on `--suite full`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from benchmarks import edits as e
from benchmarks import patches as p
from benchmarks.faults import LLAVA, Fault

LONG = "tiny llama, 12k"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
BATCH = "vllm.v1.worker.gpu_input_batch:InputBatch"
REJECTION = "vllm.v1.sample.rejection_sampler:RejectionSampler"
RUNNER = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
NEWER = "vllm.v1.worker.gpu"
PENALTIES = f"{NEWER}.sample.penalties:PenaltiesState"
NEWER_REJECTION = f"{NEWER}.spec_decode.rejection_sampler:RejectionSampler"


def _mend_older_drafts(model: Any) -> None:
    def expand(
        _original: Any, values: Any, ends: Any, _count: int, replace_from: int = 0, replace_to: int = 0
    ) -> Any:
        values = values.where(values != replace_from, replace_to)
        return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))

    p.wrap("vllm.v1.sample.rejection_sampler.expand_batch_to_tokens", expand)(model)
    cut = "vllm.v1.sample.rejection_sampler.apply_top_k_top_p"
    p.wrap(cut, lambda original, logits, *cuts: original(logits, *cuts) if len(logits) else logits)(model)


mend_drafts = p.by_runner(_mend_older_drafts, lambda _model: None)
"""Undoes `drafts-lose-sampling`, a known difference, so that the engine is healthy."""


def spoils(trigger: Callable[[Any, int, list[Any]], bool]) -> p.Patch:
    """One attention block is a tenth off for a request in a step, if `trigger(request, its tokens, all)`."""

    def patch(model: Any) -> None:
        step: dict[str, Any] = {}

        def schedule(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            output = original(scheduler, *args, **kwargs)
            both = [(scheduler.requests[name], count) for name, count in output.num_scheduled_tokens.items()]
            step.update(spoilt={r.request_id for r, count in both if trigger(r, count, both)}, output=output)
            return output

        def prepare(original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
            step["order"] = list(runner.input_batch.req_ids)
            return original(runner, *args, **kwargs)

        def prepare_newer(original: Any, *args: Any, **kwargs: Any) -> Any:
            batch = original(*args, **kwargs)
            step["order"] = list(batch.req_ids)
            return batch

        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            start, rows = 0, p.rows_of(output)
            for name in step["order"]:
                end = start + step["output"].num_scheduled_tokens[name]
                rows[start:end] *= 1.1 if name in step["spoilt"] else 1
                start = end

        p.wrap(f"{SCHEDULER}.schedule", schedule)(model)
        newer = p.wrap(f"{NEWER}.model_runner:GPUModelRunner.prepare_inputs", prepare_newer)
        p.by_runner(p.wrap(f"{RUNNER}._prepare_inputs", prepare), newer)(model)
        p.modules(model, "layers.0.self_attn")[0].register_forward_hook(p.counted("self_attn", hook))

    return patch


def before(request: Any, count: int) -> int:
    """The tokens that it had when this step began."""
    return int(request.num_computed_tokens - count)


def reads(request: Any, count: int) -> bool:
    return bool(before(request, count) < request.num_prompt_tokens)


def decodes_only(step: list[Any]) -> bool:
    return not any(reads(*pair) for pair in step)


def hash_without(what: str) -> p.Patch:
    def around(original: Any, function: Any, parent: Any, tokens: Any, extra: Any = None) -> Any:
        changed = {
            "parent": (None, tokens, extra),
            "extra": (parent, tokens, None),
            "last": (parent, tokens[:-1], extra),
        }
        return original(function, *changed[what])

    return p.wrap("vllm.v1.core.kv_cache_utils.hash_block_tokens", around)


def keeps_evicted_hashes(_original: Any, pool: Any, block: Any) -> bool:
    block.reset_hash()
    return False


def after_abort(model: Any) -> None:
    """The blocks of a prompt are cached when they are allocated, and stay so if it is aborted half read."""

    def around(original: Any, scheduler: Any, names: Any, status: Any) -> Any:
        for request in filter(
            None, map(scheduler.requests.get, [names] if isinstance(names, str) else names or ())
        ):
            if 0 < request.num_computed_tokens < request.num_prompt_tokens:
                manager = scheduler.kv_cache_manager
                manager.allocate_slots(request, request.num_prompt_tokens - request.num_computed_tokens)
        return original(scheduler, names, status)

    p.wrap(f"{SCHEDULER}.finish_requests", around)(model)


def not_moved(name: str) -> p.Patch:
    """When the batch closes a gap, a request's row keeps this value of the request that left."""

    def around(original: Any, batch: Any) -> None:
        kept = getattr(batch, name).copy()
        original(batch)
        getattr(batch, name)[:] = kept

    return p.wrap(f"{BATCH}.condense", around)


def mask_left_behind(original: Any, batch: Any) -> None:
    mask, count = batch.allowed_token_ids_mask_cpu_tensor, batch.num_reqs
    kept = None if mask is None else mask[count:].clone()
    original(batch)
    if kept is not None:
        mask[count:] = kept


def history_lost_on_resume(original: Any, batch: Any, request: Any) -> Any:
    at = original(batch, request)
    if request.output_token_ids:
        batch.req_output_token_ids[at] = []
    return at


def penalties_by_first_row(original: Any, batch: Any) -> Any:
    metadata = original(batch)
    penalised = {*batch.frequency_penalties_reqs, *batch.repetition_penalties_reqs}
    metadata.no_penalties = metadata.no_penalties or batch.req_ids[0] not in penalised
    return metadata


def mask_inherited(original: Any, state: Any, row: int, parameters: Any) -> bool:
    """This and the next four are those faults in the newer runner, whose rows never move."""
    left, is_used = int(state.num_allowed_token_ids.np[row]), original(state, row, parameters)
    if left and not is_used:
        state.num_allowed_token_ids.np[row], state.use_logit_bias[row] = left, True
    return bool(is_used or left)


def penalty_inherited(original: Any, state: Any, row: int, parameters: Any) -> Any:
    if (left := float(state.repetition_penalty.np[row])) != 1:
        parameters = copy.copy(parameters)
        parameters.repetition_penalty = left
    return original(state, row, parameters)


def history_not_counted(original: Any, state: Any) -> None:
    rows = list(state._new_penalties_reqs)
    original(state)
    state.output_bin_counts[rows] = 0


def penalised_by_first_row(original: Any, state: Any, logits: Any, step: Any) -> Any:
    return original(state, logits, step) if state.use_penalty[step.idx_mapping_np[0]] else logits


def drafts_unpenalised(original: Any, state: Any, logits: Any, step: Any) -> Any:
    return logits if len(logits) > len(step.idx_mapping_np) else original(state, logits, step)


def one_seed(original: Any, parent: Any, _index: int) -> Any:
    return original(parent, 0)


def zero_logprobs(original: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = original(*args, **kwargs)
    if tensors is not None:
        tensors.logprobs[:, 0] = 0
    return tensors


def past_the_limit(
    original: Any, scheduler: Any, request: Any, tokens: list[int], *rest: Any, **more: Any
) -> Any:
    """Only the last of the tokens that were accepted together is tested for the end."""
    request.append_output_token_ids(tokens[:-1])
    return tokens, original(scheduler, request, tokens[-1:], *rest, **more)[1]


def was_rejected(request: Any, count: int, _step: Any) -> bool:
    """In the step after one that ran more tokens than were kept."""
    last, request.last_end = getattr(request, "last_end", 0), request.num_computed_tokens
    return bool(request.num_output_tokens and 0 < before(request, count) < last)


def fault(name: str, where: str, patch: p.Patch, model: str = LONG, **engine_args: Any) -> Fault:
    context = {LONG: 12288, LLAVA: 4096}.get(model, 40960)
    return Fault(
        name, model, where, patch, suite="full", engine_args={"max_model_len": context, **engine_args}
    )


def drafting(name: str, where: str, patch: p.Patch) -> Fault:
    def both(model: Any) -> None:
        mend_drafts(model)
        patch(model)

    return fault(name, where, both, speculative_config=NGRAM)


LOAD_FAULTS = [
    fault(
        "wrong once decoding crosses 4,096 (19489)",
        "model",
        spoils(lambda r, n, _: r.num_prompt_tokens < 4096 < r.num_computed_tokens),
    ),
    fault(
        "wrong past an attention chunk of 8,192 (20816)",
        "model",
        spoils(lambda r, n, _: r.num_computed_tokens > 8192),
    ),
    fault(
        "wrong past 32,768 in decode steps (9670)",
        "model",
        spoils(lambda r, n, _: before(r, n) > 32768),
        "tiny llama, 40k",
    ),
    Fault(
        "a window of 2,000 that the config does not name",
        LONG,
        "model",
        edit=e.set_config(architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=2000),
        suite="full",
    ),
    fault(
        "a short query behind a long cached prefix (5678)",
        "model",
        spoils(lambda r, n, _: not r.num_output_tokens and before(r, n) > 2000 and n < 256),
    ),
    fault(
        "any prompt that resumes from the cache (tenstorrent/vllm 415)",
        "model",
        spoils(lambda r, n, _: bool(r.prefill_stats and r.prefill_stats.num_cached_tokens)),
    ),
    fault(
        "long shared prefixes in a large batch (22808)",
        "model",
        spoils(
            lambda r, n, step: (
                len(step) >= 8
                and sum(
                    o.num_prompt_tokens > 500 and o.prompt_token_ids[:500] == r.prompt_token_ids[:500]
                    for o, _ in step
                )
                >= 8
            )
        ),
    ),
    fault("a block's hash without its parent's (8229)", "model", hash_without("parent")),
    fault("a block's hash without its last token (49377)", "model", hash_without("last")),
    fault("a block's hash without its image (LMCache 4783)", "model", hash_without("extra"), LLAVA),
    fault(
        "an evicted block keeps its hash (49377)",
        "model",
        p.wrap("vllm.v1.core.block_pool:BlockPool._maybe_evict_cached_block", keeps_evicted_hashes),
    ),
    fault("a request that ended early leaves unwritten blocks cached (5543)", "model", after_abort),
    fault(
        "decoding beside a prompt that is half read (local-inference-lab/vllm 616)",
        "model",
        spoils(
            lambda r, n, step: (
                not reads(r, n) and any(o.num_computed_tokens < o.num_prompt_tokens for o, _ in step)
            )
        ),
    ),
    fault(
        "a prompt's last chunk of one token is taken for decoding (vllm-ascend 12255)",
        "model",
        spoils(
            lambda r, n, step: n == 1 and reads(r, n) and before(r, n) > 0 and all(c == 1 for _, c in step)
        ),
    ),
    fault(
        "a prompt of one token is taken for decoding (39945)",
        "model",
        spoils(lambda r, n, step: r.num_prompt_tokens == 1 and reads(r, n) and all(c == 1 for _, c in step)),
    ),
    fault(
        "the last row of a padded batch above 32 (flashinfer 1968)",
        "model",
        spoils(
            lambda r, n, step: (
                decodes_only(step) and len(step) > 32 and len(step) % 8 > 0 and r is step[-1][0]
            )
        ),
    ),
    fault(
        "a preempted request resumes wrongly (vllm-gaudi 524)",
        "model",
        spoils(lambda r, n, _: r.num_preemptions > 0 and r.num_output_tokens > 0 and n > 1),
    ),
    fault(
        "penalties forget the output on resuming (vllm-metal 128)",
        "sampling",
        p.by_runner(
            p.wrap(f"{BATCH}.add_request", history_lost_on_resume),
            p.wrap(f"{PENALTIES}.apply_staged_writes", history_not_counted),
        ),
    ),
    fault(
        "a mask of allowed tokens stays in a row that is used again (43894)",
        "sampling",
        p.by_runner(
            p.wrap(f"{BATCH}.condense", mask_left_behind),
            p.wrap(f"{NEWER}.sample.logit_bias:LogitBiasState.add_request", mask_inherited),
        ),
    ),
    fault(
        "a penalty stays in its row when the batch closes up (tt-metal 46350)",
        "sampling",
        p.by_runner(
            not_moved("repetition_penalties_cpu"), p.wrap(f"{PENALTIES}.add_request", penalty_inherited)
        ),
    ),
    fault(
        "penalties depend on the batch's first request (5639)",
        "sampling",
        p.by_runner(
            p.wrap(f"{BATCH}._make_sampling_metadata", penalties_by_first_row),
            p.wrap(f"{PENALTIES}.apply", penalised_by_first_row),
        ),
    ),
    fault(
        "all samples of a request get one seed (11898)",
        "sampling",
        p.wrap("vllm.v1.engine.parallel_sampling:ParentRequest._get_child_sampling_params", one_seed),
    ),
    drafting(
        "the logprobs of drafted tokens are 0 (17876)",
        "model",
        p.by_runner(
            *(
                p.wrap(f"{owner}._get_logprobs_tensors", zero_logprobs)
                for owner in (REJECTION, NEWER_REJECTION)
            )
        ),
    ),
    drafting("state is not rolled back after a rejected draft (39273)", "model", spoils(was_rejected)),
    drafting(
        "penalties are not applied to drafts (13933)",
        "sampling",
        p.by_runner(
            p.wrap(f"{REJECTION}.apply_logits_processors", lambda _, __, logits, *___: logits),
            p.wrap(f"{PENALTIES}.apply", drafts_unpenalised),
        ),
    ),
    drafting(
        "accepted drafts run past the limit (42533)",
        "sampling",
        p.wrap(f"{SCHEDULER}._update_request_with_output", past_the_limit),
    ),
    drafting(
        "a prompt as long as a draft is taken for one (53051)",
        "model",
        spoils(lambda r, n, step: r.num_prompt_tokens == 4 and reads(r, n) and all(c == 4 for _, c in step)),
    ),
]
