"""The parameter scale of a matrix that starts at zero, such as the second half of a LoRA pair.

Steps that are relative to a layer's size would leave it near zero for thousands of steps. So once Adafactor has seen a
layer all zero, it takes its size to be at least 4 / sqrt(smaller side), a few times that of a usual initialisation.

That fact shows only in the weights' values, which the structure of a state cannot depend on. It is kept in the sign of
the layer's second moments, which are otherwise positive.
"""

import jax
import jax.numpy as jnp

from optaxext._protocol.rule import Leaf, Slots, smaller_side

_SIZES_OF_A_USUAL_START = 4.0


def least_scale(leaf: Leaf) -> float:
    return min(1.0, _SIZES_OF_A_USUAL_START / smaller_side(leaf) ** 0.5)


def has_been_zero(slots: Slots, leaf: Leaf) -> jax.Array:
    """For each layer, whether its moments are negative."""
    layout = leaf.layout
    name, axes = ("rows", layout.row_axes) if layout.factored else ("full", layout.axes)
    within_layer = tuple(place for place, axis in enumerate(axes) if axis not in layout.stack)
    return jnp.min(slots[name], within_layer) < 0
