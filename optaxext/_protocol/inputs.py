"""Reading the arguments of `update`, and refusing those that do not fit."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.context import Factors, Views, WrapperContext
from optaxext._tree.boxes import unbox
from optaxext._tree.dtypes import as_float
from optaxext._tree.paths import Leaves, lookup_by_prefix, quote_paths
from optaxext._tree.sharding import abstract


class Inputs(NamedTuple):
    """The arguments of one `update`, flattened and checked against each other."""

    grad_leaves: Leaves
    param_leaves: Leaves | None
    grads: dict[str, jax.Array]  # of trainable parameters only
    params: dict[str, jax.Array] | None
    stored: Leaves  # the whole tree, in the dtypes that it has outside any wrapper: what selectors look at
    context: WrapperContext
    readings: dict[str, jax.Array]  # under `monitor`, those of the state's description, for `update` to overwrite
    is_rounded: dict[str, bool]  # for `update` to fill in: whether an optimizer has rounded this path's update

    @property
    def subjects(self) -> dict[str, jax.Array]:
        """The parameters, or failing that the gradients."""
        return self.grads if self.params is None else self.params

    def unscaled(self, grads: Mapping[str, jax.Array]) -> tuple[Mapping[str, jax.Array], Factors]:
        """Splits `grads` into arrays and the scalars that a wrapper has multiplied them by, if it has."""
        if not self.context.grads.are(grads):
            return grads, ()
        return {path: self.context.grads.originals[path] for path in grads}, self.context.grads.factors

    def require_params(self, owner: str) -> dict[str, jax.Array]:
        if self.params is None:
            raise ValueError(f"{owner} needs the parameters. Call update(grads, state, params).")
        return self.params


def read_inputs(grads: Any, params: Any, context: WrapperContext) -> Inputs:
    """Flattens the arguments of `update`, and looks behind a wrapper's views. A None gradient is left out."""
    grad_leaves = Leaves.of(grads)
    if params is None:
        param_leaves, grad_arrays, weights = None, grad_leaves.arrays, None
    else:
        param_leaves = Leaves.of(params)
        grad_arrays = _checked_gradients(grad_leaves, param_leaves)
        weights = _behind(context.params, param_leaves.arrays)
    stored = _with_true_dtypes(param_leaves or grad_leaves, context)
    return Inputs(grad_leaves, param_leaves, _behind(context.grads, grad_arrays), weights, stored, context, {}, {})


def _with_true_dtypes(leaves: Leaves, context: WrapperContext) -> Leaves:
    """Puts an abstract array of the stored dtype in place of each float32 view."""
    arrays = dict(leaves.arrays)
    for path, dtype in context.half_dtypes:
        if path in arrays:
            arrays[path] = abstract(arrays[path]).update(dtype=dtype)
    return dataclasses.replace(leaves, arrays=arrays)


def _behind(views: Views, arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The originals, if `arrays` are a wrapper's views that only widen them."""
    if views.are(arrays) and not views.factors:
        return {path: views.originals[path] for path in arrays}
    return arrays


def _checked_gradients(grad_leaves: Leaves, param_leaves: Leaves) -> dict[str, jax.Array]:
    if unknown := [path for path in grad_leaves.arrays if path not in param_leaves.nodes]:
        raise ValueError(f"The gradients have {quote_paths(unknown)}, which the parameters lack. {_SAME_TREE}")
    if absent := [path for path in param_leaves.arrays if not _is_covered(path, grad_leaves)]:
        raise ValueError(f"The parameters have {quote_paths(absent)}, which the gradients lack. {_SAME_TREE}")
    return {
        path: _checked_gradient(path, grad_leaves, param)
        for path, param in param_leaves.arrays.items()
        if unbox(grad_leaves.nodes.get(path)) is not None
    }


def check_state_shapes(owner: str, expected: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Raises unless `stored` has an array of the `expected` shape at every path."""
    wrong = {
        path: f"needs {shape}, has {stored[path].shape if path in stored else 'none'}"
        for path, shape in expected.items()
        if path not in stored or stored[path].shape != shape
    }
    if wrong:
        raise ValueError(
            f"The state of {owner} does not fit {quote_paths(wrong)} (the first {next(iter(wrong.values()))}). "
            "It was made for other parameters or settings: call init again, or restore it with a Checkpointer."
        )


def value_at(setting: optax.ScalarOrSchedule, step: jax.Array) -> jax.Array:
    """Reads a setting that may be a number or a schedule."""
    value = as_float(setting(step) if callable(setting) else setting)
    if value.ndim:
        raise ValueError(f"A rate or schedule must give one number, got shape {value.shape}. Use jax.vmap to sweep.")
    return value


_SAME_TREE = "Pass the same tree to init, to jax.grad and to update."


def _is_covered(path: str, grads: Leaves) -> bool:
    """Whether the gradients hold this path, or None in place of a subtree that contains it."""
    return path in grads.nodes or lookup_by_prefix(grads.nodes, path, default=False) is None


def _checked_gradient(path: str, grads: Leaves, param: jax.Array) -> jax.Array:
    grad = grads.arrays.get(path, unbox(grads.nodes[path]))
    if jnp.shape(grad) != param.shape:
        raise ValueError(
            f'The gradient of "{path}" has shape {jnp.shape(grad)}, but the parameter has {param.shape}. {_SAME_TREE}'
        )
    if path not in grads.arrays:
        raise ValueError(f'The gradient of "{path}" is {jnp.result_type(grad)}. Pass a floating-point gradient.')
    if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param):
        raise ValueError(f'The gradient of "{path}" is complex, but the parameter is real. Pass its real part.')
    return grad
