"""Why two sides' pixels differ, as far as their image processors' settings tell."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.compare.settings.setups import differing_settings
from harness.core.request import Request
from harness.core.result import Finding, Remark, Setup

PREFIX = "processor "
BACK_END = "processor backend"
RESIZERS = ("pillow", "torchvision")


def with_causes(
    finding: Finding, request: Request, reference: Setup | None, candidate: Setup | None
) -> Finding:
    """A small difference is put down to the resize back end only where no setting explains it."""
    if finding.code != "pixel_values" or not request.images or not (reference and candidate):
        return finding
    expected, actual = (_settings(side, request) for side in (reference, candidate))
    differing = differing_settings(expected, actual)
    found = [
        Remark("processor_setting", {"name": name.removeprefix(PREFIX), "reference": one, "candidate": other})
        for name, one, other in differing
        if name != BACK_END
    ]
    about_resizing = ("resize_back_end", "both_follow") if found else ("resize_back_end",)
    remarks = [remark for remark in finding.remarks if remark.code not in about_resizing]
    if not found and len(remarks) < len(finding.remarks):
        if BACK_END not in expected.keys() & actual.keys():
            found = [Remark("resize_back_end")]
        elif expected[BACK_END] != actual[BACK_END]:
            back_ends = {"reference": expected[BACK_END], "candidate": actual[BACK_END]}
            found = [Remark("other_back_end", back_ends)]
        elif any(reference.packages.get(name) != candidate.packages.get(name) for name in RESIZERS):
            found = [Remark("other_resizer")]
    return replace(finding, remarks=[*found, *remarks])


def _settings(setup: Setup, request: Request) -> dict[str, Any]:
    """Less those that the request itself sets for both sides."""
    own = {*request.processor_args, *request.processor_args.get("images_kwargs", ())}
    settings = setup.settings.items()
    return {k: value for k, value in settings if k.startswith(PREFIX) and k.removeprefix(PREFIX) not in own}
