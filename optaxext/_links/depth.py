"""Layer-wise rates: the lower a layer lies, the smaller its steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._math.reads import scale, spread
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.transformation import transformation
from optaxext._tree.checks import check_count, check_range, is_traced
from optaxext._tree.dtypes import Scalar, as_float, widen
from optaxext._tree.paths import Leaves, quote_paths
from optaxext._tree.selectors import Selector, check_selector, require_match, select, show_selector


@accepting_filters
def scale_by_depth(
    decay: Scalar, layers: "Sequence[Selector | tuple[Selector, int]]", *, frozen: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates of layer i of n by decay^(n - 1 - i), so the last layer gets 1.

    Put it after the optimizer, which would cancel it, and before a rounding link. In a plain loop with half-precision
    weights, give the optimizer `rounding=None` and end the chain with such a link.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.adafactor(1e-3), ox.scale_by_depth(0.9, ["embed/**", ("blocks/**", 0), "head/**"], frozen=5))
    ```

    Args:
        decay: In (0, 1].
        layers: Selectors, first layer first. `(selector, axis)` is a stack, with a layer at each place along that
            axis. The first that matches takes a leaf, and a leaf that none selects gets 1.
        frozen: How many of the lowest layers get 0. Their gradients and their state are still computed.

    Returns:
        A transformation to put in an `optax.chain`.
    """
    check_range("decay", decay, 0, 1, ends="(]", hint="Pass each layer's rate over the next one's, such as 0.9.")
    check_count("frozen", frozen)
    if not isinstance(layers, list | tuple) or not layers or _is_stack(layers):
        raise ValueError(
            f'layers must be a list of selectors, got {layers!r}. Pass [("blocks/**", 0), "head/**"], say.'
        )
    entries = [tuple(entry) if _is_stack(entry) else (entry, None) for entry in layers]
    for selector, _ in entries:
        check_selector("Each of layers", selector)

    def factors(leaves: Mapping[str, Any]) -> dict[str, jax.Array]:
        places, total = {}, 0
        for selector, axis in entries:
            own = {path: leaves[path] for path in sorted(select(selector, leaves)) if path not in places}
            count = 1 if axis is None else _stack_size(selector, axis, own)
            for path, leaf in own.items():
                depths = jnp.arange(total, total + count)
                axes = tuple(range(len(leaf.shape)))
                places[path] = depths[0] if axis is None else spread(depths, (axes[axis],), axes)
            total += count
        if not is_traced(frozen) and frozen > total:
            raise ValueError(f"frozen is {frozen}, but layers holds only {total}. Pass less.")
        return {
            path: jnp.where(as_float(depth) < as_float(frozen), 0, as_float(decay) ** as_float(total - 1 - depth))
            for path, depth in places.items()
        }

    def init(leaves: Leaves) -> optax.EmptyState:
        for selector, _ in entries:
            require_match("An entry of layers", selector, leaves.selectable)
        if not leaves.stands_for_any:
            factors(leaves.arrays)
        return optax.EmptyState()

    def update(inputs: Inputs, state: Any, /, **_: Any) -> tuple[dict[str, jax.Array], Any]:
        own, steps = factors(inputs.stored.arrays), {path: widen(step) for path, step in inputs.grads.items()}
        for path, factor in own.items():
            if path in steps:
                steps[path] = jnp.where(factor == 0, 0, scale(steps[path], factor))
        return steps, state

    return transformation(init, update)


def _is_stack(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and type(entry[1]) is int


def _stack_size(selector: Selector, axis: int, leaves: Mapping[str, Any]) -> int:
    sizes = {path: leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None for path, leaf in leaves.items()}
    if not sizes:
        raise ValueError(
            f"The stack {show_selector(selector)} has no leaf here, so its number of layers is unknown. List it before "
            "any selector that covers it, and put scale_by_depth after the partition, not inside a group."
        )
    if len(set(sizes.values())) > 1 or None in sizes.values():
        examples = {size: f"{path} {leaves[path].shape}" for path, size in sizes.items()}
        raise ValueError(
            f"The stack {show_selector(selector)} has no one size along axis {axis}: {quote_paths(examples.values())}. "
            "Select only the stacked leaves, and name the axis that counts their layers."
        )
    return int(next(iter(sizes.values())) or 0)
