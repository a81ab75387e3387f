"""Other libraries' ways of writing an option, checked under their names and turned into parts of a `Recipe`."""

import dataclasses
import math
from typing import Any

from optax import ScalarOrSchedule, Schedule

from optaxext import schedules
from optaxext._links.factored_moments import Decay
from optaxext._protocol.inputs import value_at
from optaxext._tree.axes import Axes, AxesRules, check_axes
from optaxext._tree.checks import MAX_STEPS, check_count, check_flag, check_range, check_rate
from optaxext._tree.dtypes import Scalar


def given_or_relative(lr: ScalarOrSchedule | None, flag: str, relative: bool, warmup_init: bool) -> ScalarOrSchedule:
    if lr is not None:
        check_rate("lr", lr)
        return lr
    if not relative:
        raise ValueError(f"{flag}=False leaves no rate, since lr is None. Pass lr, or {flag}=True.")
    return schedules.relative_step(warmup_rate=1e-6 if warmup_init else None)


def optax_decay(decay_rate: Scalar, decay_offset: int, max_decay: Scalar = 1.0) -> Decay:
    hint = "PyTorch-style recipes write it negative: pass 0.8, or use presets.transformers."
    check_range("decay_rate", decay_rate, 0, hint=hint)
    check_count("decay_offset", decay_offset, -MAX_STEPS)
    return Decay(decay_rate, decay_offset, max_decay)


def pytorch_decay(name: str, exponent: Scalar) -> Decay:
    check_range(name, exponent, -math.inf, 0, ends="(]", hint="PyTorch-style recipes write it negative: pass -0.8.")
    return Decay(-exponent)


def eps_pair(eps: Any) -> tuple[Any, Scalar]:
    if not (isinstance(eps, list | tuple) or getattr(eps, "ndim", 0) == 1) or len(eps) != 2:
        raise ValueError(f"eps must be a pair, got {eps!r}. Pass (for the second moment, least parameter scale).")
    check_range("eps[1]", eps[1], 0)
    return eps[0], eps[1]


def last_two(axes: AxesRules) -> AxesRules:
    """`axes`, with PyTorch's rows and columns wherever it names none."""

    def filled(rule: Axes) -> Axes:
        if rule.rows is None and rule.factored and rule.min_size > Axes().min_size:
            raise ValueError(
                f"This preset factors every matrix, as its source does, so min_size={rule.min_size} would do nothing. "
                "Give the leaves to spare Axes(factored=False), or use adafactor."
            )
        return dataclasses.replace(rule, rows=-2, cols=-1) if rule.rows is None else rule

    check_axes(axes)
    if isinstance(axes, Axes):
        return filled(axes)
    return {selector: filled(rule) for selector, rule in {**axes, "**": axes.get("**", Axes())}.items()}


def product(first: ScalarOrSchedule, second: ScalarOrSchedule) -> Schedule:
    return lambda step: value_at(first, step) * value_at(second, step)


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        check_flag(name, value)
