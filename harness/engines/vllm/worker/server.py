"""Runs `vllm serve` on a loopback port, and says how it understood its arguments."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.system.files import write_atomic
from harness.runtime.worker.log_secrets import keep_out_of_log

TRANSPORT = ("uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
"""These say how clients reach it, as its host and its port do."""


def run(words: list[str], port: int, report: str, settings: dict[str, Any]) -> None:
    """As the `vllm` command does, which not every build of vLLM has."""
    keep_out_of_log({"arguments": settings})
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs, FlexibleArgumentParser
    from vllm.entrypoints.cli.serve import cmd_init

    sys.argv = ["vllm", "serve", *words]
    parser, [command] = FlexibleArgumentParser(prog="vllm"), cmd_init()
    own = command.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args()
    vars(arguments).update(dict.fromkeys(TRANSPORT), host="127.0.0.1", port=port)
    arguments.model = arguments.model_tag or arguments.model
    command.validate(arguments)
    config = AsyncEngineArgs.from_cli_args(arguments).create_model_config()
    engine_args = {}
    for name in (field.name for field in dataclasses.fields(EngineArgs)):
        if (value := getattr(arguments, name, None)) != own.get_default(name):
            with suppress(TypeError):  # vLLM has made an object of it, so it is taken as it was written.
                engine_args[name] = settings.get(name)
                engine_args[name] = json.loads(json.dumps(value))
    facts = {
        "dtype": str(config.dtype).removeprefix("torch."),
        "sampling_defaults": config.get_diff_sampling_param(),
        "engine_args": {name: value for name, value in engine_args.items() if value is not None},
    }
    write_atomic(Path(report), json.dumps(facts).encode())
    command.cmd(arguments)
