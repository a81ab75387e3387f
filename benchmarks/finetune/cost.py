"""Time a step and peak memory of the fine-tune under three optimizers."""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import optax

import optaxext as ox
from benchmarks import study
from benchmarks.finetune import task
from optaxext.demo import training

OPTIMIZERS = {
    "presets.transformers": lambda: ox.presets.transformers(**task.RECIPE),
    "optax.adafactor": lambda: optax.adafactor(task.RECIPE["lr"], multiply_by_parameter_scale=False),
    "optax.adamw": lambda: optax.adamw(task.RECIPE["lr"]),
}
_MIB = 2**20


def measure(steps: int) -> dict[str, Any]:
    results = {}
    for name in OPTIMIZERS:
        # A process's peak memory never falls, so each optimizer gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(_measure_one, name, steps).result()
    return {"task": task.describe(), "timed_steps": steps, "optimizers": results}


def print_results(results: dict[str, Any]) -> None:
    sizes = {"peak_bytes": "Peak", "state_bytes": "State", "temporary_bytes": "Temporary"}
    rows = [
        [name, f"{1e3 * own['step_seconds']:.0f}", *(f"{own[size] / _MIB:,.1f}" for size in sizes)]
        for name, own in results["optimizers"].items()
    ]
    study.print_table(["Optimizer", "Step, ms", *(f"{title}, MiB" for title in sizes.values())], rows)


def _measure_one(name: str, steps: int) -> dict[str, float]:
    batches, _ = task.load_batches(steps + 1)
    tx = OPTIMIZERS[name]()
    graph, params = task.load_pretrained()
    state = tx.init(params)
    step = training.make_train_step(graph, tx, in_backward=False if name.startswith("optax.") else "auto")
    train_step = step.lower(params, state, batches[0]).compile()
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(train_step(params, state, batch))
        seconds.append(time.perf_counter() - start)
    return {
        "step_seconds": statistics.median(seconds[1:]),
        "peak_bytes": _peak_bytes(),
        "state_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(state)),
        "temporary_bytes": train_step.memory_analysis().temp_size_in_bytes,
        "last_loss": float(loss),
    }


def _peak_bytes() -> int:
    """Of the accelerator if there is one, and otherwise the resident memory of the whole process."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
