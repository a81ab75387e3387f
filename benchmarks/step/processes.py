"""The parts that measure a real peak. A process's peak never falls, so each contender runs in a new one."""

import argparse
import math
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import psutil

import optaxext as ox
from benchmarks.step import cases
from benchmarks.step.cases import ADAMW, BY_HAND, GIB, MIB, OPTAX, OURS, Case, Row


def memory(args: argparse.Namespace) -> Iterator[Row]:
    """A real process's peak over the weights' bytes, with no limit."""
    case = cases.TRANSFORMER.with_model(layers=4, width=128).but(length=32) if args.quick else cases.TRANSFORMER
    for contender in (OURS, OPTAX, ADAMW):
        figures = _in_new_process(case, contender, steps=1)
        met = {"the real peak is at most 1.25 times the weights": figures.get("over_weights", math.inf) <= 1.25}
        yield Row(contender, figures, met if contender == OURS else {})


def process(args: argparse.Namespace) -> Iterator[Row]:
    """A real process's peak on the CPU, under a tight limit."""
    yield from _under_a_limit(cases.with_a_third(cases.small_language_model(args.quick)), (BY_HAND, OPTAX), steps=1)


def device(args: argparse.Namespace) -> Iterator[Row]:
    """The real peak and speed of Llama 3.1 8B's shapes, on an accelerator."""
    case = cases.small_language_model(True).but(limit=4 * MIB) if args.quick else cases.LLAMA
    yield from _under_a_limit(case, (BY_HAND, OPTAX, ADAMW), steps=10)


def _under_a_limit(case: Case, peers: tuple[str, ...], steps: int) -> Iterator[Row]:
    ours = _in_new_process(case, OURS, steps) | {"limit_gib": case.limit / GIB}
    yield Row(
        OURS, ours, {"the real peak is within the limit": ours.get("real_peak_gib", math.inf) <= case.limit / GIB}
    )
    for peer in peers:
        yield Row(peer, _in_new_process(case, peer, steps), {})


def _in_new_process(case: Case, contender: str, steps: int) -> dict[str, Any]:
    jax.devices()  # this process takes its own settings first
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")  # AdamW needs more than the default
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_run, case, contender, steps).result()
        except jax.errors.JaxRuntimeError as error:
            return {"error": str(error).splitlines()[0]}


def _run(case: Case, contender: str, steps: int) -> dict[str, Any]:
    """On a CPU, the peak is the resident memory less what the process held after compiling."""
    step, start = case.step(contender), time.perf_counter()
    report = ox.describe_step(step, *case.abstract_arguments(contender))
    compile_seconds = time.perf_counter() - start
    program = step.lower(*case.abstract_arguments(contender)).compile()
    idle = psutil.Process().memory_info().rss

    params, state, batch = case.arguments(contender)
    seconds, losses = [], []
    for _ in range(1 + steps):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(program(params, state, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))

    if jax.default_backend() == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - idle
    else:
        peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    return {
        "compiler_peak_gib": report.peak_bytes / GIB,
        "real_peak_gib": peak / GIB,
        "over_weights": peak / report.param_bytes,
        "tokens_a_second": case.sequences * case.length / statistics.median(seconds[1:]),
        "compile_s": compile_seconds,
        "first_losses": losses[:3],
        "measures": report.measures,
    }
