"""What the user asked of a step."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from optaxext._tree.sizes import as_bytes
from optaxext._wrappers.loss_scale import find_loss_scale

_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")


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
    # The NNX step passes its state as a flat list beside a step count. These rebuild the state that `tx` takes, and
    # that of the user's own transformation inside it.
    nested_state: Callable[[Any], Any] = lambda state: state
    users_state: Callable[[Any], Any] = lambda state: state

    def loss_scale(self, state: Any) -> jax.Array | None:
        """Returns what the optimizer wants the loss multiplied by, or None if it has no `dynamic_loss_scale`."""
        return find_loss_scale(self.users_state(state))


def as_limit(value: Any) -> int | Share | None:
    """Reads a step's `memory_limit`, which may be a size, "device" or a percentage."""
    if value is None:
        return None
    if isinstance(value, str) and value == "device":
        return Share(1.0)
    if isinstance(value, str) and (match := _PERCENTAGE.fullmatch(value)):
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f'memory_limit must be above 0% and at most 100%, got {value!r}. Pass "90%", say.')
        return Share(float(match[1]) / 100)
    return as_bytes("memory_limit", value, ', "device", a share of the free memory such as "90%",')
