"""One of two `jax.distributed` processes that train under `memory_limit="device"`: python -m ... PORT INDEX."""

import hashlib
import json
import sys

import jax
import numpy as np
import optax

import optaxext as ox
from optaxext._step import devices
from tests.step import tools

DEVICES_A_HOST = 2


def main(port, index):
    jax.config.update("jax_num_cpu_devices", DEVICES_A_HOST)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")

    def placed(array, *spec):
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)

    rng, loss = np.random.default_rng(0), tools.loss_of(tools.scan)
    params = jax.tree.map(
        lambda shape: placed(0.1 * rng.standard_normal(shape, np.float32), *[None] * (len(shape) - 1), "data"),
        tools.stacked(8, 32),
        is_leaf=lambda node: isinstance(node, tuple),
    )
    tokens = placed(tools.batches(1, 2048)[0][0], "data")
    depth = ox.scale_by_depth(0.9, ["embed", ("layers/**", 0)])
    tx = ox.average_weights(optax.chain(tools.adafactor(), depth))
    state = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)

    plain = ox.train_step(loss, tx, donate=False)
    plain_peak = ox.describe_step(plain, params, state, tokens).peak_bytes
    free = plain_peak // 2 if index == 0 else 2 * plain_peak
    devices._free_on_host = lambda: DEVICES_A_HOST * free
    step = ox.train_step(loss, tx, memory_limit="device")

    def losses(step, params, state):
        for _ in range(3):
            params, state, value = step(params, state, tokens)
            yield float(value)

    report = {
        "hash": hash("optaxext"),
        "free": free + sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves((params, state, tokens))),
        "plain_peak": plain_peak,
        "peak": ox.describe_step(step, params, state, tokens).peak_bytes,
        "program": hashlib.sha256(step.lower(params, state, tokens).as_text().encode()).hexdigest(),
        "plain_losses": list(losses(plain, params, state)),
        "losses": list(losses(step, params, state)),
    }
    print("report:", json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
