"""The optimizers of the study. Another design is one more entry."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import optaxext as ox
from benchmarks.learning.lab import Candidate
from benchmarks.learning.tuning import Grid

BASELINE, NORMUON = "optax.adamw", "ox.normuon, int8"

# The table of positions has only 64 rows.
_MIN_FACTORED = 32
# A setting that hardly matters would otherwise follow the noise of one seed for ever.
_NOISE = 0.002

# For the demo's model.
normuon = functools.partial(ox.normuon, matrices="encoder/**/kernel")


def _kernels(params: Any) -> Any:
    return jax.tree.map_with_path(lambda keys, _: "kernel" in jax.tree_util.keystr(keys), params)


def _grids(rate: float, weight_decay: float) -> dict[str, Grid]:
    return {"rate": Grid(rate, 3**0.5), "weight_decay": Grid(weight_decay, tolerance=_NOISE)}


def _adamw(rate: optax.Schedule, _: int, *, weight_decay: Any, one_minus_b2: Any) -> Any:
    return optax.adamw(rate, b2=1 - one_minus_b2, weight_decay=weight_decay, mask=_kernels)


def _ours(optimizer: Callable[..., Any], grids: dict[str, Grid], **options: Any) -> Candidate:
    build = functools.partial(optimizer, axes=ox.Axes(min_size=_MIN_FACTORED), weight_decay_mask=_kernels, **options)
    return Candidate(lambda rate, _, **settings: build(rate, **settings), grids)


def _int8_normuon(**options: Any) -> Candidate:
    return _ours(normuon, _grids(5e-3, 0.1), dtype_momentum="int8", **options)


CANDIDATES = {
    BASELINE: Candidate(_adamw, _grids(3e-3, 0.1) | {"one_minus_b2": Grid(0.03, highest=0.5, tolerance=_NOISE)}),
    NORMUON: _int8_normuon(),
    "ox.normuon, no momentum": _ours(normuon, _grids(3e-3, 0.1), momentum=None),
    "ox.adafactor": _ours(ox.adafactor, _grids(2e-2, 0.01)),
}

# Cheaper ways to orthogonalise. Each is run with the settings that were tuned for NORMUON.
VARIANTS = {
    "polar_express, 3 rounds": _int8_normuon(coefficients="polar_express", iterations=3),
    "polar_express, 4 rounds": _int8_normuon(coefficients="polar_express", iterations=4),
    "bfloat16": _int8_normuon(dtype_compute="bfloat16"),
    "polar_express, 3 rounds, bfloat16": _int8_normuon(
        coefficients="polar_express", iterations=3, dtype_compute="bfloat16"
    ),
}
