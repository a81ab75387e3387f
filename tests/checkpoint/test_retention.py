"""Retention deletes only what its folder owns and nothing needs."""

import os
import shutil
import threading
import time

import numpy as np
import pytest

from optaxext.checkpoint import Checkpointer, _integrity, _leases, _retention, _storage
from tests.checkpoint.kill_saves import leftovers
from tests.checkpoint.tools import assert_identical, files_in, saved


def tree_at(step):
    return {"frozen": np.arange(50.0), "head": np.full(5, step)}


def contents(folder):
    return {path: path.read_bytes() for path in files_in(folder)}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("next_step", [100, 101])
def test_a_linked_step_opens_and_is_never_changed_through_the_link(tmp_path, incremental, next_step):
    saved(tmp_path / "pre", tree_at(100), 100, incremental=incremental)
    before = contents(tmp_path / "pre")
    (tmp_path / "ft").mkdir()
    (tmp_path / "ft" / "step_100").symlink_to(tmp_path / "pre" / "step_100")
    assert_identical(Checkpointer(tmp_path / "ft").restore(tree_at(0)), tree_at(100))
    tuned = saved(tmp_path / "ft", tree_at(7), next_step, max_checkpoints=1, incremental=incremental)
    assert tuned.steps() == [next_step]
    assert_identical(tuned.restore(tree_at(0)), tree_at(7))
    assert contents(tmp_path / "pre") == before


def test_runs_that_share_a_linked_shared_folder_keep_their_steps(tmp_path):
    options = {"max_checkpoints": 1, "incremental": True}
    saved(tmp_path / "pre", tree_at(100), 100, **options)
    before = contents(tmp_path / "pre")
    (tmp_path / "ft").mkdir()
    (tmp_path / "ft" / "shared").symlink_to(tmp_path / "pre" / "shared")
    tuned = saved(tmp_path / "ft", tree_at(1), 1, **options)
    assert contents(tmp_path / "pre") == before
    saved(tmp_path / "pre", np.ones(3), 101, **options)
    assert_identical(tuned.restore(tree_at(0)), tree_at(1))


@pytest.mark.parametrize("name", ["best", "kept/best"])
def test_a_renamed_incremental_step_keeps_its_arrays(tmp_path, name):
    saved(tmp_path, tree_at(1), 1, incremental=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / "step_1").rename(tmp_path / name)
    checkpointer = saved(tmp_path, tree_at(2), 2, incremental=True, max_checkpoints=1)
    (tmp_path / name).rename(tmp_path / "step_1")
    assert_identical(checkpointer.restore(tree_at(0), step=1), tree_at(1))


def test_a_pin_or_a_link_keeps_a_step_beyond_the_limit(tmp_path):
    saved(tmp_path, tree_at(1), 1).pin(1)
    saved(tmp_path, tree_at(2), 2, max_checkpoints=1)
    (tmp_path / "best").symlink_to("step_2")
    for step in (3, 4):
        checkpointer = saved(tmp_path, tree_at(step), step, max_checkpoints=1)
    assert checkpointer.steps() == [1, 2, 4]
    checkpointer.unpin(1)
    assert saved(tmp_path, tree_at(5), 5, max_checkpoints=1).steps() == [2, 5]
    with pytest.raises(ValueError, match="step must be one of"):
        checkpointer.pin(3)


def test_a_copy_of_a_step_does_not_keep_the_original(tmp_path):
    saved(tmp_path, tree_at(1), 1)
    shutil.copytree(tmp_path / "step_1", tmp_path / "best")
    before = contents(tmp_path / "best")
    saved(tmp_path, tree_at(2), 2, max_checkpoints=1, incremental=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "shared", "step_2"]
    assert contents(tmp_path / "best") == before


def before_first_call(monkeypatch, module, name, action):
    usual = getattr(module, name)

    def once(*arguments, **options):
        monkeypatch.setattr(module, name, usual)
        action()
        return usual(*arguments, **options)

    monkeypatch.setattr(module, name, once)


def test_a_step_that_is_being_read_outlasts_its_eviction(tmp_path, monkeypatch):
    reader = saved(tmp_path, tree_at(0))
    before_first_call(monkeypatch, _storage, "read", lambda: saved(tmp_path, 1, 1, max_checkpoints=1))
    assert_identical(reader.restore(tree_at(9)), tree_at(0))
    assert reader.steps() == [1]


def test_a_sweep_spares_a_step_that_is_committed_while_it_looks(tmp_path, monkeypatch):
    reached, release = threading.Event(), threading.Event()
    before_first_call(monkeypatch, _integrity, "checksums", lambda: (reached.set(), release.wait(60)))
    writer = Checkpointer(tmp_path)
    writer.save(0, tree_at(0))
    assert reached.wait(60)
    before_first_call(monkeypatch, _retention, "held_names", lambda: (release.set(), writer.wait()))
    assert_identical(saved(tmp_path, 1, 1).restore(tree_at(9), step=0), tree_at(0))


def test_of_two_jobs_that_save_one_step_the_slower_is_refused_by_name(tmp_path, monkeypatch):
    before_first_call(monkeypatch, _integrity, "checksums", lambda: saved(tmp_path, tree_at(1)))
    with pytest.raises(FileExistsError, match=r"Step 0 was not saved.*another job"), Checkpointer(tmp_path) as slower:
        slower.save(0, tree_at(2))
    assert_identical(slower.restore(tree_at(9)), tree_at(1))
    assert not leftovers(str(tmp_path))


def test_a_job_that_was_taken_for_dead_commits_nothing(tmp_path, monkeypatch):
    def stall():
        os.utime(next(tmp_path.glob("lease-*")), (0, 0))
        saved(tmp_path, 1, 1)

    before_first_call(monkeypatch, _leases.Lease, "require_held", stall)
    with pytest.raises(OSError, match="took it for dead"), Checkpointer(tmp_path) as stalled:
        stalled.save(0, tree_at(0))
    assert stalled.steps() == [1]


def test_a_long_save_renews_its_lease(tmp_path, monkeypatch):
    def take_long():
        os.utime(lease := next(tmp_path.glob("lease-*")), (0, 0))
        deadline = time.monotonic() + 30
        while not lease.stat().st_mtime and time.monotonic() < deadline:
            time.sleep(0.01)
        saved(tmp_path, 1, 1)

    monkeypatch.setattr(_leases, "RENEWAL_SECONDS", 0.05)
    before_first_call(monkeypatch, _integrity, "checksums", take_long)
    assert_identical(saved(tmp_path, tree_at(0)).restore(tree_at(9), step=0), tree_at(0))
