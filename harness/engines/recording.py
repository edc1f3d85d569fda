"""A recording: cases and what an engine did with them, in one file. docs/upgrading.md has the format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.cases.job import Job
from harness.compare.noise import Noise
from harness.engines.base import Engine, Traces
from harness.engines.bundle import Damaged, in_folder, portable, read_bundle, restore, write_bundle
from harness.errors import InputError
from harness.result import Setup
from harness.trace import Target, Trace

FORMAT = 1


class Recording(Engine):
    kind = "recording"

    def __init__(self, setup: Setup, jobs: list[Job], traces: list[Trace], noise: Noise | None) -> None:
        super().__init__()
        self._setup, self.jobs, self.traces, self.noise = setup, jobs, traces, noise

    def setup(self) -> Setup:
        return replace(self._setup, recorded=True)

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        return ((job, self.traces[job.index]) for job in jobs)

    def score(
        self, jobs: Sequence[Job], targets: Sequence[Target], spool: Path | None, shaken: bool = False
    ) -> Traces:
        return ((job, Trace()) for job in jobs)

    def holds(self, jobs: Sequence[Job]) -> bool:
        """Whether it recorded all of these cases."""
        recorded = {job.index: job.request.key() for job in self.jobs}
        return all(recorded.get(job.index) == job.request.key() for job in jobs)

    def write(self, path: Path) -> None:
        cases, files = [], []
        for job, trace in zip(self.jobs, self.traces, strict=True):
            request = job.request
            files += [*request.images, *request.audio, *(trace.pixels or [])]
            names = {
                kind: [Path(file).name for file in getattr(request, kind)] for kind in ("images", "audio")
            }
            described = asdict(job)
            described["request"].update(names)
            cases.append({**described, "trace": portable(trace)})
        noise = self.noise and asdict(self.noise)
        document = {"format": FORMAT, "setup": asdict(self._setup), "noise": noise, "cases": cases}
        write_bundle(path, document, files, compress=True)

    @classmethod
    def read(cls, path: Path, folder: Path) -> Recording:
        """Its images and tensors are unpacked into `folder`."""
        try:
            document = read_bundle(path, folder)
            if document["format"] > FORMAT:
                raise InputError(
                    f"{path} is a recording of format {document['format']}, and this vllm-parity reads up to "
                    f"format {FORMAT}. Upgrade vllm-parity."
                )
            return cls._from_document(document, folder)
        except (Damaged, KeyError, TypeError, ValidationError) as error:
            reason = error if isinstance(error, Damaged) else "its content is not a recording's"
            raise InputError(
                f"{path} is not a recording, or was truncated or altered: {reason}. "
                "Copy it again, or make a new one with `vllm-parity record`."
            ) from None
        except OSError as error:
            raise InputError(f"{path} cannot be unpacked: {error}. Check the file and the disk.") from None

    @classmethod
    def _from_document(cls, document: dict[str, Any], folder: Path) -> Recording:
        jobs = []
        for index, job in enumerate(TypeAdapter(list[Job]).validate_python(document["cases"])):
            images, audio = (in_folder(names, folder) for names in (job.request.images, job.request.audio))
            jobs.append(replace(job, index=index, request=replace(job.request, images=images, audio=audio)))
        traces = [restore(case["trace"], folder) for case in document["cases"]]
        setup = TypeAdapter(Setup).validate_python(document["setup"])
        noise = document["noise"] and TypeAdapter(Noise).validate_python(document["noise"])
        return cls(setup, jobs, traces, noise)
