"""A package index of empty wheels, and results with chosen findings."""

import os
import zipfile
from dataclasses import replace

from harness.core.result import STAGES, CaseResult, Finding, Location, Result, StageSummary
from harness.report.terminal import ReadableResult
from harness.runtime import environments
from harness.runtime.environments import recipes

MLP, ATTENTION = Location("decoder", 1, "mlp"), Location("decoder", 1, "attention")


def publish(index, package, version, requires=None, yanked=False, files=None):
    module = package.removesuffix("-cpu")
    stem, folder = f"{package.replace('-', '_')}-{version}", index / package
    folder.mkdir(parents=True, exist_ok=True)
    metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / (name := f"{stem}-py3-none-any.whl"), "w") as wheel:
        for path, text in (files or {f"{module}/__init__.py": ""}).items():
            wheel.writestr(path, text)
        wheel.writestr(
            f"{stem}.dist-info/METADATA", metadata + f"Requires-Dist: {requires}\n" * bool(requires)
        )
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    with (folder / "index.html").open("a") as page:
        print(f'<a href="{name}"{" data-yanked" * yanked}>{name}</a>', file=page)


def use_index(index, monkeypatch):
    """Environments are built from it alone, beside it, and get no torch."""
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    variables = {"UV_DEFAULT_INDEX": index.as_uri(), "UV_NO_CONFIG": 1, "UV_CACHE_DIR": index.parent / "uv"}
    for name, value in {**variables, "VLLM_PARITY_CACHE": index.parent / "cache"}.items():
        monkeypatch.setenv(name, str(value))

    def hf_recipe(version):
        return replace(recipes.hf_recipe(version), requirements=(f"transformers=={version}",))

    monkeypatch.setattr(environments, "hf_recipe", hf_recipe)


def logprobs(case=0, size=1.0):
    return Finding("model", case=case, size=size, code="logprobs")


def result(*findings, location=None) -> Result:
    """Of the two cases `a` and `b`, which were compared at every stage."""
    made = ReadableResult("model", "different" if findings else "equivalent", location=location)
    made.stage = min((finding.stage for finding in findings), key=STAGES.index, default=None)
    made.stages = {stage: StageSummary(checked=2) for stage in STAGES}
    made.findings = list(findings)
    for number, name in enumerate("ab"):
        verdict = "different" if any(finding.case == number for finding in findings) else "equivalent"
        made.cases.append(CaseResult(name, verdict=verdict, outcome="compared"))
    return made
