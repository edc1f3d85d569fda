"""A rollout's logprobs in each form that it may have stored. There are many, so this stays in torch."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from harness.core.request import Request
from harness.core.trace import Logprobs, Target, Trace
from harness.engines.hf.worker.sampler import Rule

ROWS_AT_ONCE = 64


def score_rollout(request: Request, trace: Trace, logits: Any, target: Target) -> Trace:
    """`logits` has a row for each token. The trace's own rows are raw."""
    rule = Rule.of(request.sampling)
    tokens = torch.tensor(target.output_ids, device=logits.device)[:, None]
    stored = torch.tensor([row[0][1] if row else math.nan for row in target.reported], device=logits.device)
    known = stored.isfinite().nonzero()[:ROWS_AT_ONCE, 0]
    fitted = _fit_temperature(logits[known].float(), tokens[known], stored[known])
    views: dict[str, list[float]] = {"raw": [], "tempered": [], "processed": [], "fitted": []}
    rows: list[dict[int, float]] = []
    for start in range(0, len(tokens), ROWS_AT_ONCE):
        some = slice(start, start + ROWS_AT_ONCE)
        raw = logits[some].float().log_softmax(-1)
        tempered = raw if rule.temperature in (0, 1) else (raw / rule.temperature).log_softmax(-1)
        forms = {"raw": raw, "tempered": tempered, "fitted": (raw / fitted).log_softmax(-1)}
        own = {name: form.gather(1, tokens[some])[:, 0] for name, form in forms.items()}
        own["processed"] = own["tempered"] - _log_kept(rule, tempered, own["tempered"] - stored[some])
        for name, values in own.items():
            views[name] += values.tolist()
        wanted = torch.tensor(target.wanted[some], dtype=torch.long, device=logits.device)
        ids = torch.cat([raw.topk(request.num_logprobs).indices, tokens[some], wanted], dim=1)
        rows += (
            dict(zip(*row, strict=True))
            for row in zip(ids.tolist(), raw.gather(1, ids).tolist(), strict=True)
        )
    logprobs = Logprobs.from_rows(rows)
    return replace(
        trace, output_ids=target.output_ids, logprobs=logprobs, views=views, fitted_temperature=fitted
    )


def _log_kept(rule: Rule, logprobs: Any, implied: Any) -> Any:
    """The log of the share that min_p, top_k and top_p keep. On a token's edge, the one nearest `implied`."""
    if rule.top_p == 1 and not rule.top_k and not rule.min_p:
        return 0.0
    ranked = logprobs.sort(descending=True).values.exp().double()
    if 0 < rule.top_k < ranked.shape[1]:
        ranked = ranked * (ranked >= ranked[:, rule.top_k - 1, None])
    shares = []
    for near in rule.near():
        left = ranked * (ranked >= ranked[:, :1] * near.min_p)
        sums = left.cumsum(-1)
        shares.append((left * (sums - left < near.top_p * sums[:, -1:])).sum(-1).log())
    kept = torch.stack(shares, dim=1).float()
    return kept.gather(1, (kept - implied[:, None]).abs().nan_to_num().argmin(1, keepdim=True))[:, 0]


def _fit_temperature(logits: Any, tokens: Any, stored: Any) -> float:
    """By least squares, with Gauss-Newton steps in its inverse."""
    own, inverse = logits.gather(1, tokens)[:, 0], 1.0
    for _ in range(8):
        logprobs = (inverse * logits).log_softmax(-1)
        slopes = own - (logprobs.exp() * logits).nansum(-1)
        step = float(slopes @ (stored - logprobs.gather(1, tokens)[:, 0]) / (slopes @ slopes + 1e-12))
        if not 1e-4 < abs(step) < math.inf:
            break
        inverse = min(2 * inverse, max(inverse / 2, inverse + step))
    return 1 / inverse
