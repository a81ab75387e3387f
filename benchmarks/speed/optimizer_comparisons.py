"""What the optimizers with little state cost in time and memory."""

import functools

import jax
import optax

import optaxext as ox
from benchmarks.common import workloads
from benchmarks.common.timing import compare, optimizers

RATE = 1e-3


def _is_hidden(path: str, leaf: object) -> bool:
    return not path.endswith(("embedding", "relative_bias"))


def light_optimizers(rounds: int) -> dict[str, dict[str, float | None]]:
    """T5-small under CAME, SinkGD and int8 momentum"""
    txs = {
        "optax.adamw": optax.adamw(RATE),
        "ox.came": ox.came(RATE),
        "ox.came, int8": ox.came(RATE, dtype_momentum="int8"),
        "ox.sinkgd": ox.sinkgd(RATE, matrices=_is_hidden),
        "ox.adafactor, int8": ox.adafactor(RATE, momentum=0.9, dtype_momentum="int8"),
    }
    return compare(optimizers(txs, workloads.t5_small()), rounds)


def muon_optimizers(shapes: workloads.Shapes) -> dict[str, optax.GradientTransformation]:
    """Optax's Muon gets the same matrices as NorMuon. By default it would orthogonalise the embedding too."""
    normuon = functools.partial(ox.normuon, RATE, matrices=_is_hidden)
    leaves = ox.describe(normuon(), shapes).leaves
    hidden = {path: optax.contrib.MuonDimensionNumbers() if leaves[path].matrix else None for path in shapes}
    fewer = functools.partial(normuon, coefficients="polar_express", iterations=4)
    txs = {
        "optax.contrib.muon": optax.contrib.muon(RATE, muon_weight_dimension_numbers=hidden),
        "optax.adamw": optax.adamw(RATE),
        "ox.normuon": normuon(),
        "ox.normuon, int8": normuon(dtype_momentum="int8"),
        "ox.normuon, polar_express, 4 rounds": fewer(),
    }
    if jax.default_backend() != "cpu":
        txs["ox.normuon, bfloat16"] = normuon(dtype_compute="bfloat16")
        txs["ox.normuon, polar_express, 4 rounds, bfloat16"] = fewer(dtype_compute="bfloat16")
    return txs


def muon(rounds: int) -> dict[str, dict[str, float | None]]:
    """T5-small under Muon and NorMuon"""
    shapes = workloads.t5_small()
    # A step takes seconds on a CPU.
    turns = max(1, 3 * rounds // 5) if jax.default_backend() == "cpu" else rounds
    return compare(optimizers(muon_optimizers(shapes), shapes), turns)
