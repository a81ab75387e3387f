"""Retention deletes only what its folder owns and nothing needs."""

import numpy as np
import pytest

from optaxext.checkpoint import Checkpointer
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


@pytest.mark.parametrize(("keep", "kept"), [(3, [10, 11, 12, 13, 20, 30]), (1, [10, 13, 20, 30])])
def test_the_step_that_a_run_went_back_to_stays(tmp_path, keep, kept):
    for step in (10, 20, 30):
        saved(tmp_path, step, step)
    checkpointer = Checkpointer(tmp_path, save_interval=1, max_checkpoints=keep)
    checkpointer.restore(0, step=10)
    with pytest.warns(UserWarning, match="later steps, up to 30.*Delete or rename"):
        assert all(checkpointer.save(step, step) for step in (11, 12, 13))
    assert checkpointer.steps() == kept


@pytest.mark.parametrize("name", ["best", "kept/best"])
def test_a_renamed_incremental_step_keeps_its_arrays(tmp_path, name):
    saved(tmp_path, tree_at(1), 1, incremental=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / "step_1").rename(tmp_path / name)
    checkpointer = saved(tmp_path, tree_at(2), 2, incremental=True, max_checkpoints=1)
    (tmp_path / name).rename(tmp_path / "step_1")
    assert_identical(checkpointer.restore(tree_at(0), step=1), tree_at(1))
