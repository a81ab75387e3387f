"""Two processes on loopback train and save; one resumes. One of two fails."""

import json
import re
import socket

import jax
import pytest

from optaxext.checkpoint import Checkpointer
from tests.checkpoint import emulators
from tests.checkpoint.distributed_run import LAST_STEP, SAVED_STEP, host_values, start, train
from tests.checkpoint.tools import assert_identical, finish, python
from tests.helpers import assert_close


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each of two processes made of each event."""
    folder, port = tmp_path_factory.mktemp("hosts"), free_port()
    with emulators.running("gs") as url, emulators.pointed_at(url):
        outputs = finish(*(python("-m", "tests.checkpoint.failing_hosts", folder, port, index) for index in range(2)))
    return [json.loads(output.partition("reports: ")[2].partition("\n")[0]) for output in outputs]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["plain", "incremental", "bucket"])
def test_each_host_checksums_what_it_wrote_and_no_file_is_read_twice(reports, where):
    first, second = (set(own[where]["checked"]) for own in reports)
    assert not first & second
    assert first | second == set(reports[0][where]["listed"])
    if where == "incremental":
        assert {"a1/2.0", "a1/3.0"} <= second
        assert {"a1/0.0", "a1/1.0"} <= first
    else:
        assert second == {name for name in first | second if name.startswith("ocdbt.process_1/")} != set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ("full_disk", r"process 1 on \S+: .*File too large"),
        ("no_right_to_write", r"process 1 on \S+: .*Permission denied"),
        ("separate_folders", r"process 1 on \S+: it does not see the folder"),
        ("separate_folders_at_restore", "holds no checkpoint"),
        ("other_step", "save step 0, but process 1 is to save step 1"),
        ("other_tree", "process 1 has arrays of other paths"),
        ("silence", r"process 1 on \S+ has not answered"),
    ],
)
def test_one_hosts_failure_reaches_both_with_its_cause(reports, event, cause):
    for own in reports:
        assert re.search(cause, own[event]["error"])
        assert own[event]["seconds"] < 60
        assert own[event]["steps"] == [] or event == "separate_folders_at_restore"


@pytest.mark.slow
@pytest.mark.lenient
def test_a_run_saved_by_two_processes_resumes_in_one_to_the_same_result(tmp_path):
    port = free_port()
    outputs = finish(*(python("-m", "tests.checkpoint.distributed_run", tmp_path, port, index) for index in range(2)))
    assert all(f"raised: Step {LAST_STEP + 1} was not saved" in output for output in outputs)

    assert Checkpointer(tmp_path / "diverged").steps() == [2]
    assert Checkpointer(tmp_path / "diverged" / "set_aside_1").steps() == [3]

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
