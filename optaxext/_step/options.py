"""What the user asked of a step, and what the planner adds."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable
from typing import Any

import humanize
import optax

from optaxext._rewrite.remat import Keep

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked arguments of `train_step`."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformationExtraArgs
    has_aux: bool
    in_backward: bool | str
    donate: bool
    memory_limit: int | str | None
    static_argnums: tuple[int, ...]
    loss_argnames: tuple[str, ...]
    pass_value: bool
    out_shardings: Any
    fuse_attention: bool


@dataclasses.dataclass(frozen=True)
class Measures:
    """What a step does to save memory, besides stepping early. The default is nothing."""

    remat: Keep | None = None
    tile_bytes: int | None = None
    second_pass: bool = False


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


def size_text(size: float) -> str:
    return humanize.naturalsize(size, binary=True, format="%.3g" if size < 1000 else "%.2f")
