"""One of two `jax.distributed` processes that train and save: python -m ... FOLDER PORT INDEX."""

import os
import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optaxext as ox

SAVED_STEP, LAST_STEP = 5, 10
SHAPES = {"frozen": (8, 64), "kernel": (8, 12), "bias": (12,), "gain": (12,)}
TX = ox.accumulate(
    ox.partition(
        {
            "frozen": ox.Group(None, "frozen"),
            "vectors": ox.Group(ox.fuse(optax.adam(0.01)), ["bias", "gain"]),
            "body": ox.Group(ox.adafactor(0.01, momentum=0.9, axes=ox.Axes(min_size=2))),
        }
    ),
    2,
    ignore="frozen",
)


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def start(devices):
    """The run at step 0, split over `devices`."""
    sharding = NamedSharding(Mesh(devices, "x"), PartitionSpec("x"))
    params = jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), random_arrays(0))
    state = jax.jit(TX.init, out_shardings=ox.state_shardings(TX, params))(params)
    return {"params": params, "opt_state": state}


@jax.jit
def step(run, targets):
    grads = jax.tree.map(lambda param, target: param - target, run["params"], targets)
    updates, state = TX.update(grads, run["opt_state"], run["params"])
    return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}


def train(run, first, last):
    for index in range(first, last):
        run = step(run, random_arrays(index + 1))
    return run


def host_values(seed):
    """Leaves that each process has to itself."""
    return {"key": jax.random.key(seed), "order": jax.numpy.arange(3) + seed, "epoch": seed}


def assert_same_shards(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        for one, other in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            np.testing.assert_array_equal(one.data, other.data)


def fail_in_process_zero(checkpointer, tree):
    def full(_):
        raise OSError("No space left on device")

    if jax.process_index() == 0:
        os.fsync = full
    checkpointer.save(LAST_STEP + 1, tree, force=True)
    try:
        checkpointer.wait()
    except OSError as error:
        print("raised:", error)


def diverge_and_go_back(folder):
    """Only process 1 holds the NaN."""

    def weights(last):
        sharding = NamedSharding(Mesh(jax.devices(), "x"), PartitionSpec("x"))
        return jax.make_array_from_callback((4,), sharding, np.float32([0, 0, 0, last]).__getitem__)

    with ox.checkpoint.Checkpointer(folder, max_checkpoints=1) as checkpointer:
        for number, last in enumerate([1, 2, np.nan, np.nan]):
            checkpointer.save(number, weights(last))
        checkpointer.restore(weights(0), step=1)
        checkpointer.save(2, weights(7))
        assert_same_shards(checkpointer.restore(weights(0)), weights(7))


def join(port, index):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def main(folder, port, index):
    join(port, index)
    diverge_and_go_back(f"{folder}/diverged")
    midway = train(start(jax.devices()), 0, SAVED_STEP)
    with ox.checkpoint.Checkpointer(folder, save_interval=SAVED_STEP, incremental=True) as checkpointer:
        checkpointer.save(0, [start(jax.devices()), host_values(0)])
        checkpointer.save(SAVED_STEP, [midway, host_values(1)])
        last = train(midway, SAVED_STEP, LAST_STEP)
        restored, own = checkpointer.restore([midway, host_values(0)])
        assert_same_shards(restored, midway)
        assert own["key"] == jax.random.key(1)
        assert own["order"].tolist() == [1, 2, 3]
    with ox.checkpoint.Checkpointer(folder, save_interval=SAVED_STEP) as checkpointer:
        checkpointer.save(LAST_STEP, last)
        checkpointer.wait()
        fail_in_process_zero(checkpointer, last)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
