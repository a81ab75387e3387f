"""The wrappers' steps in this tree and in another checkout, side by side.

    python -m benchmarks.wrappers OTHER_CHECKOUT             # times, in about three minutes
    python -m benchmarks.wrappers OTHER_CHECKOUT --compiled  # the compiler's flops, bytes and temporaries

Each tree runs in processes of its own, and the two take turns. The best round counts, since a busy moment can slow a
step this short by half.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import time
from typing import Any

HERE = pathlib.Path(__file__).resolve()
LAYERS, WIDTH = 4, 512
TURNS, ROUNDS, STEPS = 4, 60, 24


def cases() -> dict[str, tuple[Any, str]]:
    """Each optimizer, and the dtype of its parameters."""
    import optax

    import optaxext as ox

    def groups(**options: Any) -> Any:
        members = {
            "frozen": ox.Group(None, "0/*"),
            "biases": ox.Group(optax.adam, "*/bias", learning_rate=1e-3),
            "rest": ox.Group(ox.adafactor, learning_rate=1e-2, **options),
        }
        return ox.partition(members, clip_norm=1.0)

    rounded = optax.chain(ox.adafactor(1e-2), ox.scale_by_warmup(10), ox.stochastic_rounding())
    return {
        "guard, clip and groups": (ox.skip_spikes(groups()), "float32"),
        "window around groups": (ox.accumulate(groups(), 4), "float32"),
        "window, token clock": (ox.accumulate(ox.skip_spikes(groups(clock="token")), 4), "float32"),
        "nested windows": (ox.accumulate(ox.accumulate(ox.adafactor(1e-2), 2), 2), "float32"),
        "average": (ox.average_weights(ox.adafactor(1e-2)), "float32"),
        "clip and rounding, bfloat16": (ox.partition({"all": ox.Group(rounded)}, clip_norm=1.0), "bfloat16"),
    }


def measure(tx: Any, dtype: str, *, is_timed: bool) -> dict[str, float]:
    import jax
    import optax

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def random_tree(seed: int) -> Any:
        shapes = {"kernel": (WIDTH, WIDTH), "bias": (WIDTH,)}
        key = jax.random.key(seed)
        return [{name: jax.random.normal(key, shape, dtype) for name, shape in shapes.items()} for _ in range(LAYERS)]

    params, grads = random_tree(0), random_tree(1)
    state = jax.jit(tx.init)(params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, grads).compile()
    if not is_timed:
        costs, temporaries = compiled.cost_analysis(), compiled.memory_analysis().temp_size_in_bytes
        return {"flops": costs["flops"], "bytes": costs["bytes accessed"], "temporaries": temporaries}
    rounds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            params, state = compiled(params, state, grads)
        jax.block_until_ready(params)
        rounds.append(1e3 * (time.perf_counter() - start) / STEPS)
    return {"ms": min(rounds)}


def measured_in(tree: pathlib.Path, *, is_timed: bool) -> dict[str, dict[str, float]]:
    command = [sys.executable, "-P", str(HERE), str(tree), "--child", *([] if is_timed else ["--compiled"])]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=pathlib.Path, help="a folder that holds another optaxext/")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.other / "optaxext").is_dir():
        parser.error(f"{args.other} holds no optaxext/. Pass the root of a checkout.")
    is_timed = not args.compiled
    if args.child:
        print(json.dumps({name: measure(*case, is_timed=is_timed) for name, case in cases().items()}))
        return
    theirs, ours = [], []
    for _ in range(TURNS if is_timed else 1):
        theirs.append(measured_in(args.other.resolve(), is_timed=is_timed))
        ours.append(measured_in(HERE.parents[1], is_timed=is_timed))
    print(f"{'':42}{'other':>14}{'this':>14}{'ratio':>8}")
    for name, figures in ours[0].items():
        for unit in figures:
            other, own = (min(run[name][unit] for run in runs) for runs in (theirs, ours))
            print(f"{name:30}{unit:12}{other:14,.2f}{own:14,.2f}{own / other:8.3f}")


if __name__ == "__main__":
    main()
