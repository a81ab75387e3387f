"""The one method by which everything is timed: contenders take turns in one process, and medians are compared."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.common.workloads import Shapes

# Each turn lasts about this long, so that short steps are not lost in the clock's noise.
_TURN_SECONDS = 0.1


@dataclasses.dataclass
class Contender:
    """`run` makes `steps` steps and waits for them."""

    run: Callable[[], None]
    steps: int = 1
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    state_bytes: int | None = None


def random_arrays(shapes: Shapes, seed: int, scale: float) -> dict[str, jax.Array]:
    rng = np.random.default_rng(seed)
    return {
        path: jnp.asarray(scale * rng.standard_normal(leaf.shape, np.float32), leaf.dtype)
        for path, leaf in shapes.items()
    }


def optimizer_step(tx: optax.GradientTransformation) -> Any:
    """`update` and `apply_updates` in one jitted, donating function."""

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def compiled(step: Any, params: Any, state: Any, data: Any, steps: int = 1) -> Contender:
    """A contender from a jitted `(params, state, data) -> (params, state, ...)`. Compiling includes tracing."""
    jax.clear_caches()
    start = time.perf_counter()
    program = step.lower(params, state, data).compile()
    seconds = time.perf_counter() - start
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))

    def run() -> None:
        nonlocal params, state
        for _ in range(steps):
            params, state, *_ = program(params, state, data)
        jax.block_until_ready(params)

    return Contender(run, steps, seconds, program.memory_analysis().temp_size_in_bytes, state_bytes)


def optimizers(txs: Mapping[str, Any], shapes: Shapes, steps: int = 1) -> dict[str, Contender]:
    """Each optimizer on its own copy of the same parameters, and all on the same gradients."""
    params, grads = random_arrays(shapes, 0, 0.05), random_arrays(shapes, 1, 0.01)
    return {
        name: compiled(optimizer_step(tx), jax.tree.map(jnp.copy, params), tx.init(params), grads, steps)
        for name, tx in txs.items()
    }


def compare(contenders: Mapping[str, Contender], rounds: int) -> dict[str, dict[str, float | None]]:
    """The median milliseconds a step of each contender, beside its other figures."""
    repeats = {name: max(1, round(_TURN_SECONDS / _seconds(each.run, 1))) for name, each in contenders.items()}
    turns = [{name: _seconds(each.run, repeats[name]) for name, each in contenders.items()} for _ in range(rounds)]
    return {
        name: {
            "step_ms": 1e3 * statistics.median(turn[name] for turn in turns) / contender.steps,
            "compile_s": contender.compile_seconds,
            "temporary_mib": _mib(contender.temporary_bytes),
            "state_mib": _mib(contender.state_bytes),
        }
        for name, contender in contenders.items()
    }


def _seconds(run: Callable[[], None], repeats: int) -> float:
    # A step that follows one with large temporaries is slower, whoever makes it. Let each contender follow itself.
    run()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def _mib(size: int | None) -> float | None:
    return None if size is None else size / 2**20
