"""SinkGD: the gradient of a matrix, balanced over its rows and columns, with no state."""

from typing import Any, NamedTuple

import jax
import optax

from optaxext._links.factored_moments import FactoredMomentsState, divide_by_moments, moment_slots
from optaxext._math.matrices import balance
from optaxext._math.reads import scale
from optaxext._math.statistics import Normalizer
from optaxext._optimizers.hidden_layers import OTHERS_DECAY, checked_iterations, matrix_selector, others_normalizer
from optaxext._optimizers.optimizer import Rounding, Step, lazy_grad, optimizer
from optaxext._optimizers.states import optimizer_state
from optaxext._protocol.rule import Stepped
from optaxext._tree.axes import DEFAULT_AXES, AxesRules
from optaxext._tree.selectors import Selector


@optimizer_state
class SinkGDState(NamedTuple):
    """Only leaves that are not matrices have moments."""

    moments: FactoredMomentsState
    learning_rate: jax.Array  # of the latest update, or of step 0


class _Settings(NamedTuple):
    iterations: int | jax.Array
    others: Normalizer


def sinkgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    iterations: int = 5,
    matrices: "Selector | None" = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = DEFAULT_AXES,
    rounding: Rounding = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """SinkGD (Scetbon et al., 2025, arXiv 2502.06742) for a whole model. A matrix keeps no state at all.

    For a matrix of shape (inputs, neurons), starting from u = g:

        `iterations` times:  scale each column of u to an RMS of 1, and then each row
        p = p - lr u - lr weight_decay p

    Every other leaf steps as under `adafactor(lr, multiply_by_parameter_scale=False)`.

    ```python
    import jax.numpy as jnp, optaxext as ox

    params = {"embed": jnp.ones((256, 128)), "up": jnp.ones((128, 512))}
    assert ox.describe(ox.sinkgd(3e-3, matrices="up"), params).leaves["up"].state_bytes == 0
    ```

    Args:
        learning_rate: A number or a schedule. Start from one that suits AdamW.
        iterations: Rounds of balancing.
        matrices: A selector of the leaves that get the matrix rule, as in `normuon`.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. A matrix's `cols` are its neurons.
        rounding: "stochastic" rounds half-precision weights without bias, so that small updates count. None leaves
            that to a later link, such as `kahan_summation`.

    Returns:
        An Optax optimizer, with the rate and the minus sign included.
    """
    rounds = checked_iterations(iterations)
    return optimizer(
        "sinkgd",
        _rule,
        SinkGDState,
        learning_rate,
        slots=lambda leaf: {} if leaf.is_matrix else moment_slots(leaf, OTHERS_DECAY),  # type: ignore[arg-type, return-value]
        settings=lambda count: _Settings(rounds, others_normalizer(count)),
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        matrices=matrix_selector("sinkgd", matrices, axes),
        axes=axes,
        rounding=rounding,
    )


def _rule(step: Step[_Settings]) -> Stepped:
    if not step.leaf.is_matrix:
        return divide_by_moments(lazy_grad(step), step.slots, step.leaf, step.settings.others, -step.learning_rate)
    return scale(balance(lazy_grad(step), step.leaf.layout, step.settings.iterations).value, -step.learning_rate), {}
