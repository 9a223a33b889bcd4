import json
import sys

import pytest

from ..helpers import metrics, weights
from .conftest import run, torchrun, two_ranks


@pytest.mark.stack
@two_ranks
def test_all_ranks_stop_together_and_resume_exactly_even_with_fewer_tasks_than_ranks(runs, tmp_path):
    settings = ["steps=3", "eval.every=2", "eval.limit=2", "rollout.tasks=1", "optim.minibatch=4"]
    run([*torchrun(), "tests/stack/stop_worker.py", str(tmp_path), *runs.arguments("unused", *settings)], timeout=200)
    left = json.loads((tmp_path / "left.json").read_text())
    assert left == {"scoring": ["000001"], "update": ["000002"], "validation": ["000002"]}
    for place in left:
        assert weights(tmp_path / place).equal(weights(tmp_path / "whole"))
        assert metrics(tmp_path / place) == metrics(tmp_path / "whole")


SLOW_THREADS = """
import os
from opid import ranks

ranks.gather(0)
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, [min(os.sched_getaffinity(0))])
    if thread != os.getpid():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
ranks.gather(1)
"""


@pytest.mark.stack
@two_ranks
def test_a_finished_job_exits_cleanly_however_late_its_threads_run():
    run([*torchrun(2, "--no-python"), sys.executable, "-c", SLOW_THREADS])
