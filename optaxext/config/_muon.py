"""Turns `Axes` into the dimension numbers of Optax's Muon. Without them it leaves every stacked matrix to Adam."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from optaxext._optimizers.hidden_layers import matrix_selector
from optaxext._tree.axes import DEFAULT_AXES, AxesRules, layout_of, require_rules_match, role_of, rule_for
from optaxext._tree.masks import masked_paths, require_mask_fits
from optaxext._tree.paths import Leaves
from optaxext.config._nodes import Node
from optaxext.config._values import read_axes, read_selector

_ROLES = {"reduction_axis": "rows", "output_axis": "cols"}


def read_dimension_numbers(
    node: Node | None, matrices: Node | None = None, *, is_own: bool = True
) -> Callable[[optax.Params], Any]:
    """Reads muon's `axes` and `matrices` into a function of the parameters.

    `is_own` says that the axes were written for this optimizer. They then choose its matrices themselves.
    """
    axes = {} if node is None or node.value is None else read_axes(node.holding(_with_rows_and_cols(node.value)))
    selector = None if matrices is None or matrices.value is None else read_selector(matrices)
    is_chosen_by_axes = is_own and bool(axes) and selector is None

    def dimension_numbers(params: optax.Params) -> Any:
        leaves = Leaves.of(params)
        # Muon asks again with Adam's leaves masked out.
        if not any(map(_is_masked, jax.tree.leaves(params, _is_masked))):
            require_rules_match(axes, leaves.selectable)
            require_mask_fits("matrices", selector, leaves)
        if is_chosen_by_axes:
            hidden = {path for path, leaf in leaves.arrays.items() if _is_hidden_by(axes, path, leaf)}
        else:
            hidden = masked_paths("matrices", matrix_selector("muon", selector, axes), leaves)
        return leaves.only(
            {path: _of_leaf(axes, path, leaf) if path in hidden else None for path, leaf in leaves.arrays.items()}
        )

    return dimension_numbers


def _is_hidden_by(axes: AxesRules, path: str, leaf: Any) -> bool:
    """Whether `axes` make a leaf one of Muon's.

    As in Optax, a leaf of more than two axes that no rule names goes to Adam.
    """
    if (role := role_of(axes, path, leaf)) is not None:
        return role == "matrix"
    return rule_for(axes, path, leaf) is not DEFAULT_AXES or leaf.ndim == 2


def _of_leaf(axes: AxesRules, path: str, leaf: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """Finds the dimension numbers of one leaf. None leaves it to Adam."""
    rule, free = rule_for(axes, path, leaf), layout_of(axes, path, leaf).within_layer
    if len(free) < 2 or not rule.factored:
        return None
    if rule.rows is not None:
        return optax.contrib.MuonDimensionNumbers(rule.rows, rule.cols)
    if len(free) > 2:
        raise ValueError(
            f'Muon cannot tell which axes of "{path}" {leaf.shape} form its matrix. In axes, give it rows (the inputs) '
            "and cols (the outputs), or factored: false to leave it to Adam."
        )
    return optax.contrib.MuonDimensionNumbers(*free)


def _with_rows_and_cols(value: Any) -> Any:
    if isinstance(value, dict):
        return {_ROLES.get(key, key): _with_rows_and_cols(item) for key, item in value.items()}
    return list(map(_with_rows_and_cols, value)) if isinstance(value, list) else value


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
