"""A process under a keeper, with no engine in it."""

import subprocess
import sys
from pathlib import Path

import psutil
from commands import all_gone, wait_for

from harness.runtime.environments import Environment
from harness.runtime.kept import Kept

OWNER = """
import sys, time
from pathlib import Path
from harness.runtime.environments import Environment
from harness.runtime.kept import Kept
kept = Kept("test", Environment(Path(sys.executable)), {}, "subprocess:run", args=["sleep", "600"])
time.sleep(600)
"""


def test_it_ends_with_all_that_it_started_when_its_owner_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER]) as owner:
        try:
            wait_for(lambda: "sleep" in [c.name() for c in psutil.Process(owner.pid).children(True)], 60)
            started = psutil.Process(owner.pid).children(True)
        finally:
            owner.kill()
    wait_for(lambda: all_gone(started), 20)
    assert len(started) == 3


def test_it_gets_its_variables_and_its_output_is_logged():
    environment, command = Environment(Path(sys.executable)), ["printenv", "GIVEN", "VLLM_NO_USAGE_STATS"]
    kept = Kept(
        "test", environment, {"GIVEN": "yes", "VLLM_NO_USAGE_STATS": "0"}, "subprocess:run", args=command
    )
    wait_for(lambda: not kept.alive, 60)
    kept.close()
    assert kept.log.read_text().split() == ["yes", "1"]
