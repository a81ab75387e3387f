"""Seeded random sequences of saves, restores, renames, links, pins and kills in two runs, checked against a model."""

import contextlib
import itertools
import os
import random
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from optaxext.checkpoint import Checkpointer, _leases
from optaxext.checkpoint._places import Place
from tests.checkpoint.kill_saves import leftovers
from tests.checkpoint.tools import assert_identical, files_in

CHANGES = ("write", "publish", "make_folder", "delete_file", "delete_folder", "delete_if_empty", "flush")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(changes):
    """From some change of the disk on, none happens, as in a killed process. Its lease then names a dead one."""
    count = itertools.count()

    def mortal(usual):
        def change(*arguments, **options):
            if next(count) >= changes:
                raise Killed
            return usual(*arguments, **options)

        return change

    with (
        mock.patch.multiple(Place, **{name: mortal(getattr(Place, name)) for name in CHANGES}),
        mock.patch.object(_leases, "os", SimpleNamespace(**vars(os) | {"getpid": lambda: 2**22 + 1})),
        contextlib.suppress(Killed, OSError),
    ):
        yield


def tree_of(version):
    return {"frozen": np.arange(9.0), "slow": np.full(3, version // 3), "head": np.full(2, version), "id": version}


class Run:
    """A folder, and what must be in it."""

    def __init__(self, path, rng):
        self.path, self.rng = path, rng
        self.versions = {}  # by step
        self.aside, self.pins, self.links = {}, set(), set()
        self.start()

    def start(self):
        self.keep = self.rng.randint(1, 3)
        self.roll_back(Checkpointer(self.path).latest_step())

    def save(self, version, *, may_die=False):
        self.step += self.rng.randint(0 if self.resumed is None else 1, 2)
        changes = self.rng.randrange(40)
        with killed_after(changes) if may_die else contextlib.nullcontext(), self.checkpointer:
            self.checkpointer.save(self.step, tree_of(version), force=True)
        reader = Checkpointer(self.path)
        steps, set_aside = reader.steps(), self.set_aside_versions()
        is_saved = self.step in steps and reader.restore(tree_of(0), step=self.step)["id"] == version
        assert is_saved or may_die
        if is_saved:
            assert reader.restore(tree_of(0))["id"] == version
        for step, old in self.versions.items():
            is_gone = (step not in steps or (is_saved and step == self.step)) and old not in set_aside
            if is_gone and step not in self.links:
                newer = [other for other in {*self.versions, self.step} if step < other <= self.step]
                assert is_saved
                assert step not in self.pins
                assert step == self.step or len(newer) >= self.keep
        self.links = (self.links & set(steps)) - ({self.step} if is_saved else set())
        self.versions = {step: version if is_saved and step == self.step else self.versions[step] for step in steps}
        self.resumed = None
        if may_die:
            self.start()

    def set_aside_versions(self):
        readers = [Checkpointer(folder) for folder in self.path.glob("set_aside_*")]
        return {reader.restore(tree_of(0), step=step)["id"] for reader in readers for step in reader.steps()}

    def roll_back(self, step):
        self.checkpointer = Checkpointer(self.path, max_checkpoints=self.keep, incremental=self.rng.random() < 0.6)
        if step is not None:
            self.checkpointer.restore(tree_of(0), step=step)
        self.step, self.resumed = step or 0, step

    def pin(self, step):
        self.checkpointer.pin(step)
        self.pins.add(step)

    def set_aside(self, step):
        if step not in self.pins | self.links:
            place = self.path / self.rng.choice(["", "kept"]) / f"best_{len(self.aside)}"
            place.parent.mkdir(exist_ok=True)
            self.aside[(self.path / f"step_{step}").rename(place)] = self.versions.pop(step)

    def lend(self, step, other):
        if step not in self.links and not (other.path / f"step_{step}").exists() and step not in self.pins:
            self.pin(step)
            other.path.mkdir(exist_ok=True)
            (other.path / f"step_{step}").symlink_to(self.path / f"step_{step}")
            other.versions[step] = self.versions[step]
            other.links.add(step)

    def check(self):
        for step, version in self.versions.items():
            restored = Checkpointer(self.path).restore(tree_of(0), step=step)
            # The lender may have saved a linked step anew.
            assert_identical(restored, tree_of(restored["id"] if step in self.links else version))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_nothing_that_is_needed_is_lost_and_all_else_is_collected(tmp_path, seed):
    rng = random.Random(seed)
    runs = [Run(tmp_path / name, rng) for name in ("one", "two")]
    for version in range(1, 41):
        run, other = rng.sample(runs, 2)
        before = {path: path.read_bytes() for path in files_in(other.path)}
        action = rng.choice(["save"] * 4 + ["kill"] * 2 + ["roll_back", "pin", "set_aside", "lend", "start"])
        if action in ("save", "kill") or not run.versions:
            run.save(version, may_die=action == "kill")
            assert {path: path.read_bytes() for path in files_in(other.path)} == before
        elif action == "start":
            run.start()
        else:
            getattr(run, action)(rng.choice(sorted(run.versions)), *([other] if action == "lend" else []))
        run.check()
    for run in runs:
        for step, (place, version) in enumerate(run.aside.items(), start=1000):
            place.rename(run.path / f"step_{step}")
            run.versions[step] = version
        run.check()
        run.start()
        run.save(99)
        for folder in run.path.glob("set_aside_*"):
            shutil.rmtree(folder)
        run.save(100)
        assert all(name.endswith(".pinned") for name in leftovers(str(run.path)))
