"""Which of the shipped causes a checkpoint could show."""

import json

import pytest

from harness.cases.edge import edge_cases
from harness.checkpoints.checkpoint import Checkpoint
from harness.families.base import Family
from harness.known.files import read_known
from harness.known.fitting import fitting_causes


def checkpoint(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint("a", folder)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"model_type": "llama", "sliding_window": 512}, []),
        ({"model_type": "cohere2", "sliding_window": 512}, ["cohere2-window"]),
        ({"model_type": "cohere2", "sliding_window": None}, []),
        (
            {"model_type": "x", "text_config": {"model_type": "cohere2", "sliding_window": 9}},
            ["cohere2-window"],
        ),
        ({"model_type": "zamba2"}, ["cpu-mamba2-prefix-caching"]),
        ({}, []),
    ],
)
def test_a_cause_fits_by_type_and_config(tmp_path, config, names):
    assert [name for name, _ in fitting_causes(checkpoint(tmp_path, **config))] == names


def test_the_cases_that_causes_name_are_in_the_edge_suite(tmp_path):
    names = {case.name for case in edge_cases(Family(checkpoint(tmp_path)), {}, tmp_path)}
    assert set() < {name for cause in read_known("default").causes.values() for name in cause.cases} <= names
