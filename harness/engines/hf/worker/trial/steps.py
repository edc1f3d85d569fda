"""Finds the step of a layer at which two engines part."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from harness.core.capture import ALONE
from harness.engines.hf.worker.trial import rotation
from harness.engines.hf.worker.trial.experts import routing_or_experts
from harness.engines.hf.worker.trial.names import Names
from harness.engines.hf.worker.trial.other_side import Match, OtherSide
from harness.engines.hf.worker.trial.replay import Replay, Run, Site, is_experts_name, is_router_name
from harness.engines.hf.worker.trial.swaps import swaps
from harness.engines.hf.worker.trial.weights import as_if, loaded_weights
from harness.engines.worker.rows import relative_error

TRIES = 48
MOST_CHANGES = 5
LEFT = 0.15
"""The share of the error that may remain when a difference is said to have gone."""
SLIGHT = 0.02
"""The share of the error that counts as none of it."""


@dataclass(frozen=True)
class Change:
    site: Site
    values: list[Any]
    match: Match | None = None


def find_step(replay: Replay, other: OtherSide, threshold: float) -> dict[str, Any]:
    """The fields of a `core.capture.Step`."""
    run = replay({})
    forms = [] if run.result is None else other.forms([replay.point, replay.point + ALONE], run.result)
    return Search(replay, other, threshold, run, forms).outcome() if forms else {}


class Search:
    def __init__(
        self, replay: Replay, other: OtherSide, threshold: float, run: Run, forms: list[Any]
    ) -> None:
        self._replay, self._other, self._plain, self._names = replay, other, run, Names(replay, run)
        self._target = min(forms, key=lambda form: relative_error(run.result, form))
        self._before = relative_error(run.result, self._target)
        other.look_at_worst(run.result, self._target)
        self._near = min(threshold, 0.5 * self._before)
        """Two tensors that are no further apart than this agree."""
        self._gone = min(max(LEFT * self._before, 0.6 * threshold), 0.6 * self._before)
        self._all_gone = min(self._gone, max(self._near, SLIGHT * self._before))
        """What may remain when a guess at the very cause is said to be right."""
        self._distances: dict[bytes, float] = {}
        self._outputs = [site for site in run.sites if site.what == "out" and site.module in replay.parts]

    def outcome(self) -> dict[str, Any]:
        if swapped := self._swapped():
            return swapped
        changes, what = self._culprits(), self._replay.point.rpartition("/")[2]
        inside = [site for site in self._outputs if self._names.block(site.module) == what]
        agree = {self._names.step(s.module): True for s in inside}
        agree |= {self._names.step(s.module): False for s in inside if not self._agrees(self._plain, s)}
        agree.pop("router", None)  # Its logits say nothing of the choice that is made from them.
        found = {"ruled_out": [name for name in agree if agree[name]], "is_in_block": self._is_in_block(what)}
        if not changes or is_experts_name(changes[0].site.module):
            return found | self._among_experts(changes)
        idle = self._idle(changes)
        first, *others = changes[len(idle) :]
        found |= {
            "name": self._step(first),
            "block": self._names.block(first.site.module),
            "errors": (self._before, self._error(changes)),
            "others": [name for change in others if (name := self._step(change))],
            "idle": [name for change in idle if (name := self._step(change))],
        }
        if first.site.what == "out" and first.match:
            name, module = self._full(first.site.module), self._replay.parts[first.site.module]
            found["modules"] = name, first.match.module
            found["weights"] = loaded_weights(name, module, first.match, self._other, self._near)
        elif found["block"] == "mixer":
            found["weights"] = self._as_if(_parent(first.site.module))
        elif found["name"] == "rope":
            found["weights"] = self._pairings(first)
        return found

    def _swapped(self) -> dict[str, Any]:
        for one, other, outputs in swaps(self._plain, self._outputs, self._names):
            left = self._error([Change(site, [values]) for site, values in outputs.items()])
            if left <= self._all_gone:
                module, other_module = (self._full(piece.site.module) for piece in (one, other))
                facts = {"code": "as_if_swapped", "name": module, "other": other_module}
                if one.site == other.site:
                    facts |= {"code": "as_if_parts_swapped", "part": one.part, "other": other.part}
                return {
                    "name": self._names.step(one.site.module),
                    "block": self._names.block(one.site.module),
                    "errors": (self._before, left),
                    "weights": [facts],
                }
        return {}

    def _pairings(self, change: Change) -> list[dict[str, Any]]:
        """Whether the two ropes turn other features together, seen on the queries."""
        run, size = self._plain, self._replay.head_size
        queries, earlier = run.sites[change.site][0], list(run.sites)[: list(run.sites).index(change.site)]
        # They are the first columns of what a projection or a norm gave, fused or not.
        outputs = (run.sites[site][0][:, : queries.shape[1]] for site in earlier if site.what == "out")
        for before in (each for each in outputs if each.shape == queries.shape):
            own, other = (rotation.pairing(before, q, size, self._near) for q in (queries, change.values[0]))
            if own and other and own != other:
                return [{"code": "rope_pairs", "own": own, "other": other}]
        return []

    def _culprits(self) -> list[Change]:
        """The first changes, each where the input agrees, that together make the difference go."""
        changes: list[Change] = []
        for _ in range(MOST_CHANGES):
            run, partial = self._run(changes), None
            for site in run.sites:
                if any(site == change.site for change in changes) or self._agrees(run, site):
                    continue
                for change in self._suspects(run, site):
                    if self._error([*changes, change]) <= self._gone:
                        needed = self._needed([*changes, change])
                        # With the others dropped, the first must be a suspect by itself.
                        return needed if any(self._suspects(self._plain, needed[0].site)) else []
                    is_likely = site.what == "out" and change.match and change.match.is_likely
                    if is_likely or (site.what == "core" and self._is_rope(run, change)):
                        partial = partial or change
            if partial is None:
                break
            changes.append(partial)
        return []

    def _suspects(self, run: Run, site: Site) -> Iterator[Change]:
        """What the other side may have at this site, if all that leads to the site agrees."""
        values = run.sites[site]
        if site.what == "core" and self._all_before_agree(run, site):
            for call in self._other.calls(values):
                yield Change(site, call)
                yield Change(site, [*map(rotation.rescaled, call[:2], values), *call[2:]])
        elif len(values) == 1 and site.module in self._replay.parts:
            is_own = site.what == "out" and self._agrees(run, Site(site.module, "in"))
            if is_own or (site.what == "in" and self._all_before_agree(run, site)):
                distinct: dict[float, Match] = {}
                for match in self._other.matches(values[0], self._near):
                    distinct.setdefault(match.error, match)
                yield from (Change(site, [m.values], m) for m in list(distinct.values())[:TRIES])

    def _needed(self, changes: list[Change]) -> list[Change]:
        """Less those that neither make the difference go, nor bring the last one's input into agreement."""
        *earlier, last = changes
        given = self._run(earlier).sites.get(Site(last.site.module, "in"), [])
        # An input that was itself put in agrees whatever the cause.
        is_computed = not any(torch.equal(values, c.values[0]) for values in given for c in earlier)
        for change in list(earlier):
            rest = [other for other in earlier if other is not change]
            still_goes = self._error([*rest, last]) <= min(self._gone, 2 * self._error([*earlier, last]))
            if still_goes and (not is_computed or any(self._suspects(self._run(rest), last.site))):
                earlier = rest
        return [*earlier, last]

    def _idle(self, changes: list[Change]) -> list[Change]:
        """The first changes, if together they leave the result as it is. Shifted rope positions do that."""
        for count in range(len(changes) - 1, 0, -1):
            moved = relative_error(self._run(changes[:count]).result, self._plain.result)
            if moved <= min(self._near, SLIGHT * self._before):
                return changes[:count]
        return []

    def _all_before_agree(self, run: Run, site: Site) -> bool:
        """So that what lies between those steps and this site is at fault. There must be such steps."""
        home, block = site.module if site.what == "core" else _parent(site.module), self._names.block
        earlier = list(run.sites)[: list(run.sites).index(site)]
        steps = [s for s in earlier if s.what == "out" and _parent(s.module) == home]
        steps = [s for s in steps if s.module in self._replay.parts and block(s.module) == block(site.module)]
        # An engine need not show each tensor on the way, if it shows what goes into the attention.
        core = [s for s in earlier if s == Site(home, "core")]
        needed = core if core and len(run.sites[core[0]]) == 3 else core + steps
        return bool(needed) and all(self._agrees(run, each) for each in needed)

    def _step(self, change: Change) -> str | None:
        """Of a module's input, it is the step before: one that Transformers has no module for."""
        site, run = change.site, self._plain
        name, block, home = (
            self._names.step(site.module),
            self._names.block(site.module),
            _parent(site.module),
        )
        if site.what == "out" or name == "shared_expert":
            return name
        if site.what == "core":
            return "rope" if self._is_rope(run, change) else None
        if block == "mlp":
            return "activation" if name == "down_proj" else None
        if block == "mixer":
            is_first = name == "gated_norm" or Site(f"{home}.norm", "out") not in run.sites
            return "core" if name in ("out_proj", "gated_norm") and is_first else None
        has_rope = any(re.search("rotary|rope", key) for key in self._other.arrays)
        return "core" if name == "o_proj" and (Site(home, "core") in run.sites or not has_rope) else None

    def _is_rope(self, run: Run, change: Change) -> bool:
        """Of a change at the core. Where Transformers has no function for its rope, the values must tell."""
        own, home = run.sites[change.site], change.site.module
        if any(relative_error(*pair) > self._near for pair in zip(own[2:], change.values[2:], strict=True)):
            return False
        if Site(home, "rope in") in run.sites:
            return self._agrees(run, Site(home, "rope in")) and not self._agrees(run, Site(home, "rope out"))
        return rotation.is_turned(own, change.values, self._replay.head_size, self._near)

    def _among_experts(self, changes: list[Change]) -> dict[str, Any]:
        run = self._plain
        name = next((site.module for site in self._outputs if is_experts_name(site.module)), None)
        if name is None or not self._agrees(run, Site(name, "in")):
            return {}
        beside = [site for site in self._outputs if site.module.startswith(f"{_parent(name)}.")]
        # A gated MLP's first steps may be fused out of sight, so of a shared expert only the last counts.
        shared = [s for s in beside if "shared" in s.module and self._names.leaf(s.module) == "down_proj"]
        routers = [site for site in beside if is_router_name(site.module)]
        if not all(self._agrees(run, s) for s in shared) or not (
            changes or self._replay.point.endswith("mlp")
        ):
            return {}
        ours = run.sites[Site(name, "out")][0]
        change = changes[0].values[0] - ours if changes else self._target - run.result
        self._replay({})
        step, weights = routing_or_experts(
            self._replay, name, ours, change, [run.sites[site][0] for site in shared], self._other, self._near
        )
        if step is None:
            return {}
        suspects = [routers[0].module] if step == "router" and routers else [name]
        return {"name": step, "block": "mlp", "weights": weights or self._as_if(suspects[0])}

    def _as_if(self, module: str) -> list[dict[str, Any]]:
        """For its tensors that cannot be read on the other side, or only in another form."""
        owner = self._replay.layer.module.get_submodule(module)
        seen = {site.module for site in self._outputs if self._agrees(self._plain, site)} - {module}
        tensors = {
            self._full(name): value
            for name, value in [*owner.named_parameters(prefix=module), *owner.named_buffers(prefix=module)]
            if value.is_floating_point() and _parent(name) not in seen
        }
        sizes = self._plain.result.norm(dim=1, keepdim=True).clamp_min(1e-30)
        return as_if(
            tensors,
            lambda: (self._replay({}).result - self._target) / sizes,
            lambda left: left.square().sum(dim=1).mean().sqrt() <= self._all_gone,
        )

    def _is_in_block(self, what: str) -> bool:
        """A layer may have modules outside its blocks, which could as well be the cause."""
        name = self._replay.layer.blocks.get(what, ("", None))[0].rpartition(".")[2]
        return not self._names.has_strays() or self._agrees(self._plain, Site(name, "in"))

    def _full(self, name: str) -> str:
        return f"{self._replay.layer.name}.{name}"

    def _agrees(self, run: Run, site: Site) -> bool:
        if (own := run.sites.get(site)) is None:
            return False
        if all(self._distance(values) <= self._near for values in own):
            return True
        # A factor on the way from the rope to a product that is written out belongs to the core.
        rope = Site(site.module, "rope out")
        if site.what != "core" or len(own) == 3 or (rope in run.sites and not self._agrees(run, rope)):
            return False
        return any(rotation.is_scaled(own, call, self._near) for call in self._other.calls(own))

    def _distance(self, values: Any) -> float:
        key = values.sum(dim=0).numpy().tobytes()
        if key not in self._distances:
            self._distances[key] = self._other.distance(values, self._near)
        return self._distances[key]

    def _run(self, changes: list[Change]) -> Run:
        return self._replay({change.site: change.values for change in changes})

    def _error(self, changes: list[Change]) -> float:
        return relative_error(self._run(changes).result, self._target)


def _parent(module: str) -> str:
    return module.rpartition(".")[0]
