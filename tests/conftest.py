import gc
import os
import shutil
from collections import Counter

import pytest

from benchmarks.models import model_path
from harness.core.system.files import cache_folder

gc.set_threshold(50_000)  # As the command does: by default, collecting slows the large imports.

MARKED_BY_FIXTURE = {"engine": {"models", "parity", "hf_runner", "vllm_runner"}, "browser": {"browser"}}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for marker, fixtures in MARKED_BY_FIXTURE.items():
            if fixtures & set(item.fixturenames):
                item.add_marker(marker)
    yield  # `-m` selects here.
    # Slow files go first, so that quick ones fill the end and no worker waits long for the other.
    slow = Counter(item.path for item in items if item.get_closest_marker("engine"))
    items.sort(key=lambda item: -slow[item.path])


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Start with no reference results, but keep the environments, which take minutes to build."""
    if os.environ.get("VLLM_PARITY_CACHE"):
        yield
        return
    folder, environments = tmp_path_factory.mktemp("cache"), cache_folder() / "environments"
    environments.mkdir(parents=True, exist_ok=True)
    (folder / "environments").symlink_to(environments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_PARITY_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def find_model(models):
    """From a name in benchmarks/models.py to what a check takes."""
    return lambda name: model_path(name, models)


@pytest.fixture(scope="session")
def llama(find_model):
    return find_model("tiny llama")


@pytest.fixture(scope="session")
def llava(find_model):
    return find_model("tiny llava")


@pytest.fixture
def broken(tmp_path):
    """Gives a copy of a checkpoint with an edit from benchmarks/edits.py."""

    def copy(model, edit):
        folder = shutil.copytree(model, tmp_path / "broken")
        edit(folder)
        return folder

    return copy
