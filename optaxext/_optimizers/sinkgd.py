"""SinkGD: the gradient of a matrix, balanced over its rows and columns, with no state."""

from typing import Any, NamedTuple

import jax
import optax

from optaxext._links.factored_moments import FactoredMomentsState, divide_by_moments, moment_slots
from optaxext._math.matrices import balance
from optaxext._math.reads import Gradient, scale
from optaxext._math.statistics import Normalizer
from optaxext._optimizers.frame import is_matrix, optimizer
from optaxext._optimizers.hidden_layers import OTHERS_DECAY, checked_iterations, matrix_masks, others_normalizer
from optaxext._protocol.descriptions import describes
from optaxext._protocol.optax_tools import on_set_rate
from optaxext._protocol.rule import Leaf, Slots, Stepped
from optaxext._tree.axes import Axes, AxesRules
from optaxext._tree.selectors import Selector


@on_set_rate(lambda state, rate: state)
@describes(rate="learning_rate", first={"*": 0})
class SinkGDState(NamedTuple):
    """Only leaves that are not matrices have moments."""

    moments: FactoredMomentsState
    learning_rate: jax.Array  # of the latest update, or of step 0


class _Numbers(NamedTuple):
    iterations: int | jax.Array
    others: Normalizer


def sinkgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    iterations: int = 5,
    matrices: "Selector | None" = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    axes: AxesRules = Axes(),
) -> optax.GradientTransformationExtraArgs:
    """SinkGD (Scetbon et al., 2025, arXiv 2502.06742) for a whole model. A matrix keeps no state at all.

    For a matrix of shape (inputs, neurons), starting from u = g:

        `iterations` times:  scale each column of u to an RMS of 1, and then each row
        p = p - lr u - lr weight_decay p

    Every other leaf steps as under `adafactor(lr, multiply_by_parameter_scale=False)`.

    ```python
    import jax.numpy as jnp, optaxext as ox

    params = {"embed": jnp.ones((256, 128)), "up": jnp.ones((128, 512))}
    assert ox.describe(ox.sinkgd(3e-3), params).leaves["up"].state_bytes == 0
    ```

    Args:
        learning_rate: A number or a schedule. Start from one that suits AdamW.
        iterations: Rounds of balancing.
        matrices: A selector of the leaves that get the matrix rule, as in `normuon`.
        weight_decay: A number or a schedule. It is multiplied by the rate, as in `optax.adamw`.
        weight_decay_mask: A selector or a tree of booleans. None decays every leaf.
        axes: One `Axes`, or an ordered mapping from selector to `Axes`. A matrix's `cols` are its neurons.
    """
    rounds = checked_iterations(iterations)
    return optimizer(
        "sinkgd",
        _direction,
        lambda count: _Numbers(rounds, others_normalizer(count)),
        SinkGDState,
        lambda leaf: {} if is_matrix(leaf) else moment_slots(leaf, OTHERS_DECAY),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        axes=axes,
        masks=matrix_masks(matrices, weight_decay_mask),
    )


def _direction(grad: Gradient, slots: Slots, leaf: Leaf, numbers: _Numbers, gain: jax.Array) -> Stepped:
    if not is_matrix(leaf):
        return divide_by_moments(grad, slots, leaf, numbers.others, gain)
    return scale(balance(grad, leaf.layout, numbers.iterations).value, gain), {}
