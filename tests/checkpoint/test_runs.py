"""With default settings no work is lost: to a NaN, to another run in the folder, or to a rollback."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optaxext.checkpoint import Checkpointer
from tests.checkpoint.kill_saves import leftovers
from tests.checkpoint.tools import files_in


def tree(value):
    return {"frozen": np.arange(3.0), "w": np.full(3, value, np.float32)}


def run(folder, values, *, start=None, **options):
    """One job, which saves `{step: value}`, after restoring the step `start`."""
    with Checkpointer(folder, **options) as checkpointer:
        if start is not None:
            checkpointer.restore(tree(0), step=start)
        assert all(checkpointer.save(step, tree(value)) for step, value in values.items())


def held(folder):
    reader = Checkpointer(folder)
    return {step: reader.restore(tree(0), step=step)["w"][0] for step in reader.steps()}


def resumed(folder):
    return Checkpointer(folder).restore(tree(0))["w"][0]


def test_any_step_is_stored(tmp_path):
    assert Checkpointer(tmp_path).latest_step() is None
    run(tmp_path, {750: 1, 751: 2})
    assert held(tmp_path) == {750: 1, 751: 2}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_run_that_diverges_keeps_its_last_sound_step_through_later_jobs(tmp_path, caplog, bad, incremental):
    run(tmp_path, {step: 1 if step < 3500 else bad for step in range(1000, 9001, 1000)}, incremental=incremental)
    assert list(held(tmp_path)) == [3000, 5000, 6000, 7000, 8000, 9000]
    run(tmp_path, {10_000: bad}, start=9000, max_checkpoints=1, incremental=incremental)
    assert list(held(tmp_path)) == [3000, 10_000]
    resumed(tmp_path)
    assert ("step=[3000]" in caplog.text) == np.isnan(bad)


LEAVES = {
    "python": float,
    "scalar": jnp.float32,
    "bfloat16": lambda value: jnp.array([0, value], jnp.bfloat16),
    "complex": lambda value: np.array([complex(0, value)]),
    "long": lambda value: np.r_[np.zeros(2**18), value],
    "mask": lambda value: np.array([-np.inf, value]),
}


@pytest.mark.parametrize("kind", LEAVES)
def test_a_nan_counts_in_any_leaf_and_beside_values_that_were_never_finite(tmp_path, kind):
    with Checkpointer(tmp_path, max_checkpoints=1) as checkpointer:
        for step, value in enumerate([1, 2, np.nan, np.nan]):
            checkpointer.save(step, {"leaf": LEAVES[kind](value), "best": np.inf, "history": np.full(2, np.nan)})
    assert checkpointer.steps() == [1, 3]


def test_a_nan_never_replaces_a_sound_step_of_the_same_number(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, tree(5))
        checkpointer.save(1, tree(np.nan), force=True)
    assert held(tmp_path / "set_aside_1") == {1: 5}


def test_unchecked_steps_of_an_earlier_version_outlast_a_run_that_is_nan(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "checkpoint_v1", tmp_path / "run")
    with Checkpointer(folder, max_checkpoints=1) as checkpointer:
        checkpointer.restore({}, extra="skip")
        checkpointer.save(4, tree(np.nan))
        assert checkpointer.steps() == [1, 2, 3, 4]
        checkpointer.save(5, tree(1))
        assert checkpointer.steps() == [5]


@pytest.mark.parametrize("theirs", [5, 25, 9000])
def test_a_new_run_keeps_another_runs_step_and_resumes_as_itself(tmp_path, theirs):
    run(tmp_path, {theirs: -1})
    run(tmp_path, {10: 1, 20: 2, 30: 3}, max_checkpoints=1)
    assert held(tmp_path) == {theirs: -1, 30: 3}
    assert (Checkpointer(tmp_path).latest_step(), resumed(tmp_path)) == (30, 3)
    run(tmp_path, {10_000: 4}, start=30, max_checkpoints=1)
    assert held(tmp_path) == {theirs: -1, 10_000: 4}


def test_another_runs_steps_of_the_same_numbers_are_set_aside(tmp_path):
    run(tmp_path, {1: -1, 2: -2, 3: -3})
    run(tmp_path, {1: 1, 2: 2})
    assert held(tmp_path) == {1: 1, 2: 2, 3: -3}
    assert held(tmp_path / "set_aside_1") == {1: -1, 2: -2}
    assert resumed(tmp_path) == 2


def test_a_loop_that_starts_again_with_the_same_checkpointer_is_a_new_run(tmp_path):
    with Checkpointer(tmp_path, max_checkpoints=1) as checkpointer:
        for step, value in [(10, -1), (20, -2), (15, 1)]:
            checkpointer.save(step, tree(value))
        checkpointer.wait()
        assert resumed(tmp_path) == 1
        checkpointer.save(30, tree(2))
    assert held(tmp_path) == {20: -2, 30: 2}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("steps", [[2000], [2000, 3000], [1500], [4000], [1000, 2000]])
def test_after_a_rollback_the_new_steps_are_the_run(tmp_path, steps, incremental):
    run(tmp_path, {1000: 1, 2000: -2, 3000: -3}, incremental=incremental)
    run(tmp_path, {step: step for step in steps}, start=1000, incremental=incremental)
    assert held(tmp_path) == {1000: 1} | {step: step for step in steps}
    assert resumed(tmp_path) == steps[-1]
    moved = shutil.move(tmp_path / "set_aside_1", tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert held(moved) == {2000: -2, 3000: -3}
    run(tmp_path, {5000: 5}, start=steps[-1], max_checkpoints=1, incremental=incremental)
    assert held(tmp_path) == {5000: 5}
    assert not leftovers(str(tmp_path))


def test_reading_an_old_step_in_mid_run_is_no_rollback_but_going_on_from_it_is(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, tree(step))
            checkpointer.restore(tree(0), step=1)
        assert held(tmp_path) == {1: 1, 2: 2, 3: 3}
        checkpointer.save(3, tree(30))
    assert held(tmp_path) == {1: 1, 3: 30}
    assert held(tmp_path / "set_aside_1") == {2: 2, 3: 3}


def test_pinned_and_linked_steps_outlast_a_rollback(tmp_path):
    run(tmp_path, {1: 1, 2: -2, 3: -3})
    Checkpointer(tmp_path).pin(3)
    (tmp_path / "best").symlink_to("step_2")
    run(tmp_path, {2: 2}, start=1)
    assert (held(tmp_path), resumed(tmp_path)) == ({1: 1, 2: 2, 3: -3}, 2)
    assert (tmp_path / "best").resolve() == tmp_path / "set_aside_1" / "step_2"
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(3, tree(3), force=True)
    assert held(tmp_path / "set_aside_1") == {2: -2, 3: -3}


@pytest.mark.parametrize("damaged", ["optaxext.json", "manifest.ocdbt"])
def test_a_run_goes_on_past_a_damaged_step_and_keeps_what_is_left_of_it(tmp_path, damaged):
    run(tmp_path, {1: 1, 2: -2})
    file = next((tmp_path / "step_2").rglob(damaged))
    data = file.read_bytes()
    file.write_bytes(data[:20])
    with pytest.raises(ValueError, match="damaged"):
        resumed(tmp_path)
    run(tmp_path, {2: 2}, start=1)
    assert resumed(tmp_path) == 2
    next((tmp_path / "set_aside_1").rglob(damaged)).write_bytes(data)
    assert held(tmp_path / "set_aside_1") == {2: -2}


def test_a_step_is_set_aside_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    run(tmp_path, {1: 1, 2: -2})
    run(tmp_path, {2: 2}, start=1)
    assert held(tmp_path / "set_aside_1") == {2: -2}


def test_saving_less_under_a_restored_steps_number_keeps_the_whole_step(tmp_path):
    run(tmp_path, {1: 1})
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, checkpointer.restore({"w": tree(0)["w"]}, extra="skip"))
    assert held(tmp_path / "set_aside_1") == {1: 1}


JOBS = st.lists(
    st.tuples(st.none() | st.integers(0, 9), st.lists(st.integers(1, 3), min_size=1, max_size=3)), max_size=5
)


@settings(max_examples=8)
@given(JOBS)
def test_with_no_limit_no_version_is_ever_lost_and_the_last_one_resumes(tmp_path_factory, jobs):
    folder, versions = tmp_path_factory.mktemp("run"), []
    for choice, strides in jobs:
        steps = Checkpointer(folder).steps()
        start = steps[choice % len(steps)] if steps and choice is not None else None
        values = {int(step): len(versions) + n for n, step in enumerate((start or 0) + np.cumsum(strides))}
        run(folder, values, start=start, max_checkpoints=None)
        versions += values.values()
        assert resumed(folder) == versions[-1]
    folders = {file.parent.parent for file in files_in(folder) if file.name == "optaxext.json"}
    assert sorted(value for own in folders for value in held(own).values()) == versions
