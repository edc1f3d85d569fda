"""What reading a worker's answer does to the test's own process."""

import base64
import os
import sys

from harness.runtime.worker import pickles

ON_IMPORT = """
import os
os.environ.update(ADDED_BY_IMPORT="1", CHANGED_BY_IMPORT="after")
del os.environ["REMOVED_BY_IMPORT"]
class Config: pass
"""


def test_an_import_that_an_answer_causes_leaves_the_environment_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "sets_variables.py").write_text(ON_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CHANGED_BY_IMPORT", "before")
    monkeypatch.setenv("REMOVED_BY_IMPORT", "before")
    before = dict(os.environ)
    answer = pickles.loads_answer(base64.b64encode(b"csets_variables\nConfig\n.").decode())
    assert answer is sys.modules.pop("sets_variables").Config
    assert dict(os.environ) == before
