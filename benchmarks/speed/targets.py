"""The speed and memory that the project holds itself to, on a CPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Target(NamedTuple):
    """`figure` of `contender` must be at most `limit`, which with `peer` is a multiple of the peer's figure."""

    comparison: str
    contender: str
    figure: str
    limit: float
    peer: str | None = None


_MULTI_STEPS = "optax.MultiSteps, window of 8"
_FUSED = "ox.fuse(ox.adafactor)"
_UNROUNDED = "ox.adafactor, rounding=None"
_KAHAN = ("ox.adafactor, kahan_summation", "the same in a group", "ox.adafactor, int8 residue")
_CLIPS = ("clip_globally", "a config's clip")
# In the learning study, three rounds lose more than the seeds' noise.
_FASTEST_NORMUON = "ox.normuon, polar_express, 4 rounds"
# Equal programs differ by this much from run to run.
_SAME = 1.03
# Ten times the leaves, with a margin for caches that hold the smaller problem only.
_LINEAR = 15
# T5-small's largest leaf, in float32.
_EMBEDDING_MIB = 32128 * 512 * 4 / 2**20

TARGETS = [
    Target("adafactor", "ox.adafactor", "step_ms", 1 / 3, "optax.adafactor"),
    Target("adafactor", "ox.adafactor", "step_ms", 1, "optax.adamw"),
    Target("adafactor", "ox.adafactor", "compile_s", 1, "optax.adafactor"),
    Target("adafactor", "ox.adafactor", "temporary_mib", 8),
    Target("adafactor", _FUSED, "step_ms", _SAME, "ox.adafactor"),
    Target("bfloat16", "ox.adafactor", "temporary_mib", 8),
    *(Target("bfloat16", name, "step_ms", 2, _UNROUNDED) for name in _KAHAN),
    *(Target("bfloat16", name, "temporary_mib", 8) for name in _KAHAN),
    Target("bfloat16", "ox.adafactor, stochastic_rounding", "step_ms", 1.6, _UNROUNDED),
    Target("bfloat16", "ox.adafactor, stochastic_rounding", "compile_s", 1.6, _UNROUNDED),
    Target("rounding", "ox.adafactor", "step_ms", 1.6, _UNROUNDED),
    *(Target("clipped", name, "step_ms", 1 / 3, "optax.adafactor") for name in _CLIPS),
    *(Target("clipped", name, "temporary_mib", 8) for name in _CLIPS),
    Target("wrapped", "clip, guard and groups", "step_ms", 1.3, "ox.adafactor"),
    Target("wrapped", "clip, guard and groups", "temporary_mib", 8),
    Target("wrapped", "monitor", "step_ms", 1.3, "ox.adafactor"),
    Target("accumulate", "ox.accumulate, window of 8", "step_ms", 1 / 5, _MULTI_STEPS),
    Target("accumulate", "ox.accumulate, window of 8", "temporary_mib", 16),
    Target("accumulate", "AngleThreshold, windows of 2", "step_ms", 1 / 2.5, _MULTI_STEPS),
    Target("accumulate", "AngleThreshold, windows of 2", "temporary_mib", 16),
    Target("adapters", "ox.adafactor", "compile_s", 1 / 2, "optax.adafactor"),
    Target("adapters", _FUSED, "compile_s", 1 / 4, "optax.adafactor"),
    Target("adapters", _FUSED, "step_ms", 1 / 2.5, "optax.adafactor"),
    Target("adapters", "ox.fuse(optax.adamw)", "step_ms", 1 / 1.5, "optax.adamw"),
    Target("many_adapters", "5000 leaves", "compile_s", _LINEAR, "500 leaves"),
    Target("many_adapters", "5000 leaves", "step_ms", _LINEAR, "500 leaves"),
    Target("groups", "ox.partition", "step_ms", 1.05, "four apart"),
    Target("tracing", "10000 leaves", "trace_s", _LINEAR, "1000 leaves"),
    Target("light_optimizers", "ox.came", "step_ms", 2, "optax.adamw"),
    Target("light_optimizers", "ox.sinkgd", "step_ms", 3, "optax.adamw"),
    Target("light_optimizers", "ox.adafactor, int8", "state_mib", 1.15 / 8, "optax.adamw"),
    Target("light_optimizers", "ox.came, int8", "state_mib", 1.15 / 8, "optax.adamw"),
    Target("light_optimizers", "ox.adafactor, int8", "temporary_mib", _EMBEDDING_MIB / 2),
    Target("light_optimizers", "ox.came, int8", "temporary_mib", _EMBEDDING_MIB / 2),
    Target("muon", "ox.normuon", "step_ms", 1 / 1.25, "optax.contrib.muon"),
    Target("muon", _FASTEST_NORMUON, "step_ms", 1 / 1.6, "optax.contrib.muon"),
    Target("muon", _FASTEST_NORMUON, "temporary_mib", 64),
]


def verdicts(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each target of the comparisons that ran, with what was measured."""
    rows = []
    for target in TARGETS:
        if target.comparison in results:
            figures = results[target.comparison]
            unit = 1 if target.peer is None else figures[target.peer][target.figure]
            measured = figures[target.contender][target.figure] / unit
            rows.append(target._asdict() | {"measured": measured, "met": measured <= target.limit})
    return rows
