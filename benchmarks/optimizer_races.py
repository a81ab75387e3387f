"""What the optimizers with little state cost in time and memory."""

import jax
import optax

import optaxext as ox
from benchmarks import workloads
from benchmarks.timing import optimizers, race

RATE = 1e-3


def light_optimizers(rounds: int) -> dict[str, dict[str, float | None]]:
    """T5-small under CAME, SinkGD and int8 momentum"""
    txs = {
        "optax.adamw": optax.adamw(RATE),
        "ox.came": ox.came(RATE),
        "ox.came, int8": ox.came(RATE, dtype_momentum="int8"),
        "ox.sinkgd": ox.sinkgd(RATE),
        "ox.adafactor, int8": ox.adafactor(RATE, momentum=0.9, dtype_momentum="int8"),
    }
    return race(optimizers(txs, workloads.t5_small()), rounds)


def muon(rounds: int) -> dict[str, dict[str, float | None]]:
    """T5-small under Muon and NorMuon"""
    shapes = workloads.t5_small()
    ours = ox.describe(ox.normuon(RATE), shapes).leaves
    hidden = {path: optax.contrib.MuonDimensionNumbers() if ours[path].matrix else None for path in shapes}
    txs = {
        "optax.contrib.muon": optax.contrib.muon(RATE),
        "optax.contrib.muon, hidden layers only": optax.contrib.muon(RATE, muon_weight_dimension_numbers=hidden),
        "ox.normuon": ox.normuon(RATE),
        "ox.normuon, int8": ox.normuon(RATE, dtype_momentum="int8"),
    }
    # A step takes seconds on a CPU.
    return race(optimizers(txs, shapes), max(1, rounds // 5) if jax.default_backend() == "cpu" else rounds)
