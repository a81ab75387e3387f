"""Runs unmodified language models under a `memory_limit`, beside the same models with remat by hand.

python -m benchmarks.memory_limit time       three models' time against the limit, beside policies by hand
python -m benchmarks.memory_limit planning   the CPU seconds of planning and compiling, beside the plain step's
python -m benchmarks.memory_limit process    a real process's peak on the CPU
python -m benchmarks.memory_limit device     Llama 3.1 8B's shapes on a real accelerator
"""

import functools
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import psutil

import optaxext as ox
from benchmarks.common import study
from benchmarks.language_models import Decoder
from benchmarks.memory_limit import against_policies
from benchmarks.memory_limit.cases import BY_HAND, CASES, GIB, LIMITED, OPTAX, PEERS, Case

MIB = 2**20
SMALL = Case(Decoder(8, 384, 6, 2, 64, 1536, 128_256, tied=True), 2, 0, length=1024, chip="cpu")
QUICK = Case(Decoder(4, 32, 2, 1, 16, 64, 2048, tied=True), 2, 0, length=128, chip="cpu")
PICTURE = Path(__file__).parents[2] / "docs" / "images" / "memory-limit.png"

Figures = tuple[dict[str, Any], dict[str, bool]]


def with_share(case: Case, share: float) -> Case:
    """With room for that share of the temporaries of remat by hand."""
    by_hand = _by_hand(case)
    return case.but(limit=by_hand.peak_bytes - (1 - share) * by_hand.temp_bytes)


@functools.cache
def _by_hand(case: Case) -> ox.StepReport:
    return ox.describe_step(case.step(BY_HAND), *case.abstract_arguments(BY_HAND))


def planning(case: Case, is_quick: bool) -> Figures:
    def seconds(step: Any, arguments: Any) -> float:
        jax.clear_caches()
        start = time.process_time()
        step.lower(*arguments).compile()
        return time.process_time() - start

    models = {"scanned": case.model} | {
        f"{count} unrolled": case.model.but(scanned=False, layers=count) for count in ((2, 4) if is_quick else (4, 16))
    }
    results = {}
    for name, model in models.items():
        own = with_share(case.but(model=model), 1 / 3)
        plain = ox.train_step(model.loss, own.optimizer(LIMITED), in_backward=False)
        pair = [seconds(step, own.abstract_arguments(LIMITED)) for step in (plain, own.step(LIMITED))]
        results[name] = {"plain_s": pair[0], "limited_s": pair[1], "ratio": pair[1] / pair[0]}
    met = {f"{name}: at most twice the plain step's compile": own["ratio"] <= 2 for name, own in results.items()}
    (_, few, many), growth = results.values(), 2 if is_quick else 4
    return results, met | {
        "it grows linearly with the layers, within a tenth": many["limited_s"] <= 1.1 * growth * few["limited_s"]
    }


def real_run(case: Case, contender: str, steps: int) -> dict[str, Any]:
    """On a CPU, the peak is the resident memory less what the process held after compiling."""
    step, device, start = case.step(contender), jax.devices()[0], time.perf_counter()
    report = ox.describe_step(step, *case.abstract_arguments(contender))
    program, compile_seconds = step.lower(*case.abstract_arguments(contender)).compile(), time.perf_counter() - start
    idle, (params, state, batch), seconds, losses = (
        psutil.Process().memory_info().rss,
        case.arguments(contender),
        [],
        [],
    )
    for _ in range(1 + steps):
        start = time.perf_counter()
        params, state, loss = jax.block_until_ready(program(params, state, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "limit_gib": case.limit / GIB if contender == LIMITED else None,
        "compiler_peak_gib": report.peak_bytes / GIB,
        "real_peak_gib": (resident - idle if device.platform == "cpu" else device.memory_stats()["peak_bytes_in_use"])
        / GIB,
        "tokens_a_second": case.sequences * case.length / statistics.median(seconds[1:]),
        "compile_s": compile_seconds,
        "first_losses": losses[:3],
        "measures": report.measures,
    }


def real_runs(case: Case, contenders: tuple[str, ...], steps: int) -> Figures:
    jax.devices()  # this process takes its own settings first
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")  # AdamW needs more than the default
    results = {}
    for contender in contenders:
        # A process's peak memory never falls, so each contender gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                results[contender] = pool.submit(real_run, case, contender, steps).result()
            except jax.errors.JaxRuntimeError as error:
                results[contender] = {"error": str(error).splitlines()[0]}
        print(f"{contender}: {results[contender]}", flush=True)
    return results, {
        "the real peak is within the limit": results[LIMITED].get("real_peak_gib", float("inf")) <= case.limit / GIB
    }


def main() -> int:
    parts: dict[str, Callable[[Case, bool], Figures]] = {
        "time": lambda _, is_quick: against_policies.times(is_quick),
        "planning": planning,
        "process": lambda case, _: real_runs(with_share(case, 1 / 3), (LIMITED, BY_HAND, OPTAX), 1),
        "device": lambda case, is_quick: real_runs(
            case.but(limit=4 * MIB) if is_quick else CASES["llama-8b"], (LIMITED, *PEERS), 10
        ),
    }
    parser = study.study_parser(__doc__)
    parser.add_argument("part", choices=list(parts))
    args = parser.parse_args()
    results, met = parts[args.part](QUICK if args.quick else SMALL, args.quick)
    for name, figures in results.items() if args.part == "planning" else ():
        print(f"{name}: {figures}")
    study.print_verdicts(met)
    study.write_results(args, f"memory_limit_{args.part}", {"results": results, "targets": met})
    if args.part == "time":
        study.write_picture(args, PICTURE, against_policies.picture(results))
    return int(not (args.quick or all(met.values())))
