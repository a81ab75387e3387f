"""Two processes on loopback train and save; one resumes."""

import json
import socket

import jax
import pytest

from optaxext.checkpoint import Checkpointer
from tests.checkpoint.distributed_run import LAST_STEP, SAVED_STEP, host_values, start, train
from tests.checkpoint.tools import assert_identical, finish, python
from tests.helpers import assert_close


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.lenient
def test_a_run_saved_by_two_processes_resumes_in_one_to_the_same_result(tmp_path):
    port = free_port()
    outputs = finish(*(python("-m", "tests.checkpoint.distributed_run", tmp_path, port, index) for index in range(2)))
    assert all(f"raised: Step {LAST_STEP + 1} was not saved" in output for output in outputs)

    checkpointer, like = Checkpointer(tmp_path), start(jax.devices()[:1])
    assert checkpointer.steps() == [0, SAVED_STEP, LAST_STEP]
    midway, own = checkpointer.restore([like, host_values(0)], step=SAVED_STEP)
    assert_identical(own, host_values(1))
    assert midway["opt_state"].window.size == 1
    resumed = train(midway, SAVED_STEP, LAST_STEP)
    assert_close(resumed, checkpointer.restore(like), atol=1e-6)
    assert_close(resumed, train(like, 0, LAST_STEP), atol=1e-6)

    def store_of(step, path):
        entries = json.loads((tmp_path / f"step_{step}" / "optaxext.json").read_text())["entries"]
        return next(entry["store"] for entry in entries if entry["key"] == {"path": f"0/params/{path}"})

    assert store_of(0, "frozen") == store_of(SAVED_STEP, "frozen")
    assert store_of(0, "kernel") != store_of(SAVED_STEP, "kernel")
