"""Kills a saving process at random moments, and opens every step that it leaves: python -m benchmarks.kill_saves

This process imports the libraries and does no more, so that each child is forked from it in milliseconds.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from optaxext.checkpoint import Checkpointer

KEPT = 3


def tree_at(step: int) -> dict[str, object]:
    seeds = {"frozen": 0, "slow": 1 + step // 4, "trained": 10**6 + step}
    return {name: np.random.default_rng(seed).random(2**15) for name, seed in seeds.items()} | {"step": step}


def check_then_save(folder: Path, incremental: bool, finished: list[int], pipe: Connection) -> None:
    """Opens what the last child left, and then saves for ever. It reports the steps each time they change."""
    checkpointer = Checkpointer(folder, save_interval=1, max_checkpoints=KEPT, incremental=incremental)
    steps = checkpointer.steps()
    assert max(steps, default=-1) >= max(finished, default=-1), f"{finished} were finished, and {steps} are left"
    assert len(steps) >= len(finished[-KEPT:]), f"{finished} were kept, and {steps} are left"
    for step in steps:
        np.testing.assert_equal(checkpointer.restore(tree_at(10**5), step=step), tree_at(step))
    step = max(steps, default=-1)
    while True:
        pipe.send(checkpointer.steps())
        step += 1
        checkpointer.save(step, tree_at(step))
        if step % 3 == 0:
            checkpointer.save(step, tree_at(step), force=True)


def kill_once(folder: Path, incremental: bool, finished: list[int], rng: random.Random) -> list[int]:
    """The steps that the child had reported when it was killed."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    arguments = (folder, incremental, finished, theirs)
    child = multiprocessing.get_context("fork").Process(target=check_then_save, args=arguments)
    child.start()
    theirs.close()
    try:
        ours.recv()
        began = time.perf_counter()
        finished = ours.recv()
        # Scaled by one save, so that on any machine the kill falls in any part of the next ones.
        time.sleep(rng.uniform(0, 1.5) * (time.perf_counter() - began))
        assert child.is_alive(), "A save failed."
    except EOFError:
        raise SystemExit("The child could not open or save a step.") from None
    finally:
        child.kill()
        child.join()
    try:
        while True:
            finished = ours.recv()
    except EOFError:
        return finished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, rng = parser.parse_args().kills, random.Random(0)
    finished: list[int] = []
    interrupted = 0
    with tempfile.TemporaryDirectory() as name:
        # One child more, to open what the last kill left.
        for index in range(kills + 1):
            finished = kill_once(Path(name), index % 4 >= 2, finished, rng)
            unfinished = [step for step in Path(name).glob("step_*") if not (step / "optaxext.json").exists()]
            interrupted += bool(unfinished) and index < kills
    print(
        f"{kills} kills, {interrupted} of which left a step half written or half deleted. Every finished step opened."
    )


if __name__ == "__main__":
    main()
