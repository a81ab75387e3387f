"""Compiles the Pallas back end for each kind of TPU and GPU, and checks that it holds the kernel that suits the chip.

Run `benchmarks/compiled.sh kernels`, which installs the compilers. Nothing is executed: these are not timings.
"""

import argparse
import json
import os
import re
import sys
from typing import Any

from benchmarks.compiled.__main__ import OFFLINE, render

TPUS = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2"}  # a v5p has two cores
GPUS = ("H100", "A100", "T4")
LEAVES = {
    "lone": ((8192, 8192), "float32"),
    "ragged stack": ((3, 2001, 1000), "bfloat16"),
    "widest on a GPU": ((4100, 16384), "float32"),
    "widest on a TPU": ((3, 4104, 65536), "float32"),
    "the same, bfloat16": ((4104, 65536), "bfloat16"),
}
_MARKS = {"tpu_custom_call": "TPU", "mosaic_gpu": "Mosaic GPU"}
_LEAST_VMEM_MIB = 16


def expected_kernel(chip: str, width: int) -> str:
    """As docs/devices.md has it."""
    if chip in TPUS:
        return "TPU"
    return "Mosaic GPU" if chip == "H100" and width <= 16384 else "XLA"


def read_kernel(text: str) -> tuple[str, float | None]:
    """The kernel in a compiled program, and the MiB of vector memory that it takes where the compiler says."""
    for line in text.splitlines():
        target = re.search(r'custom_call_target="([^"]*)"', line)
        for mark, kernel in _MARKS.items():
            if target and mark in target[1]:
                used = re.search(r'"used_scoped_memory_configs":\[[^\]]*"size":"(\d+)"', line)
                return kernel, round(int(used[1]) / 2**20, 2) if used else None
    return "XLA", None


def _device(chip: str) -> Any:
    from jax.experimental import topologies

    from optaxext._step.cards import card_devices, card_named

    if chip in TPUS:
        return topologies.get_topology_desc(TPUS[chip], "tpu").devices[0]
    return card_devices(card_named(chip), 1)[0]


def _compile(device: Any, shape: tuple[int, ...], dtype: str) -> str:
    import jax

    import optaxext as ox

    tx = ox.clip_globally(ox.adafactor(1e-2, backend="pallas"), 1.0)
    sharding = jax.sharding.make_single_device_sharding(device)
    grad = jax.ShapeDtypeStruct(shape, dtype)
    arguments = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), (grad, jax.eval_shape(tx.init, grad), grad))
    return jax.jit(tx.update).lower(*arguments).compile().as_text()


def main() -> int:
    chips = [*TPUS, *GPUS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=chips, default=chips, help="the chips to compile for")
    options = parser.parse_args()

    os.environ.update(OFFLINE)
    import jax

    table: dict[str, dict[str, str]] = {name: {} for name in LEAVES}
    misses = []
    for chip in options.only:
        device = _device(chip)
        for name, (shape, dtype) in LEAVES.items():
            kernel, vmem = read_kernel(_compile(device, shape, dtype))
            table[name][chip] = kernel if vmem is None else f"{kernel}, {vmem} MiB"
            expected = expected_kernel(chip, shape[-1])
            if kernel != expected or (vmem or 0) > _LEAST_VMEM_MIB:
                misses.append(f"MISSED  {name} on {chip}: expected {expected}, got {table[name][chip]}")
    print(render(table), *misses, sep="\n")
    print(json.dumps({"kind": "compiler figures, not timings", "jax": jax.__version__, "kernels": table}))
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
