"""The parts that only compile. Their figures are the compilers', or estimates from the compiled program."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import optaxext as ox
from benchmarks.compiled import h100_time
from benchmarks.language_models import GEMMA_1B, LLAMA_1B, LLAMA_8B, LLAMA_70B
from benchmarks.step.cases import ADAMW, BY_HAND, GIB, HALF, LLAMA, OPTAX, OURS, VARIANTS, Case, Row, chosen, clipped
from optaxext._step.cards import CARDS, card_devices


def _gib(size: float) -> float:
    return round(size / GIB, 2)


def h100_figures(step: Any, arguments: Any, tokens: int) -> tuple[ox.StepReport, dict[str, Any]]:
    """Compiles a step for an H100, and estimates its speed from the compiled text."""
    report = ox.describe_step(step, *arguments, device="h100")
    figures = {"peak_gib": _gib(report.peak_bytes), "report_ms": round(1e3 * report.seconds)}
    figures |= {"kernels": [site.kernel for site in report.attention], "measures": report.measures}
    if report.limit_bytes is None or report.peak_bytes <= report.limit_bytes:
        place = jax.sharding.make_single_device_sharding(card_devices(CARDS["h100"], 1)[0])
        placed = jax.tree.map(lambda leaf: leaf.update(sharding=place), arguments)
        seconds = h100_time.estimate(step.lower(*placed).compile().as_text())
        figures["estimated_ms"] = {kind: round(1e3 * own) for kind, own in seconds.items()}
        if tokens:
            figures["estimated_tokens_a_second"] = round(tokens / seconds.total())
    return report, figures


def tokens(args: argparse.Namespace) -> Iterator[Row]:
    """An 8B model's estimated tokens a second on an H100, beside an expert's AdamW with cuDNN and remat by hand."""
    ours, expert = LLAMA.with_model(attention="xla"), LLAMA.with_model(attention="cudnn")
    long = {"sequences": 1, "length": 16_384}
    rows = {
        "expert": (expert, None),
        "18": (ours.but(limit=18 * GIB), 7800),
        "17.5": (ours.but(limit=17.5 * GIB), 7800),
        "24": (ours.but(limit=24 * GIB), 8400),
        "40": (ours.but(limit=40 * GIB), 9000),
        "24-clip": (ours.but(limit=24 * GIB).with_clip(), 5400),
        "75-clip": (ours.but(limit=75 * GIB).with_clip(), 8700),
        "expert-long": (expert.but(**long), None),
        "24-long": (ours.but(**long, limit=24 * GIB), 5100),
    }
    for name, (case, target) in chosen(args, rows):
        contender = OURS if target else ADAMW
        count = case.sequences * case.length
        _, figures = h100_figures(case.step(contender), case.abstract_arguments(contender), count)
        speed = figures.get("estimated_tokens_a_second", 0)
        yield Row(name, figures, {f"it fits, at {target:,} tokens a second": speed >= target} if target else {})


def peaks(args: argparse.Namespace) -> Iterator[Row]:
    """The compilers' peaks in GiB for unmodified language models under a limit, beside Optax's with remat by hand."""
    weights_1b = sum(4 * leaf.size for leaf in jax.tree.leaves(LLAMA_1B.abstract_inputs(1, 1)[0]))
    llama_1b = Case(LLAMA_1B, sequences=4, limit=1.7 * weights_1b, chip="cpu")
    normuon = functools.partial(ox.normuon, matrices="**/kernel", dtype_momentum="int8")
    rows = {
        "llama-8b": LLAMA,
        "llama-8b-tight": LLAMA.but(limit=16.5 * GIB),
        "llama-8b-clip": LLAMA.but(limit=18 * GIB).with_clip(),
        "llama-8b-large-batch": LLAMA.but(sequences=16, limit=22.5 * GIB),
        "llama-8b-float32-clip": _FLOAT32.but(limit=38.9 * GIB).with_clip(),
        "llama-8b-normuon": LLAMA.but(limit=25.27 * GIB, ours=normuon),  # the weights and the state take 22.28
        "gemma-1b": Case(GEMMA_1B.but(compute=jnp.bfloat16), sequences=8, limit=7.5 * GIB),
        "llama-70b": Case(LLAMA_70B.but(**HALF), sequences=4, limit=48 * GIB, devices=4),
        "llama-1b": llama_1b,
        "llama-1b-tight": llama_1b.but(limit=1.4 * weights_1b),
        "llama-1b-unrolled": llama_1b.with_model(scanned=False),
    }
    for name, case in chosen(args, rows):
        ours = case.report()
        figures = {"weights": _gib(ours.param_bytes), "limit": _gib(case.limit), OURS: _gib(ours.peak_bytes)}
        if not (args.alone or name.endswith(("-tight", "-normuon"))):  # whose peers are those of the row before
            figures |= {peer: _gib(case.report(peer).peak_bytes) for peer in (OPTAX, ADAMW)}
        yield Row(name, figures | {"measures": ours.measures}, {"it fits": ours.peak_bytes <= case.limit})


_FLOAT32 = Case(LLAMA_8B.but(compute=jnp.bfloat16), sequences=4)


def clips(args: argparse.Namespace) -> Iterator[Row]:
    """The H100 compiler's peak in GiB behind a global clip, for a float32 8B model with remat by hand and no limit."""
    optaxs, unclipped = _FLOAT32.with_clip().report(OPTAX).peak_bytes, _FLOAT32.report(BY_HAND).peak_bytes
    yield Row(OPTAX, {"peak": _gib(optaxs)}, {})
    yield Row("no clip", {"peak": _gib(unclipped)}, {"it is not above Optax's": unclipped <= optaxs})
    wrappers = {"Optax's clip": clipped, "clip_globally": lambda tx: ox.clip_globally(tx, 1.0)}
    for mode, in_backward in {"plain step": False, "one pass": "auto", "two passes": True}.items():
        for name, wrap in wrappers.items():
            peak = _FLOAT32.but(wrap=wrap, in_backward=in_backward).report(BY_HAND).peak_bytes
            met = {"it is not above Optax's": _gib(peak) <= _gib(optaxs)}
            if in_backward is True:
                met["it is within 5% of no clip"] = peak <= 1.05 * unclipped
            yield Row(f"{name}, {mode}", {"peak": _gib(peak)}, met)


def ratios(args: argparse.Namespace) -> Iterator[Row]:
    """The compiler's peak over the weights' bytes with no limit, beside that of Optax's plain steps."""
    targets = {"scanned": 1.25, "guarded": 1.35, "unrolled": 1.4, "accumulating": 2.3, "adamw": 3.3, "bfloat16": 1.5}
    for name, target in chosen(args, targets):
        case, figures = VARIANTS[name].but(chip=args.chip or "cpu"), {}
        for contender in [OURS] if args.alone or name == "adamw" else [OURS, OPTAX, ADAMW]:
            report = case.report(contender)
            figures[contender] = round(report.peak_bytes / report.param_bytes, 3)
        yield Row(f"{case.chip}, {name}", figures, {f"it is at most {target}": figures[OURS] <= target})


def largest(args: argparse.Namespace) -> Iterator[Row]:
    """The largest Transformer that fits one chip, at a width that gives usual depths."""
    chip = args.chip or "h100"
    if chip == "cpu":
        raise SystemExit("largest needs --chip h100 or v5e.")
    capacity, width = {"h100": (80e9, 6144), "v5e": (16e9, 3072)}[chip]
    pairs = [(ADAMW, "scanned"), (OPTAX, "scanned"), (OURS, "adamw"), (OURS, "scanned"), (OURS, "bfloat16")]
    for name, (contender, variant) in chosen(args, {", ".join(pair): pair for pair in pairs}):
        case, layers, found = VARIANTS[variant].but(chip=chip), 6, {"layers": 0}
        while layers > found["layers"]:
            report = case.with_model(layers=layers, width=width).report(contender)
            if report.peak_bytes > capacity:
                layers -= 1
                continue
            billions = report.param_bytes / jnp.dtype(case.model.dtype).itemsize / 1e9
            found = {"layers": layers, "billions": round(billions, 2), "peak_gb": round(report.peak_bytes / 1e9, 1)}
            layers = int(layers * capacity / report.peak_bytes)  # this never overshoots, as a peak has a fixed part
        yield Row(f"{chip}, {name}", found, {})
