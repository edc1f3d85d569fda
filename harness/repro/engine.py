"""How a script starts vLLM so that it runs as it did in the trials."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from harness.core.job import SPLIT_BUDGET, Job
from harness.core.result import Result
from harness.core.secrets import hide
from harness.engines.local.engine import LocalSession
from harness.runtime.pool import shared_pool

LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}


def variables(result: Result, own: Mapping[str, str]) -> dict[str, str]:
    """With those of the user's that steer vLLM, less any that holds a secret, a path or an address."""
    assert result.candidate
    setup, found = result.candidate, {**LOCAL, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if setup.device == "cpu":
        found["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        found |= {"TORCH_COMPILE_DISABLE": "1"} if setup.facts.eager else {}
    found |= NO_TF32 if setup.settings.get("TF32") == "off" else {}
    steering = {k: v for k, v in own.items() if k.startswith("VLLM_") and not k.startswith("VLLM_PARITY")}
    return {
        k: v
        for k, v in steering.items()
        if hide({k: v}) == {k: v} and re.fullmatch(r"\w+=[\w.,-]*", f"{k}={v}", re.A)
    } | found


def engine_arguments(
    session: LocalSession, jobs: Sequence[Job], result: Result, has_tokenizer: bool
) -> dict[str, Any]:
    """The trials lower a running engine's budget and cache. A script does that with arguments."""
    assert result.candidate
    side, facts = session.side, result.candidate.facts
    loading = session.engine.load_arguments(side, session.capacity)
    share = session.engine.placement(session.footprint, shared_pool().memory())["share"]
    found: dict[str, Any] = {"dtype": side.dtype, "enforce_eager": facts.eager, "generation_config": "vllm"}
    if result.candidate.device == "cpu" or "gpu_memory_utilization" not in side.engine_args:
        found |= {"kv_cache_memory_bytes": loading["sizing"]["kv_bytes"], "gpu_memory_utilization": share}
    found |= {"skip_mm_profiling": True} if side.checkpoint.takes_images else {}
    found |= {} if has_tokenizer or side.checkpoint.takes_images else {"skip_tokenizer_init": True}
    found |= loading["sizing"]["arguments"] | loading["arguments"]
    arrival = jobs[0].arrival
    budget = SPLIT_BUDGET if jobs[0].schedule == "split" else arrival and arrival.budget
    if budget and facts.splits_prefills:
        found["max_num_batched_tokens"] = min(budget, found.get("max_num_batched_tokens") or budget)
        found["max_num_seqs"] = min(found["max_num_batched_tokens"], found.get("max_num_seqs") or budget)
    if arrival and arrival.room and facts.block_size:
        found["num_gpu_blocks_override"] = 1 + math.ceil(
            arrival.room / facts.block_size
        )  # One is never used.
        found["max_model_len"] = arrival.room
    unsaid = {"trust_remote_code": False, "enforce_eager": False, "max_logprobs": 20}
    return {k: v for k, v in found.items() if k != "hf_token" and (k not in unsaid or v != unsaid[k])}
