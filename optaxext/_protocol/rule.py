"""A leaf rule is the maths of one array. `driver.from_rule` walks the tree for every rule."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optaxext._math.blocks import BlockShape
from optaxext._tree.axes import (
    DEFAULT_AXES,
    AxesRules,
)
from optaxext._tree.layout import Layout

Slots = dict[str, jax.Array]
Stepped = tuple[jax.Array, Slots]

# Two masks that the driver acts on. One sets the scalar `weight_decay` to None for the leaves that it does not select,
# and multiplies it by an array of flags. The leaves of the other get rows and columns, whatever their size.
DECAY_MASK, MATRICES = "weight_decay_mask", "matrices"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule knows of a parameter, or of one of its `Axes.parts`. Leaves that agree in all of it are traced once.

    ```python
    from optaxext import extend

    def slots(leaf: extend.Leaf):
        return {"momentum": extend.Slot(dtype="int8" if leaf.is_matrix else None)}
    ```

    Attributes:
        shape: Its shape.
        dtype: As it is stored, whatever a wrapper hands over.
        layout: The roles of its axes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Layout
    _masks: frozenset[str]  # those of the rule's masks that select it
    _is_vector: bool = False  # the model uses it as one, whatever its shape

    @property
    def is_matrix(self) -> bool:
        """Whether the optimizer's `matrices` selects it, and it has rows and columns."""
        return MATRICES in self._masks and self.layout.factored


def is_decayed(leaf: Leaf) -> bool:
    """Whether the weight decay's mask selects the leaf."""
    return DECAY_MASK in leaf._masks


def smaller_side(leaf: Leaf) -> int:
    """The number of a layer's entries over the length of its longest axis: 1 for a vector."""
    sizes = sorted(leaf.shape[axis] for axis in leaf.layout.within_layer)
    return 1 if leaf._is_vector else math.prod(sizes[:-1])


class StoredArray(NamedTuple):
    """One array of a leaf's state. It is sharded as the axes that it keeps are."""

    axes: tuple[int, ...] | None = None  # None keeps all
    dtype: Any = None  # None is that of the leaf's statistics
    first: Callable[[jax.Array], jax.Array] = lambda zeros: zeros
    block: BlockShape | None = None  # keeps one value for each block of this shape, in place of `axes`
    is_awaited: bool = False  # it is small and comes after full-size temporaries, so later leaves wait for it


@dataclasses.dataclass(frozen=True)
class LeafRule:
    """An optimizer or a link that treats each leaf on its own.

    Attributes:
        name: For errors.
        step: `(grad, param, slots, leaf, scalars) -> (update, slots)`, a function of its arguments alone. `grad` is a
            `Gradient`, which may carry a clip's factor. It must keep the slices along `leaf.layout.stack` apart, so
            that `train_step` can step one at a time.
        scalars: From the count, what all leaves share in one step.
        state: A described NamedTuple, which may hold others. Its `mirrors` hold the slots of that name by path, its
            `count` counts steps, and any other field records the scalar of that name.
        slots: What a leaf needs.
        masks: By the name of their argument: selectors or trees of booleans. None selects every leaf.
        needs_params: Without it, `param` may be None.
        needs_whole: Whether the step of this leaf would be wrong for one shard of it.
        for_path: The scalars of one leaf, where they depend on its path.
        notes: What `describe` is told about a leaf, by topic.
        notes_its_decay: If not, `describe` follows the parameter through `step` to see whether it decays.
        rounds: Whether the driver rounds the updates of half-precision leaves, with noise from the state's count.
        factors_small: Whether a matrix of any size has rows and columns, unless the user gave a `min_size`.
    """

    name: str
    step: Callable[..., Stepped]
    scalars: Callable[[Any], Any]
    state: Any = optax.EmptyState
    slots: Callable[[Leaf], Mapping[str, StoredArray]] = lambda leaf: {}
    axes: AxesRules = DEFAULT_AXES
    masks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    needs_params: bool = False
    needs_whole: Callable[[Leaf], bool] = lambda leaf: True
    for_path: Callable[[Any, str, Leaf], Any] = lambda scalars, path, leaf: scalars
    next_count: Callable[[jax.Array], jax.Array] = optax.safe_increment
    notes: Callable[[Leaf], Mapping[str, Any]] = lambda leaf: {}
    notes_its_decay: bool = True
    rounds: bool = False
    factors_small: bool = False
