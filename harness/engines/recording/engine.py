"""A recording: cases and what an engine did with them, in one file. docs/reference.md has the format."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from harness.core.errors import InputError
from harness.core.evidence import Noise
from harness.core.job import Job
from harness.core.result import Setup
from harness.core.secrets import hide
from harness.core.trace import Trace
from harness.engines.base import Capability, Engine, Preset, Session, Side, Traces
from harness.engines.bundle import Damaged, in_folder, read_bundle, write_bundle
from harness.engines.recording.secrets import refuse_hidden, secrets_of, without_secrets
from harness.engines.recording.stored import read_job, read_trace, stored_case

FORMAT = 1


class RecordedEngine(Engine):
    capabilities = frozenset({Capability.PIXELS, Capability.ADAPTERS})

    def __init__(self, path: Path, folder: Path) -> None:
        self._path, self._folder = path, folder

    @cached_property
    def _recording(self) -> Recording:
        return Recording.read(self._path, self._folder)

    @property
    def preset(self) -> Preset:
        recording, setup = self._recording, self._recording.setup
        processor_args = setup.arguments.get("processor", {})
        preset = Preset(setup.model, None, setup.dtype, processor_args, recording.jobs, recording.noise)
        is_processed = any(job.request.reports_processed for job in recording.jobs)
        preset = replace(preset, adapters=list(setup.arguments.get("adapter", ())))
        return replace(preset, logprobs_mode="processed_logprobs" if is_processed else "")

    @property
    def context(self) -> int | None:
        setup = self._recording.setup
        limit = setup.arguments.get("engine", {}).get("max_model_len")
        return setup.facts.context if setup.engine == "vllm server" else limit

    def accept(self, side: Side, jobs: Sequence[Job]) -> Side:
        recorded = {job.index: without_secrets(job.request).key() for job in self._recording.jobs}
        if any(recorded.get(job.index) != without_secrets(job.request).key() for job in jobs):
            raise InputError(
                f"{self._path} holds other cases than those asked for. Leave out the options that choose "
                "cases, to replay its own, or record it again (under pytest: --parity-record)."
            )
        refuse_hidden(self._path, side, jobs)
        return side

    def start(self, side: Side) -> AbstractContextManager[Session]:
        return nullcontext(Replay(side, self._recording))


class Replay(Session):
    def __init__(self, side: Side, recording: Recording) -> None:
        super().__init__(side)
        self._recording = recording
        self._traces = {job.index: trace for job, trace in zip(recording.jobs, recording.traces, strict=True)}

    def setup(self) -> Setup:
        setup = self._recording.setup
        return replace(setup, arguments=hide(setup.arguments), recorded=True)

    def generate(self, jobs: Sequence[Job], spool: Path | None) -> Traces:
        return ((job, self._traces[job.index]) for job in jobs)


@dataclass(frozen=True)
class Recording:
    setup: Setup
    jobs: list[Job]
    traces: list[Trace]
    noise: Noise | None

    def write(self, path: Path) -> None:
        cases, files, secrets = [], [], secrets_of(self.jobs)
        for job, trace in zip(self.jobs, self.traces, strict=True):
            files += [*job.request.files, *(trace.pixels or [])]
            named = replace(job, request=without_secrets(job.request).with_files(lambda f: Path(f).name))
            cases.append(stored_case(named, replace(trace, why=hide(trace.why, secrets))))
        noise = self.noise and asdict(self.noise)
        document = {"format": FORMAT, "setup": asdict(self.setup), "noise": noise, "cases": cases}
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
        jobs = [
            replace(job, request=job.request.with_files(lambda name: in_folder([name], folder)[0]))
            for job in map(read_job, document["cases"])
        ]
        if len({job.index for job in jobs}) != len(jobs):
            raise Damaged("two cases have one index")
        traces = [read_trace(case["trace"], folder) for case in document["cases"]]
        setup = TypeAdapter(Setup).validate_python(document["setup"])
        noise = document["noise"] and TypeAdapter(Noise).validate_python(document["noise"])
        return cls(setup, jobs, traces, noise)
