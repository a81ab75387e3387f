"""The parts that time steps and compiles in this process."""

import argparse
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.common import timing
from benchmarks.language_models import SMOLLM2, Decoder
from benchmarks.step.cases import GIB, PLAIN, VARIANTS, Case, Row, chosen, small_language_model, with_a_third


def _compared(case: Case, base: Mapping[str, Any], rounds: int) -> dict[str, float]:
    """Times the default step in turns with one that has the options `base`."""
    contenders = {"default": case.step(), "base": case.step(**base)}
    timed = timing.compare(
        {name: timing.compiled(step, *case.arguments()) for name, step in contenders.items()}, rounds
    )
    default, other = timed["default"], timed["base"]
    return {
        "base_ms": round(other["step_ms"], 1),
        "time_ratio": default["step_ms"] / other["step_ms"],
        "compile_ratio": default["compile_s"] / other["compile_s"],
    }


def _compile_seconds(case: Case, **options: Any) -> float:
    step, arguments = case.step(**options), case.abstract_arguments()
    jax.clear_caches()
    start = time.process_time()
    step.lower(*arguments).compile()
    return time.process_time() - start


def _sized(args: argparse.Namespace, name: str, is_halved: bool = False) -> Case:
    """The full model takes many minutes on a CPU. The optimizer's share of a step depends on the tokens alone."""
    layers, width = (4, 128) if args.quick else (24, 1024) if args.full else (12, 512)
    case = VARIANTS[name].with_model(layers=layers // 2 if is_halved else layers, width=width)
    return case.but(length=args.tokens or (32 if args.quick else case.length))


def time_beside_plain(args: argparse.Namespace) -> Iterator[Row]:
    """The time of a step and of its compile, over the plain step's."""
    _compile_seconds(VARIANTS["scanned"].with_model(layers=2, width=64))  # the first compile pays for imports
    for name, _ in chosen(args, dict.fromkeys(["scanned", "adamw", "accumulating", "unrolled", "guarded", "depth"])):
        if name == "depth":
            few, many = (_compile_seconds(_sized(args, "scanned").with_model(layers=count)) for count in (24, 240))
            met = {"ten times the layers compile as quickly, within a tenth": many <= 1.1 * few}
            yield Row(name, {"24_layers_s": few, "240_layers_s": many}, met)
            continue
        figures = _compared(_sized(args, name, is_halved=name == "unrolled"), PLAIN, 1 if args.quick else 7)
        met = {
            "a step takes at most 1.05 times as long": figures["time_ratio"] <= 1.05,
            "compiling takes at most 1.5 times as long": figures["compile_ratio"] <= 1.5,
        }
        yield Row(name, figures, {} if name == "guarded" else met)  # which has two passes


def guard(args: argparse.Namespace) -> Iterator[Row]:
    """The time of a step that would skip a bad batch, over that of one that would not."""
    for name, _ in chosen(args, dict.fromkeys(["scanned", "adamw", "unrolled"])):
        figures = _compared(_sized(args, name, is_halved=True), {"on_nonfinite": "propagate"}, 1 if args.quick else 7)
        yield Row(name, figures, {"the guard adds under 2%": figures["time_ratio"] < 1.02})


def lengths(args: argparse.Namespace) -> Iterator[Row]:
    """The time with fused attention over that without, at each length, for 2,048 tokens a step."""
    model = Decoder(4, 256, 4, 2, 64, 704, 2048, tied=True)
    rows = {str(length): Case(model, 2048 // length, length) for length in (64, 128, 256, 512, 1024, 2048)}
    rows["1024-unrolled"] = rows["1024"].with_model(scanned=False)
    for name, case in chosen(args, {"256": rows["256"]} if args.quick else rows):
        figures = _compared(case, {"fuse_attention": False}, 1 if args.quick else 5)
        met = {
            "it is no slower, within 5%": figures["time_ratio"] <= 1.05,
            "compiling takes at most a third longer": figures["compile_ratio"] <= 4 / 3,
        }
        yield Row(name, figures, met)


def packed(args: argparse.Namespace) -> Iterator[Row]:
    """The seconds of one step of SmolLM2's shapes on 8,192 tokens, as one document and as documents of 512."""
    case = Case(SMOLLM2.but(packed=True), length=8192, limit=3 * GIB)
    if args.quick:
        case = case.with_model(layers=2, vocabulary=256).but(length=1024)
    params, state, tokens = case.arguments()
    whole = np.maximum(tokens, 1)  # token 0 starts a document
    batches = {"packed": np.where(np.arange(case.length + 1) % 512, whole, 0), "one document": whole}
    program = case.step().lower(params, state, whole).compile()
    seconds = {}
    for name, batch in batches.items():
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(program(params, state, batch))
        seconds[name] = time.perf_counter() - start
    yield Row("seconds", seconds, {"packed is twice as fast": seconds["one document"] >= 2 * seconds["packed"]})


def planning(args: argparse.Namespace) -> Iterator[Row]:
    """The CPU seconds of planning and compiling under a tight limit, beside those of the plain step."""
    base, few, many = small_language_model(args.quick), *((2, 4) if args.quick else (4, 16))
    rows = {"scanned": base} | {f"{n}-unrolled": base.with_model(scanned=False, layers=n) for n in (few, many)}
    seconds = {}
    for name, case in chosen(args, rows):
        limited = with_a_third(case)
        plain, seconds[name] = _compile_seconds(case, in_backward=False), _compile_seconds(limited)
        met = {"it takes at most twice the plain step's compile": seconds[name] <= 2 * plain}
        if name == f"{many}-unrolled" and f"{few}-unrolled" in seconds:
            linear = many / few * seconds[f"{few}-unrolled"]
            met["it grows linearly with the layers, within a tenth"] = seconds[name] <= 1.1 * linear
        yield Row(name, {"plain_s": plain, "limited_s": seconds[name], "ratio": seconds[name] / plain}, met)
