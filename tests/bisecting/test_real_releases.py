"""A real change, among the real releases of Transformers."""

import pytest
from commands import run


@pytest.mark.extended
def test_it_finds_the_release_that_gave_mamba2s_norm_its_groups(find_model, tmp_path):
    ends = ["--bad", "hf@5.22.1", "--good", "hf@5.23.0"]
    cases = ["--only", "tides", "--only", "code"]
    code, output = run("bisect", find_model("tiny mamba2"), *ends, *cases, VLLM_PARITY_CACHE=tmp_path)
    assert code == 0, output
    assert "FOUND: the fault is gone in transformers 5.23.0, the release after 5.22.2." in output
    assert "decoder layer 0, mixer, gated_norm" in output
    assert list((tmp_path / "environments").iterdir()) == []
