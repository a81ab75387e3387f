"""What was written against the releases 2a3bd98 and d8cdbe4, or stored by them, still works."""

import json
import pathlib
import pickle
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optaxext as ox
from tests.data import record_release, record_second_release

FIRST, SECOND = (pathlib.Path(__file__).parent / "data" / f"release_{commit}" for commit in ("2a3bd98", "d8cdbe4"))


def from_checkpointer(folder, like):
    with ox.checkpoint.Checkpointer(folder / "checkpointer") as checkpointer:
        return checkpointer.restore(like)


def from_orbax(folder, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax", like)


def from_flax(folder, like):
    return serialization.from_bytes(like, (folder / "flax.msgpack").read_bytes())


def from_pickle(folder, like):
    return pickle.loads((folder / "run.pickle").read_bytes())


@pytest.mark.lenient
@pytest.mark.parametrize("restore", [from_checkpointer, from_orbax, from_flax, from_pickle])
@pytest.mark.parametrize(
    ("release", "recorder"),
    [
        pytest.param(FIRST, record_release, id="2a3bd98"),
        pytest.param(SECOND, record_second_release, id="d8cdbe4", marks=pytest.mark.slow),
    ],
)
def test_a_stored_run_goes_on_as_it_would_have(release, recorder, restore, tmp_path):
    run = restore(shutil.copytree(release, tmp_path / "copy"), recorder.fresh_run())
    expected = json.loads((release / "next_steps.json").read_text())
    for ours, theirs in zip(recorder.next_steps(jax.device_get(run)), expected, strict=True):
        for name, value in theirs.items():
            np.testing.assert_allclose(ours[name], value, rtol=1e-5, atol=1e-7, err_msg=name)


@pytest.mark.lenient
@pytest.mark.parametrize(("release", "recorder"), [(FIRST, record_release), (SECOND, record_second_release)])
def test_a_fresh_state_has_the_released_structure_and_types(release, recorder):
    stored, fresh = from_pickle(release, None), jax.eval_shape(recorder.fresh_run)
    assert jax.tree.structure(fresh) == jax.tree.structure(stored)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(fresh), jax.tree.leaves(stored), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path


def test_a_pickled_axes_still_opens():
    assert pickle.loads((SECOND / "axes.pickle").read_bytes()) == ox.Axes(rows=1, cols=(2, 3), stack=0)
