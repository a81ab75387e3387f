"""A rate multiplier that falls when a validation loss stops improving."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.descriptions import describes
from optaxext._tree.checks import check_count, check_range
from optaxext._tree.dtypes import Scalar, as_float, cast_like


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Cuts a group's rate when the loss given to `end_epoch` stalls, as PyTorch's `ReduceLROnPlateau` does.

    ```python
    import optax, optaxext as ox

    group = ox.Group(optax.adam, learning_rate=1e-3, plateau=ox.Plateau(factor=0.5, patience=2))
    ```

    Args:
        factor: What each cut multiplies the rate by.
        patience: How many epochs without improvement are tolerated. The next one cuts the rate.
        threshold: A loss improves on the best if it is under best (1 - threshold).
        cooldown: How many epochs after a cut do not count.
    """

    factor: Scalar = 0.1
    patience: int = 10
    threshold: Scalar = 1e-4
    cooldown: int = 0

    def __post_init__(self) -> None:
        check_range("factor", self.factor, 0, 1, ends="()", hint="To halve the rate, pass 0.5.")
        check_count("patience", self.patience)
        check_range("threshold", self.threshold, 0, 1)
        check_count("cooldown", self.cooldown)


class PlateauSettings(NamedTuple):
    """The only settings that live in a state, because `end_epoch` is given nothing else."""

    factor: jax.Array
    patience: jax.Array
    threshold: jax.Array
    cooldown: jax.Array


@describes(
    metrics=lambda state: {"plateau/scale": state.scale, "plateau/bad_epochs": state.bad_epochs},
    whole=("settings",),
    settings=("settings",),
    optional=True,
)
class PlateauState(NamedTuple):
    scale: jax.Array
    best: jax.Array
    bad_epochs: jax.Array
    cooldown_left: jax.Array
    settings: PlateauSettings


def init_plateau(plateau: Plateau) -> PlateauState:
    real = jnp.result_type(float)
    settings = PlateauSettings(
        jnp.array(plateau.factor, real),
        jnp.array(plateau.patience, jnp.int32),
        jnp.array(plateau.threshold, real),
        jnp.array(plateau.cooldown, jnp.int32),
    )
    worst = as_float(jnp.finfo(real).max)
    return PlateauState(as_float(1), worst, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), settings)


def observe_loss(state: PlateauState, loss: Scalar) -> PlateauState:
    """The state after one epoch. A NaN loss is no improvement."""
    settings = state.settings
    loss = jnp.asarray(loss, state.best.dtype)
    improved = loss < state.best * (1 - settings.threshold)
    bad_epochs = jnp.where(improved | (state.cooldown_left > 0), 0, optax.safe_increment(state.bad_epochs))
    cuts = bad_epochs > settings.patience
    new = state._replace(
        scale=jnp.where(cuts, state.scale * settings.factor, state.scale),
        best=jnp.where(improved, loss, state.best),
        bad_epochs=jnp.where(cuts, 0, bad_epochs),
        cooldown_left=jnp.where(cuts, settings.cooldown, jnp.maximum(state.cooldown_left - 1, 0)),
    )
    return cast_like(state, new)
