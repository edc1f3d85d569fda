"""`--rollouts`: stored token ids and logprobs against Transformers.

It has the three steps of any check. But a file may hold millions of tokens, so its plan holds no jobs, and
its evidence is running figures with a few rollouts kept whole.
"""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from harness.checking.execute import CHANGED, Executor
from harness.checking.rollouts.execute import gather
from harness.checking.rollouts.judge import judge_rollouts
from harness.checking.rollouts.plan import plan_rollouts
from harness.checkpoints.stamps import argument_stamps, first_change
from harness.core.errors import EngineError
from harness.core.options import Options
from harness.core.result import Result
from harness.runtime.scratch import spool


class RolloutsCutShort(KeyboardInterrupt):
    """Ctrl-C, with the figures of the rollouts that had been scored."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def check_rollouts(options: Options, stack: ExitStack) -> Result:
    file = argument_stamps([str(path := Path(options.rollouts or "").expanduser())])  # It is read twice.
    plan, executor = plan_rollouts(options, stack.enter_context(spool())), Executor(stack)
    evidence = gather(plan, executor)
    if change := CHANGED.format(path) if first_change(file) else executor.changed_input():
        raise EngineError(change)
    result = judge_rollouts(evidence)
    if evidence.interrupted:
        raise RolloutsCutShort(result)
    return result
