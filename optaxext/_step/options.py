"""What the user asked of a step, and what the planner adds."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable
from typing import Any

import humanize
import optax

_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Share:
    """A memory limit that is a fraction of what the device has free."""

    fraction: float


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of `train_step`."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformationExtraArgs
    has_aux: bool
    in_backward: bool | str
    donate: bool
    memory_limit: int | Share | None
    static_argnums: tuple[int, ...]
    loss_argnames: tuple[str, ...]
    pass_value: bool
    out_shardings: Any
    fuse_attention: bool
    on_nonfinite: str
    # From the state as the step takes it, to that of `tx`. An adapter may pass the same arrays in a flat container.
    nested_state: Callable[[Any], Any] = lambda state: state


def as_bytes(name: str, value: Any, others: str = "") -> int:
    """A positive number of bytes, from a number or a text. `others` lists what else the caller takes."""
    size = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, is_binary = match.groups()
        size = float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    if not 1 <= float(size) < math.inf:
        raise ValueError(
            f'{name} must be a size, got {value!r}. Pass a number of bytes{others} or a text such as "24GiB".'
        )
    return int(float(size))


def as_limit(value: Any) -> int | Share | None:
    """The `memory_limit` of a step."""
    if value is None:
        return None
    if isinstance(value, str) and value == "device":
        return Share(1.0)
    if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f'memory_limit must be above 0% and at most 100%, got {value!r}. Pass "90%", say.')
        return Share(float(match[1]) / 100)
    return as_bytes("memory_limit", value, ', "device", a share of the free memory such as "90%",')


def size_text(size: float) -> str:
    return humanize.naturalsize(size, binary=True, format="%.3g" if size < 1000 else "%.2f")
