"""Which steps are saved and kept, and what is left on the disk."""

import os
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optaxext.checkpoint import Checkpointer, _integrity
from tests.checkpoint.tools import assert_identical, bytes_in, files_in, saved

BACKBONE = np.random.default_rng(0).random(2**16, np.float32)


def tree_at(step):
    return {"backbone": BACKBONE, "head": np.random.default_rng(step).random(2**14, np.float32)}


def test_due_and_forced_steps_are_saved_and_the_highest_are_kept(tmp_path):
    with Checkpointer(tmp_path, save_interval=5, max_checkpoints=3) as checkpointer:
        assert checkpointer.steps() == []
        assert [step for step in range(13) if checkpointer.save(jnp.int32(step), {"step": step})] == [0, 5, 10]
        assert checkpointer.save(101, {"step": 101}, force=True)
        assert checkpointer.steps() == [5, 10, 101]
        assert checkpointer.restore({"step": 0}) == {"step": 101}
        assert checkpointer.restore({"step": 0}, step=5) == {"step": 5}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_10", "step_101", "step_5"]


def test_a_run_replaces_the_step_at_which_it_stands_and_force_any_other(tmp_path):
    checkpointer = saved(tmp_path, tree_at(0))
    size = bytes_in(tmp_path)
    checkpointer.restore(tree_at(9))
    for version in (1, 2):
        assert checkpointer.save(0, tree_at(version))
        assert_identical(checkpointer.restore(tree_at(9)), tree_at(version))
    with Checkpointer(tmp_path) as other:
        assert other.save(0, tree_at(3), force=True)
    assert_identical(other.restore(tree_at(9)), tree_at(3))
    assert bytes_in(tmp_path) < 1.1 * size


def test_an_earlier_step_neither_vanishes_nor_evicts_a_later_one(tmp_path):
    checkpointer = saved(tmp_path, 1, step=9000, max_checkpoints=1)
    checkpointer.save(0, 2)
    assert checkpointer.steps() == [0, 9000]


def test_save_returns_before_the_step_is_finished_and_no_other_writer_sweeps_it(tmp_path, monkeypatch):
    written, release, checksums = threading.Event(), threading.Event(), _integrity.checksums

    def held(store):
        written.set()
        release.wait(60)
        return checksums(store)

    monkeypatch.setattr(_integrity, "checksums", held)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(0, tree_at(0))
        written.wait(60)
        steps = saved(tmp_path, "no arrays", step=1).steps()
        release.set()
    assert steps == [1]
    assert_identical(checkpointer.restore(tree_at(9), step=0), tree_at(0))


def test_compression_can_be_turned_off(tmp_path):
    tree = np.arange(2**16, dtype=np.int32) % 7
    for compress in (True, False):
        saved(tmp_path / str(compress), tree, compress=compress)
    assert bytes_in(tmp_path / "True") < tree.nbytes / 10 < tree.nbytes < bytes_in(tmp_path / "False")


def test_an_unchanged_leaf_is_stored_once_and_outlives_the_step_that_wrote_it(tmp_path):
    options = {"incremental": True, "max_checkpoints": 2, "compress": False}
    for step in range(4):
        checkpointer = saved(tmp_path, tree_at(step), step, **options)
    needed = BACKBONE.nbytes + 2 * tree_at(0)["head"].nbytes
    assert needed < bytes_in(tmp_path) < needed + 20_000
    for step in (2, 3):
        assert_identical(checkpointer.restore(jax.tree.map(np.zeros_like, tree_at(0)), step=step), tree_at(step))
    assert_identical(saved(tmp_path, 0, 4, max_checkpoints=2).restore(tree_at(0), step=3), tree_at(3))
    saved(tmp_path, 0, 5, max_checkpoints=2)
    assert bytes_in(tmp_path) < 1000


def test_incremental_saves_notice_one_changed_bit_and_a_changed_shape(tmp_path):
    zeros = np.zeros(6, np.float32)
    saved(tmp_path, [zeros] * 3, incremental=True)
    tree = [np.float32([0, 0, 0, 0, 0, -0.0]), zeros.reshape(2, 3), zeros.view(np.int32)]
    assert_identical(saved(tmp_path, tree, 1, incremental=True).restore(jax.tree.map(np.ones_like, tree)), tree)


def test_foreign_files_are_never_deleted(tmp_path):
    foreign = [tmp_path / name for name in ("notes", "step_0/notes", "step_77/a1", "shared/arrays-mine/a0", "5/data")]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for step in range(2):
        checkpointer = saved(tmp_path, tree_at(step), step, max_checkpoints=1)
    assert checkpointer.steps() == [1]
    assert set(foreign) <= set(files_in(tmp_path))


def test_a_folder_can_be_moved_and_a_plain_step_copied_alone(tmp_path):
    saved(tmp_path / "run", tree_at(0), 0, incremental=True)
    saved(tmp_path / "run", tree_at(1), 1)
    shutil.move(tmp_path / "run" / "step_1", tmp_path / "step_1")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert_identical(Checkpointer(tmp_path).restore(tree_at(9)), tree_at(1))
    assert_identical(Checkpointer(tmp_path / "moved").restore(tree_at(9)), tree_at(0))


def test_relative_and_home_paths_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    checkpointer = Checkpointer("a run/é [1] 100%#?")
    monkeypatch.chdir(tmp_path.parent)
    checkpointer.save(0, tree_at(0))
    checkpointer.close()
    assert_identical(Checkpointer("~/a run/é [1] 100%#?").restore(tree_at(9)), tree_at(0))


def test_a_step_that_does_not_exist_is_an_error_and_reading_makes_no_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        Checkpointer(tmp_path / "typo").restore(0)
    assert not (tmp_path / "typo").exists()
    with pytest.raises(ValueError, match=r"step must be one of \[0\].* got 3"):
        saved(tmp_path, 0).restore(0, step=3)


@pytest.mark.parametrize("layout", ["_METADATA", "100/_CHECKPOINT_METADATA", "checkpoint_7/default/_METADATA"])
def test_a_folder_of_plain_orbax_checkpoints_is_not_silently_empty(tmp_path, layout):
    (tmp_path / layout).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / layout).write_text("{}")
    with pytest.raises(ValueError, match="from_optax"):
        Checkpointer(tmp_path).steps()
    with pytest.raises(FileNotFoundError, match="from_optax"):
        Checkpointer(tmp_path).restore(0)


def test_a_steps_own_folder_and_an_incremental_step_copied_alone_get_the_remedy(tmp_path):
    saved(tmp_path / "run", tree_at(0), incremental=True)
    with pytest.raises(FileNotFoundError, match=f"Pass its parent, {tmp_path / 'run'}"):
        Checkpointer(tmp_path / "run" / "step_0").restore(tree_at(9))
    shutil.copytree(tmp_path / "run" / "step_0", tmp_path / "copy" / "step_0")
    with pytest.raises(ValueError, match="copy shared/"):
        Checkpointer(tmp_path / "copy").restore(tree_at(9))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("save_interval", 0),
        ("save_interval", 1.5),
        ("max_checkpoints", 0),
        ("compress", "false"),
        ("incremental", None),
        ("directory", None),
        ("directory", ""),
        ("directory", "scheme://bucket"),
        ("directory", __file__),
        pytest.param("directory", "a\\b", marks=pytest.mark.skipif(os.name != "posix", reason="a separator there")),
    ],
)
def test_bad_settings_are_refused(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        Checkpointer(**{"directory": tmp_path, name: value})


def test_bad_arguments_are_refused(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    for step in (-1, 0.5, "3", True, {"params": 1}):
        with pytest.raises(ValueError, match="step must"):
            checkpointer.save(step, 0)
    for name in ("missing", "extra", "hyperparams", "schedules"):
        with pytest.raises(ValueError, match=f"{name} must"):
            checkpointer.restore(0, **{name: "ignore"})
