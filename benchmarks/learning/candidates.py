"""The optimizers of the study. Another design is one more entry."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import optaxext as ox
from benchmarks.learning.lab import Candidate
from benchmarks.learning.tuning import Grid

BASELINE = "optax.adamw"

# The table of positions has only 64 rows.
_MIN_FACTORED = 32
# A setting that hardly matters would otherwise follow the noise of one seed for ever.
_NOISE = 0.002


def is_ours(name: str) -> bool:
    return name.startswith("ox.")


def _rates(start: float) -> dict[str, Grid]:
    return {"rate": Grid(start, 3**0.5)}


def _by_path(function: Callable[[str, Any], Any]) -> Callable[[Any], Any]:
    return lambda params: jax.tree.map_with_path(lambda keys, leaf: function(jax.tree_util.keystr(keys), leaf), params)


def _adamw(rate: optax.Schedule, _: int, *, one_minus_b2: Any, weight_decay: Any, embedding_factor: Any) -> Any:
    kernels, embeddings = _by_path(lambda path, _: "kernel" in path), _by_path(lambda path, _: "embedding" in path)
    adamw = optax.adamw(rate, b2=1 - one_minus_b2, weight_decay=weight_decay, mask=kernels)
    return optax.chain(adamw, optax.masked(optax.scale(embedding_factor), embeddings))


def _muon(rate: optax.Schedule, _: int) -> Any:
    """Only the hidden layers are orthogonalised, as its authors advise."""
    matrix = optax.contrib.MuonDimensionNumbers()
    hidden = _by_path(lambda path, leaf: matrix if "encoder" in path and leaf.ndim == 2 else None)
    return optax.contrib.muon(rate, consistent_rms=0.2, muon_weight_dimension_numbers=hidden)


def _adafactor_by_half_life(rate: optax.Schedule, batch_tokens: int, *, half_life: Any) -> Any:
    return ox.adafactor(rate, b2=ox.half_life(half_life, batch_tokens), axes=ox.Axes(min_size=_MIN_FACTORED))


def _ours(optimizer: Callable[..., Any], start: float, **options: Any) -> Candidate:
    build = functools.partial(optimizer, axes=ox.Axes(min_size=_MIN_FACTORED), **options)
    return Candidate(lambda rate, _: build(rate), _rates(start))


CANDIDATES = {
    BASELINE: Candidate(
        _adamw,
        {
            **_rates(4e-3),
            "embedding_factor": Grid(3.0, tolerance=_NOISE),
            "one_minus_b2": Grid(0.01, highest=0.5, tolerance=_NOISE),
            "weight_decay": Grid(0.1, tolerance=_NOISE),
        },
    ),
    "optax.adafactor": Candidate(
        lambda rate, _: optax.adafactor(rate, min_dim_size_to_factor=_MIN_FACTORED), _rates(4e-2)
    ),
    "optax.contrib.muon": Candidate(_muon, _rates(7e-3)),
    "ox.adafactor, b2": Candidate(_adafactor_by_half_life, _rates(4e-2) | {"half_life": Grid(1e5, tolerance=_NOISE)}),
    "ox.sinkgd": _ours(ox.sinkgd, 4e-3),
    "ox.normuon, no momentum": _ours(ox.normuon, 4e-3, momentum=None),
    "ox.adafactor, int8": _ours(ox.adafactor, 4e-2, momentum=0.9, dtype_momentum="int8"),
    "ox.came, int8": _ours(ox.came, 4e-4, dtype_momentum="int8"),
    "ox.normuon, int8": _ours(ox.normuon, 7e-3, dtype_momentum="int8"),
}

# Each is run with the settings that were tuned for its int8 twin.
FLOAT32_TWINS = {
    "ox.adafactor, int8": _ours(ox.adafactor, 4e-2, momentum=0.9),
    "ox.came, int8": _ours(ox.came, 4e-4),
    "ox.normuon, int8": _ours(ox.normuon, 7e-3),
}
