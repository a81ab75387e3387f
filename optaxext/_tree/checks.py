"""Argument checks. They raise when a transformation is built, and let traced values pass."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_STEPS = 2**31 - 1


def is_traced(value: Any) -> bool:
    """Whether `value` is unknown until the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def check_range(name: str, value: Any, low: float, high: float = math.inf, *, ends: str = "[)", hint: str = "") -> None:
    """Requires a number between `low` and `high`; `ends` says which of them are included."""
    if is_traced(value):
        return
    number = _as_number(name, value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"{name} must lie in {interval}, got {number:g}. {hint or 'Pass a number in that range.'}")


def check_positive(name: str, value: Any, *, hint: str = "") -> None:
    """Requires a finite number above zero."""
    check_range(name, value, 0, ends="()", hint=hint)


def check_count(name: str, value: Any, low: int = 0, high: int = MAX_STEPS, *, hint: str = "") -> None:
    """Requires a whole number from `low` to `high`. `1e4` counts as whole."""
    if is_traced(value):
        return
    number = _as_number(name, value)
    if number > high:
        reason = "Step counters are 32-bit: pass less." if high == MAX_STEPS else "Pass less."
        raise ValueError(f"{name} must be at most {high}, got {value}. {reason}")
    if not (number >= low and number.is_integer()):
        raise ValueError(
            f"{name} must be a whole number of at least {low}, got {value}. {hint or 'Pass such an integer.'}"
        )


def static_count(name: str, value: Any, low: int = 0, high: int = MAX_STEPS, *, hint: str = "") -> int:
    """Reads a whole number that fixes the state's structure, and so cannot be traced."""
    if is_traced(value):
        raise ValueError(
            f"{name} fixes the shape of the state, so it cannot be traced. Pass a Python int; "
            f"with optax.inject_hyperparams, add static_args=({name!r},)."
        )
    check_count(name, value, low, high, hint=hint)
    return int(value)


def check_rate(name: str, value: Any) -> None:
    """Requires a schedule, or a finite number that is not negative."""
    if not callable(value):
        check_range(name, value, 0, hint="Pass a number that is not negative, or a schedule.")


def check_flag(name: str, value: Any) -> None:
    """Requires a boolean: the string "false" would otherwise count as true."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}. Pass a Python bool.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Requires one of the strings in `choices`."""
    if not (isinstance(value, str) and value in choices):
        options = ", ".join(map(repr, choices))
        close = difflib.get_close_matches(str(value), choices, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "Pass one of those."
        raise ValueError(f"{name} must be one of {options}, got {value!r}. {remedy}")


def float_dtype(name: str, value: Any) -> np.dtype:
    """Returns the floating-point dtype that `value` is or names."""
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f'{name} must be a floating-point dtype or its name, got {value!r}. Pass "bfloat16", say.')
    return jax.dtypes.canonicalize_dtype(dtype)


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_number = value.ndim == 0 and any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
    else:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number:
        remedy = "Write it without quotes." if isinstance(value, str) else "Pass a single int or float."
        raise ValueError(f"{name} must be a number, got {value!r}. {remedy}")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
