"""Our `Axes`, as the dimension numbers of Optax's Muon. Without them it leaves every stacked matrix to Adam."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from optaxext._tree.axes import Axes, AxesRules, layout_of, require_rules_match
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import matches
from optaxext.config._nodes import Node
from optaxext.config._values import read_axes

_ROLES = {"reduction_axis": "rows", "output_axis": "cols"}


def read_dimension_numbers(node: Node) -> Callable[[optax.Params], Any]:
    axes = read_axes(node.holding(_with_our_roles(node.value)))

    def dimension_numbers(params: optax.Params) -> Any:
        leaves = Leaves.of(params)
        # Muon asks again with Adam's leaves masked out.
        if not any(map(_is_masked, jax.tree.leaves(params, _is_masked))):
            require_rules_match(axes, leaves.selectable)
        return leaves.only({path: _of_leaf(axes, path, leaf) for path, leaf in leaves.arrays.items()})

    return dimension_numbers


def _of_leaf(axes: AxesRules, path: str, leaf: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """None leaves the leaf to Adam."""
    rules = {"**": axes} if isinstance(axes, Axes) else axes
    rule = next((rule for selector, rule in rules.items() if matches(selector, path, leaf)), None)
    free = layout_of(axes, path, leaf).within_layer
    if len(free) < 2 or (len(free) > 2 if rule is None else not rule.factored):
        return None
    if rule is not None and rule.rows is not None:
        return optax.contrib.MuonDimensionNumbers(rule.rows, rule.cols)
    if len(free) > 2:
        raise ValueError(
            f'Muon cannot tell which axes of "{path}" {leaf.shape} form its matrix. In axes, give it rows (the inputs) '
            "and cols (the outputs), or factored: false to leave it to Adam."
        )
    return optax.contrib.MuonDimensionNumbers(*free)


def _with_our_roles(value: Any) -> Any:
    if isinstance(value, dict):
        return {_ROLES.get(key, key): _with_our_roles(item) for key, item in value.items()}
    return list(map(_with_our_roles, value)) if isinstance(value, list) else value


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
