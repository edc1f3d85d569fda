"""The pytest plugin's hooks and fixtures. Every pytest run loads this, so it imports next to nothing."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import InputError
from harness.core.options import FLAGS, given_options
from harness.pytest_plugin import placement
from harness.vllm_compat.pytest_run import STRICT_VARIABLE, pytest_options

if TYPE_CHECKING:
    from harness.cases.assets import AudioTestAssets, ImageTestAssets, VideoTestAssets
    from harness.pytest_plugin.fixture import Parity
    from harness.vllm_compat.hf import HfRunner
    from harness.vllm_compat.vllm import VllmRunner

ENGINE_FIXTURES = {"parity", "hf_runner", "vllm_runner"}
PLACE_VARIABLE = "VLLM_PARITY_PLACE"
SURVEY = "survey: every architecture that both engines have, on a tiny checkpoint"
OPTIONS = pytest.StashKey[dict[str, Any]]()
RESULTS = pytest.StashKey[list[str]]()
NAMING_OURS = pytest.StashKey[bool]()
OWN_OPTIONS = {
    "record": ("DIR", "Record baselines into DIR. --parity-reference=DIR checks against them."),
    "shard": ("I/N", "Run the Ith of N shares of the tests, split by model. I counts from 1."),
    "strict": (None, "Also give the full check to whatever a vllm_runner generates greedily."),
    "variants": (None, "With -m survey: also check each config's variants."),
    "json": ("FILE", "Save all results of the run as JSON."),
    "html": ("FILE", "Save one HTML report of the run."),
}
"""Those that the command lacks, each with the name of its value, or None for a switch, and its help."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vllm-parity").addoption
    for field, flag in FLAGS.items():
        value: dict[str, Any] = {"action": "append" if flag.repeatable else "store", "metavar": flag.metavar}
        kind = {**value, "type": flag.kind} if flag.metavar else {"action": "store_true"}
        add(f"--parity-{flag.name}", dest=f"parity_{field}", help=flag.help, **kind)
    for name, (metavar, text) in OWN_OPTIONS.items():
        kind = {"metavar": metavar} if metavar else {"action": "store_true"}
        add(f"--parity-{name}", help=text, **kind)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """CUDA reads its list of GPUs once, so a worker takes its own before any conftest or test is imported."""
    if place := os.environ.pop(PLACE_VARIABLE, None):
        early_config.stash[placement.PLACE] = place
        if _asks_for_survey(early_config) or placement.mentions(early_config, ENGINE_FIXTURES):
            placement.take_share(early_config)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Under a plain -n, have xdist keep groups together. It shares out other tests as it would have."""
    option = config.option
    if getattr(option, "numprocesses", None) and option.dist == "no" and not option.distload:
        option.dist = "loadgroup"
    return (yield)


def _asks_for_survey(config: pytest.Config) -> bool:
    """Not in a project that has a marker of that name for tests of its own."""
    is_theirs = any(re.match(r"survey\b", line) and line != SURVEY for line in config.getini("markers"))
    return not is_theirs and bool(re.match(r"survey\b", config.known_args_namespace.markexpr or ""))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Given as a path, the survey's file would bring in each conftest.py of the folders above it."""
    report = yield
    if isinstance(collector, pytest.Session) and _asks_for_survey(collector.config):
        path = Path(__file__).with_name("survey_tests.py")
        report.result.append(pytest.Module.from_parent(collector, path=path, nodeid=path.name))
    return report


def pytest_configure(config: pytest.Config) -> None:
    try:
        if _asks_for_survey(config):
            from harness.known.files import read_known

            config.addinivalue_line("markers", SURVEY)
            read_known(config.getoption("parity_known"))
        config.stash[OPTIONS] = _checked_options(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    config.addinivalue_line("markers", "core_model: a model that every run of CI checks on real engines")
    _tell_runners(config)
    if config.stash[OPTIONS].get("keep_warm"):
        from harness.runtime.pool import shared_pool

        stack = ExitStack()
        stack.enter_context(shared_pool().keeping_warm(True))
        config.add_cleanup(stack.close)
    if hasattr(config, "workerinput"):
        config.option.loadgroup |= config.workerinput.get("parity_groups", False)
    else:
        from harness.pytest_plugin.summary import Summary

        config.pluginmanager.register(Summary(config), "vllm-parity-summary")


def _checked_options(config: pytest.Config) -> dict[str, Any]:
    values = {field: config.getoption(f"parity_{field}") for field in FLAGS}
    files = {name: config.getoption(f"parity_{name}") for name in ("json", "html")}
    if all(value is None or value is False for value in [*values.values(), *files.values()]):
        return {}
    from harness.pytest_plugin.fixture import validate
    from harness.report.saving import retire

    files = {} if hasattr(config, "workerinput") else files
    for path in filter(None, files.values()):
        retire(Path(path), values["known"])
    validate(options := given_options(values), files)
    return options


def _tell_runners(config: pytest.Config) -> None:
    """Not through a fixture, since a conftest may have its own that gives our classes, as vLLM's does."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    # This run may have been started by a test of another.
    patch.delenv(STRICT_VARIABLE, raising=False)
    for name in list(pytest_options):
        patch.delitem(pytest_options, name)
    for name, value in config.stash[OPTIONS].items():
        patch.setitem(pytest_options, name, value)
    if config.getoption("parity_strict"):
        from harness.pytest_plugin.strict import Strict

        config.pluginmanager.register(Strict(patch, RESULTS), "vllm-parity-strict")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: list[Any]) -> None:
    for spec, place in zip(specs, placement.places(specs), strict=True):
        spec.env[PLACE_VARIABLE] = place


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["parity_groups"] = node.config.getoption("dist") == "loadgroup"


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """The next hook is not told whose id it makes, and tests that do not use us keep theirs."""
    metafunc.config.stash[NAMING_OURS] = bool(ENGINE_FIXTURES & set(metafunc.fixturenames))


@pytest.hookimpl(trylast=True)
def pytest_make_parametrize_id(config: pytest.Config, val: object, argname: str) -> str | None:
    is_swept = config.stash.get(NAMING_OURS, False) and argname == placement.SWEPT
    return placement.sweep_id(val) if is_swept else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Groups are marked before xdist reads them, and shards are cut after -m and -k have had their say."""
    ours = [item for item in items if ENGINE_FIXTURES & set(getattr(item, "fixturenames", ()))]
    for item in ours:
        item.stash[placement.MODEL] = placement.model_of(item)
    if ours and hasattr(config, "workerinput"):
        placement.take_share(config)
        placement.mark_groups(ours)
    yield
    if shard := config.getoption("parity_shard"):
        placement.keep_shard(config, items, shard)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Results ride on the report as JSON, which is how they reach the controller from any xdist worker."""
    report = yield
    if item.stash.get(RESULTS, None):
        report.parity_results = item.stash[RESULTS][:]
        item.stash[RESULTS].clear()
        _shorten_crash_line(report, item.config)
    return report


def _shorten_crash_line(report: Any, config: pytest.Config) -> None:
    """In CI and under -vv, the short summary repeats a failure's whole message. Leave it the first line."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is None or config.getoption("tbstyle", "auto") in ("no", "line"):
        return  # No traceback has shown the rest.
    first = crash.message.partition("\n")[0]
    if any(first.endswith(json.loads(entry)["headline"]) for entry in report.parity_results):
        crash.message = first


@pytest.fixture
def parity(request: pytest.FixtureRequest) -> Parity:
    """`parity.check(model, ...)` raises with the findings unless the engines are equivalent."""
    from harness.pytest_plugin.fixture import Parity

    return Parity(request.node, request.config.stash[OPTIONS], request.node.stash.setdefault(RESULTS, []))


@pytest.fixture(scope="session")
def hf_runner() -> type[HfRunner]:
    """Use it as `with hf_runner(model) as hf_model:`."""
    from harness.vllm_compat.hf import HfRunner

    return HfRunner


@pytest.fixture(scope="session")
def vllm_runner() -> type[VllmRunner]:
    """Use it as `with vllm_runner(model) as vllm_model:`."""
    from harness.vllm_compat.vllm import VllmRunner

    return VllmRunner


@pytest.fixture(scope="session")
def image_assets() -> ImageTestAssets:
    """stop_sign, then cherry_blossom."""
    from harness.cases.assets import IMAGE_ASSETS

    return IMAGE_ASSETS


@pytest.fixture(scope="session")
def video_assets() -> VideoTestAssets:
    """baby_reading."""
    from harness.cases.assets import VIDEO_ASSETS

    return VIDEO_ASSETS


@pytest.fixture(scope="session")
def audio_assets() -> AudioTestAssets:
    """mary_had_lamb, then winning_call."""
    from harness.cases.assets import AUDIO_ASSETS

    return AUDIO_ASSETS


@pytest.fixture
def example_prompts() -> list[str]:
    """Eight beginnings of texts, for a model to go on with."""
    from harness.cases.assets import EXAMPLE_PROMPTS

    return list(EXAMPLE_PROMPTS)
