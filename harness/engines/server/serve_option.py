"""What `--serve` makes of a check's options, so that the reference is set up as the server is."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.errors import InputError
from harness.core.options import Options
from harness.core.system.files import write_atomic
from harness.engines.base import Capability, Engine
from harness.engines.local.engine import LocalEngine
from harness.engines.server.deployment import Deployment, read_deployment

if TYPE_CHECKING:
    from harness.engines.server.started import StartedEngine

FOR_THE_PLAN = ("hf_overrides", "tokenizer", "media_io_kwargs", "enable_tower_connector_lora")
"""Those of a server's arguments that say which cases it needs."""


def deployment_of(options: Options) -> Deployment:
    """With what the check's own options add to the server's."""
    assert options.serve
    added: dict[str, Any] = {**options.engine_args, **options.candidate_args}
    added |= {"dtype": options.dtype} if options.dtype != "auto" else {}
    return read_deployment(options.serve, added)


def as_deployed(options: Options, vllm: Engine, folder: Path, notes: list[str]) -> tuple[Options, Engine]:
    """`vllm` is the one whose server is started."""
    from harness.engines.server.started import StartedEngine  # It brings httpx, which is slow to import.

    if not (isinstance(vllm, LocalEngine) and Capability.ENGINE_ARGS in vllm.capabilities):
        raise InputError("--serve starts the candidate. Leave out --candidate, or give it as vllm@VERSION.")
    deployment = deployment_of(options)
    return _told(options, deployment, folder, notes), StartedEngine(deployment, vllm, folder)


def as_local(options: Options, engine: StartedEngine) -> Options:
    """A check of a local vLLM with the arguments of a server that has run."""
    resolved, model = engine.resolved, engine.deployment.model
    told = _told(options, engine.deployment, engine.report.parent, [])
    arguments = {
        k: v for k, v in resolved["engine_args"].items() if k not in ("model", "dtype", "served_model_name")
    }
    return replace(
        told,
        serve=None,
        candidate_model=None if model == told.model else model,
        candidate_args=arguments,
        processor_args=told.processor_args or engine.preset.processor_args or {},
        dtype=resolved["dtype"],
    )


def _told(options: Options, deployment: Deployment, folder: Path, notes: list[str]) -> Options:
    settings, is_same = deployment.settings, options.model in ("", deployment.model)
    if not is_same:
        notes.append(f"The server ran another checkpoint: {deployment.model}.")
    template = settings.get("chat_template")
    if isinstance(template, str) and "{" in template:
        write_atomic(folder / "template.jinja", template.encode())
        template = folder / "template.jinja"
    if template and options.chat_template:
        raise InputError("The server has a chat template of its own. Leave out that, or --chat-template.")
    if template and not options.raw_prompts:
        notes.append("Both sides used the server's own chat template, and not the checkpoint's.")
    own_args = settings.get("default_chat_template_kwargs") or {}
    told = replace(
        options,
        model=options.model or deployment.model,
        revision=options.revision
        or (str(settings["revision"]) if is_same and "revision" in settings else None),
        adapters=options.adapters or deployment.adapters,
        trust_remote_code=options.trust_remote_code
        or (is_same and settings.get("trust_remote_code") is True),
        candidate_args={**{k: settings[k] for k in FOR_THE_PLAN if k in settings}, **options.candidate_args},
    )
    if not options.raw_prompts and (template or own_args):
        template_args = {**own_args, **options.template_args}
        return replace(told, chat_template=options.chat_template or template, template_args=template_args)
    return told
