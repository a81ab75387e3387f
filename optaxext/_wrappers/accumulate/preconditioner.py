"""The second moments that an optimizer divides by, read from its state so that a rule can measure as it does."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._links.factored_moments import FactoredMomentsState
from optaxext._math.angles import Divisor
from optaxext._math.reads import Reader, abs_square, mean_over, read_apart, spread
from optaxext._protocol.declarations import Declarations, declared_by
from optaxext._protocol.descriptions import outermost, unpack
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.wrapping import init_inner
from optaxext._tree.layout import Layout
from optaxext._tree.memory import on_device
from optaxext._tree.parts import join, part_shapes, split
from optaxext._tree.paths import Leaves

Divisors = dict[str, tuple[Divisor, ...]]

# Of a leaf's mean moment. Without a floor, the first gradient of a rare token's row would outweigh the whole model.
_FLOOR = 1e-2


def divisor_reader(inner: optax.GradientTransformation) -> Callable[[Inputs, Any, Mapping[str, jax.Array]], Divisors]:
    """A function of the inputs, the state of `inner` and the gradients. It traces `init` once for each tree."""
    known: dict[Any, Declarations] = {}

    def declared(leaves: Leaves) -> Declarations:
        key = tuple((path, leaf.shape) for path, leaf in leaves.arrays.items())
        if key not in known:
            known[key] = declared_by(lambda: init_inner(inner, *_placeholders(leaves)))
        return known[key]

    def read(inputs: Inputs, state: Any, grads: Mapping[str, jax.Array]) -> Divisors:
        found: Divisors = {}
        for own in outermost(unpack(state), _has_moments):
            if isinstance(own, FactoredMomentsState):
                moments = {field: _arrays(getattr(own, field)) for field in ("full", "rows", "cols")}
                found = _of_our_moments(moments, declared(inputs.stored), grads) | found
            else:
                full = {path: nu.real for path, nu in _arrays(own.nu).items() if path in grads and path not in found}
                found |= {
                    path: _floored((nu,), grads[path]) for path, nu in full.items() if nu.shape == grads[path].shape
                }
        return {path: found.get(path) or _floored((jnp.zeros(()),), grad) for path, grad in grads.items()}

    return read


def _of_our_moments(moments: Mapping[str, Any], declared: Declarations, grads: Mapping[str, jax.Array]) -> Divisors:
    def of_part(key: str, grad: jax.Array, layout: Layout) -> tuple[Divisor, ...]:
        # Adafactor keeps a flag in the moments' sign.
        if key in moments["full"]:
            return _floored((jnp.abs(moments["full"][key]),), grad)
        return _floored(_factors(jnp.abs(moments["rows"][key]), moments["cols"][key], layout), grad)

    found: Divisors = {}
    for path in sorted(grads.keys() & declared.layouts.keys()):
        grad, parts = grads[path], declared.parts[path]
        shapes = part_shapes(path, grad.shape, parts)
        if all(key in moments["full"] or key in moments["rows"] for key in shapes):
            each = list(map(of_part, shapes, split(grad, parts), declared.layouts[path]))
            if parts is None:
                found[path] = each[0]
            else:
                # Each part has row factors of its own, so no two factors serve the whole.
                products = [functools.reduce(jnp.multiply, (moment + floor for moment, floor in own)) for own in each]
                found[path] = (Divisor(join(products, parts, grad), jnp.zeros((), each[0][0].floor.dtype)),)
    return found


def _placeholders(leaves: Leaves) -> tuple[Leaves, Mapping[str, jax.Array]]:
    arrays = {path: jnp.zeros(leaf.shape, leaf.dtype) for path, leaf in leaves.arrays.items()}
    return Leaves.of(leaves.only(arrays)), arrays


def _has_moments(node: Any) -> bool:
    """Optax calls a second moment `nu`."""
    return isinstance(node, FactoredMomentsState) or (isinstance(node, tuple) and "nu" in getattr(node, "_fields", ()))


def _arrays(tree: Any) -> dict[str, jax.Array]:
    return {path: on_device(array) for path, array in Leaves.of(tree).arrays.items()}


def _factors(rows: jax.Array, cols: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """Two arrays whose product is the moment. The second has a mean of 1."""
    rows, cols = spread(rows, layout.row_axes, layout.axes), spread(cols, layout.col_axes, layout.axes)
    level = jnp.expand_dims(mean_over(cols, layout.cols), layout.cols)
    return rows, jnp.where(level > 0, cols / jnp.where(level > 0, level, 1), 1)


def _floored(moments: tuple[jax.Array, ...], grad: jax.Array) -> tuple[Divisor, ...]:
    """A leaf that has no moment, or none yet, is divided by the RMS of its gradient."""
    level, own = jnp.mean(moments[0]), jnp.mean(abs_square(*read_apart(Reader.PRECONDITIONER, grad)))
    floor = jnp.where(level > 0, _FLOOR * level, own.astype(level.dtype))
    floors = jnp.maximum(floor, jnp.finfo(floor.dtype).tiny), jnp.asarray(_FLOOR, floor.dtype)
    return tuple(map(Divisor, moments, floors))
