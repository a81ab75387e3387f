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
from optaxext._protocol.descriptions import outermost, unpack
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.notes import Notes, notes_of
from optaxext._protocol.wrapping import init_inner
from optaxext._tree.layout import Layout
from optaxext._tree.memory import on_device
from optaxext._tree.parts import join, part_shapes, split
from optaxext._tree.paths import Leaves

Divisors = dict[str, tuple[Divisor, ...]]

# Of a leaf's mean moment. Without a floor, the first gradient of a rare token's row would outweigh the whole model.
_FLOOR = 1e-2


def divisor_reader(inner: optax.GradientTransformation) -> Callable[[Inputs, Any, Mapping[str, jax.Array]], Divisors]:
    """Returns a function of the inputs, the state of `inner` and the gradients, which gives each gradient's divisors.

    Factors do not say which axes they are of, so it traces `init` for its notes, once for each tree.
    """
    known: dict[Any, Notes] = {}

    def notes_for(leaves: Leaves) -> Notes:
        shapes = tuple((path, leaf.shape) for path, leaf in leaves.arrays.items())
        if shapes not in known:
            known[shapes] = notes_of(lambda: init_inner(inner, *_placeholders(leaves)))
        return known[shapes]

    def read(inputs: Inputs, state: Any, grads: Mapping[str, jax.Array]) -> Divisors:
        found: Divisors = {}  # the first link that has moments for a leaf wins
        for own in outermost(unpack(state), _has_moments):
            if isinstance(own, FactoredMomentsState):
                found = _of_factored_moments(own, notes_for(inputs.stored), grads) | found
                continue
            for path, nu in _arrays(own.nu).items():
                if path in grads and path not in found and nu.shape == grads[path].shape:
                    found[path] = _floored((nu.real,), grads[path])
        return {path: found.get(path) or _floored((jnp.zeros(()),), grad) for path, grad in grads.items()}

    return read


def _of_factored_moments(state: FactoredMomentsState, notes: Notes, grads: Mapping[str, jax.Array]) -> Divisors:
    full, rows, cols = _arrays(state.full), _arrays(state.rows), _arrays(state.cols)

    def of_part(key: str, grad: jax.Array, layout: Layout) -> tuple[Divisor, ...]:
        # Adafactor keeps a flag in the moments' sign.
        if key in full:
            return _floored((jnp.abs(full[key]),), grad)
        return _floored(_factors(jnp.abs(rows[key]), cols[key], layout), grad)

    found: Divisors = {}
    for path in sorted(grads.keys() & notes.get("layout", {}).keys()):
        grad, parts = grads[path], notes.get("split", {}).get(path)
        keys = part_shapes(path, grad.shape, parts)
        if not all(key in full or key in rows for key in keys):
            continue
        if parts is None:
            found[path] = of_part(path, grad, notes["layout"][path])
            continue
        # Each part has row factors of its own, so no two factors serve the whole.
        layouts = [layout for _, layout in notes["parts"][path]]
        by_part = list(map(of_part, keys, split(grad, parts), layouts))
        no_floor = jnp.zeros((), by_part[0][0].floor.dtype)
        found[path] = (Divisor(join(list(map(_product, by_part)), parts, grad), no_floor),)
    return found


def _product(divisors: tuple[Divisor, ...]) -> jax.Array:
    return functools.reduce(jnp.multiply, [moment + floor for moment, floor in divisors])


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
