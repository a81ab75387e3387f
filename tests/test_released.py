"""What was written against release 2a3bd98, or stored by it, still works."""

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
from tests.data import record_release

RELEASE = pathlib.Path(__file__).parent / "data" / "release_2a3bd98"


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
def test_a_stored_run_goes_on_as_it_would_have(restore, tmp_path):
    run = restore(shutil.copytree(RELEASE, tmp_path / "copy"), record_release.fresh_run())
    expected = json.loads((RELEASE / "next_steps.json").read_text())
    for ours, theirs in zip(record_release.next_steps(jax.device_get(run)), expected, strict=True):
        for name, value in theirs.items():
            np.testing.assert_allclose(ours[name], value, rtol=1e-5, atol=1e-7, err_msg=name)


def test_every_released_call_still_binds_with_the_same_defaults():
    current = record_release.signatures()
    for name, released in json.loads((RELEASE / "signatures.json").read_text()).items():
        assert name in current
        now = {own[0]: own for own in current[name]}
        positional = [own[0] for own in released if own[1].startswith("POSITIONAL")]
        assert list(now)[: len(positional)] == positional, name
        for argument, kind, default in released:
            assert now[argument][1] == kind, name
            assert default in ("required", now[argument][2]), name
        added = [
            own for own in current[name] if own[0] not in [old[0] for old in released] and not own[1].startswith("VAR_")
        ]
        assert [own for own in added if own[2] == "required"] == [], name
