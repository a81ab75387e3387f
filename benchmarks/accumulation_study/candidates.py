"""The windows of the study, around each optimizer. Another design is one more entry of `RULES`."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import optaxext as ox
from benchmarks.learning.candidates import normuon
from benchmarks.learning.lab import Candidate
from benchmarks.learning.tuning import Grid

FIXED = "fixed"
# With each, where the search for its rate starts.
OPTIMIZERS = {"adafactor": (ox.adafactor, 3e-2), "normuon": (normuon, 5e-3)}

# Each is made from the schedule. Settings that are not defaults were chosen on the tuning seed.
RULES: dict[str, Callable[[optax.Schedule], Any]] = {
    "AngleThreshold(25)": lambda _: ox.AngleThreshold(25.0),
    "GradientDirection()": lambda _: ox.GradientDirection(),
    "GradientDirection(alpha=1)": lambda _: ox.GradientDirection(alpha=1.0),
    "NoiseScale()": lambda _: ox.NoiseScale(),
    "Seesaw(base=3)": lambda rate: ox.Seesaw(rate, base=3),
}
# Seesaw reads no gradient, so it cannot meet the target.
MEASURING = tuple(name for name in RULES if not name.startswith("Seesaw"))


def build(
    optimizer: str, design: str, rate: optax.Schedule, _: int, *, window: Any = None, axis_name: str | None = None
) -> optax.GradientTransformation:
    """Every design reads the schedule by micro-batch, and multiplies the rate by the root of the window."""
    inner = functools.partial(OPTIMIZERS[optimizer][0], axes=ox.Axes(min_size=32))
    group = ox.Group(inner, learning_rate=rate, clock="batch", window_power=0.5)
    rule = (lambda _: window) if design == FIXED else RULES[design](rate)
    return ox.accumulate(ox.partition({"all": group}), rule, on_nonfinite="restart", axis_name=axis_name)


CANDIDATES = {
    f"{optimizer}, {design}": Candidate(functools.partial(build, optimizer, design), {"rate": Grid(rate, 3**0.5)})
    for optimizer, (_, rate) in OPTIMIZERS.items()
    for design in (FIXED, *RULES)
}
