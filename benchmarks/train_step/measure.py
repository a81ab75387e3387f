"""Runs `train_step` on a Transformer: a process's real peak memory, time beside the plain step, and the
cost of skipping bad batches.

python -m benchmarks.train_step memory
python -m benchmarks.train_step time
python -m benchmarks.train_step guard
"""

import dataclasses
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from benchmarks.common import study, timing
from benchmarks.common.transformer import Shape, abstract_inputs
from benchmarks.train_step.cases import ADAMW, CASES, OPTAX, OURS, PLAIN

QUICK = Shape(layers=4, width=128, tokens=32)
# Timing the full model takes many minutes on a CPU. The optimizer's share of a step depends on the tokens alone.
TIMED = Shape(layers=12, width=512)


def inputs(shape: Shape) -> tuple[Any, jax.Array]:
    """Filled by the device, so that no second copy raises the process's peak."""
    params, batch = abstract_inputs(shape)

    def fill(leaf: Any) -> jax.Array:
        return (0.02 * jnp.sin(jnp.arange(leaf.size, dtype=jnp.float32))).astype(leaf.dtype).reshape(leaf.shape)

    tokens = np.random.default_rng(0).integers(shape.vocabulary, size=batch.shape, dtype=np.int32)
    return jax.jit(lambda: jax.tree.map(fill, params))(), jnp.asarray(tokens)


def real_peak(contender: str, shape: Shape) -> dict[str, float]:
    """The process's peak resident memory, less what it held after compiling, over the weights' bytes."""
    (step, tx), (shapes, batch) = CASES["scanned"].step(contender, shape), abstract_inputs(shape)
    program = step.lower(shapes, jax.eval_shape(tx.init, shapes), batch).compile()
    idle = psutil.Process().memory_info().rss
    params, batch = inputs(shape)
    size, state = sum(leaf.nbytes for leaf in jax.tree.leaves(params)), jax.jit(tx.init)(params)
    for _ in range(2):
        params, state, _ = jax.block_until_ready(program(params, state, batch))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "weights_mib": size / 2**20,
        "idle_mib": idle / 2**20,
        "peak_mib": peak / 2**20,
        "ratio": (peak - idle) / size,
    }


def memory(shape: Shape) -> tuple[dict[str, Any], dict[str, bool]]:
    results = {}
    for contender in (OURS, OPTAX, ADAMW):
        # A process's peak memory never falls, so each optimizer gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[contender] = pool.submit(real_peak, contender, shape).result()
    return results, {"the real peak is at most 1.25 times the weights": results[OURS]["ratio"] <= 1.25}


def race(name: str, shape: Shape, rounds: int) -> dict[str, Any]:
    contenders = {}
    for title, options in {"plain": PLAIN, OURS: {}}.items():
        (step, tx), (params, batch) = CASES[name].step(OURS, shape, **options), inputs(shape)
        contenders[title] = timing.compiled(step, params, jax.jit(tx.init)(params), batch)
    figures = timing.race(contenders, rounds)
    ratios = {f"{key}_ratio": figures[OURS][key] / figures["plain"][key] for key in ("step_ms", "compile_s")}
    return {"plain_ms": figures["plain"]["step_ms"], "plain_compile_s": figures["plain"]["compile_s"], **ratios}


def compile_seconds(shape: Shape) -> float:
    (step, tx), (params, batch) = CASES["scanned"].step(OURS, shape), abstract_inputs(shape)
    state = jax.eval_shape(tx.init, params)
    jax.clear_caches()
    start = time.perf_counter()
    step.lower(params, state, batch).compile()
    return time.perf_counter() - start


def times(shape: Shape, rounds: int) -> tuple[dict[str, Any], dict[str, bool]]:
    compile_seconds(QUICK)  # the first compile of a process pays for imports
    results, met = {}, {}
    for name in ("scanned", "adamw", "accumulating", "unrolled", "guarded"):
        own = dataclasses.replace(shape, scanned=False, layers=shape.layers // 2) if name == "unrolled" else shape
        results[name] = race(name, own, rounds)
        if name != "guarded":  # which has two passes
            met[f"{name}: a step takes at most 1.05 times as long"] = results[name]["step_ms_ratio"] <= 1.05
            met[f"{name}: compiling takes at most 1.5 times as long"] = results[name]["compile_s_ratio"] <= 1.5
    few, many = (compile_seconds(dataclasses.replace(shape, layers=layers)) for layers in (24, 240))
    results["compile seconds"] = {"24 layers": few, "240 layers": many}
    return results, met | {"ten times the layers compile as quickly, within a tenth": many <= 1.1 * few}


def guard(shape: Shape, rounds: int) -> tuple[dict[str, Any], dict[str, bool]]:
    """The time of a step that would skip a bad batch, over that of one that would not."""
    results = {}
    for name in ("scanned", "adamw", "unrolled"):
        own = dataclasses.replace(shape, scanned=name != "unrolled", layers=shape.layers // 2)
        contenders = {}
        for mode in ("propagate", "skip"):
            (step, tx), (params, batch) = CASES[name].step(OURS, own, on_nonfinite=mode), inputs(own)
            contenders[mode] = timing.compiled(step, params, jax.jit(tx.init)(params), batch)
        figures: dict[str, Any] = timing.race(contenders, rounds)
        without, with_guard = (figures[mode]["step_ms"] for mode in ("propagate", "skip"))
        results[name] = {"unguarded_ms": without, "ratio": with_guard / without}
    return results, {f"{name}: the guard adds under 2%": own["ratio"] < 1.02 for name, own in results.items()}


def main() -> int:
    parser = study.study_parser(__doc__)
    parser.add_argument("part", choices=["memory", "time", "guard"])
    parser.add_argument("--full", action="store_true", help="time the 24-layer model of width 1,024")
    parser.add_argument("--tokens", type=int, help="in a step; more make the optimizer a smaller share of it")
    args = parser.parse_args()
    shape = QUICK if args.quick else Shape() if args.full or args.part == "memory" else TIMED
    if args.tokens:
        shape = dataclasses.replace(shape, tokens=args.tokens)
    timed = guard if args.part == "guard" else times
    results, met = memory(shape) if args.part == "memory" else timed(shape, rounds=1 if args.quick else 7)
    for name, figures in results.items():
        print(f"{name}: " + ", ".join(f"{key} {value:,.3f}" for key, value in figures.items()))
    study.print_verdicts(met)
    model = {"layers": shape.layers, "width": shape.width, "tokens": shape.tokens}
    study.write_results(args, f"train_step_{args.part}", {"model": model, "results": results, "targets": met})
    return int(not (args.quick or all(met.values())))
