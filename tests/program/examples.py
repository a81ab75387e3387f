"""For each primitive with an axis rule, functions that draw a use of it: a function and its arguments.

Every axis has the same size, so that an op which is sliced along the wrong one still runs, and gives other numbers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.random import threefry2x32_p
from jax.sharding import AxisType, NamedSharding

import optaxext as ox
from optaxext._kernels.dispatch import pallas_statistics
from optaxext._math.matrix_sharding import _split_product_p
from optaxext._program.marks import DECIDED, DECIDED_BITS, MARK, Label, decided, decided_bits, mark
from optaxext._tree.axes import layout_of

SIDE = 6
CUBE = (SIDE,) * 3
NEWER = {"fma", "fmuladd", "log2", "one_minus_square"}  # than the oldest JAX that we support
MODES = ["clip", "fill", "promise_in_bounds"]


def floats(rng, shape=CUBE):
    return rng.uniform(0.1, 0.9, shape).astype(np.float32)


def integers(rng, shape=CUBE):
    return rng.integers(1, 9, shape, dtype=np.int32)


def flags(rng, shape=CUBE):
    return rng.random(shape) < 0.8


def complexes(rng, shape=CUBE):
    return floats(rng, shape) + 1j * floats(rng, shape)


def some_axes(rng):
    return tuple(sorted(rng.choice(3, rng.integers(1, 3), replace=False).tolist()))


def an_axis(rng):
    return int(rng.integers(3))


def unary(function, draw=floats):
    return lambda rng: (function, draw(rng))


def binary(function, draw=floats):
    """The second operand may be broadcast."""
    return lambda rng: (function, draw(rng), draw(rng, [CUBE, (), (SIDE, 1, SIDE)][rng.integers(3)]))


def along(function, draw=floats, axes=an_axis):
    def example(rng):
        chosen = axes(rng)
        return lambda x: function(x, chosen), draw(rng)

    return example


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((1,), ("data",), (kind,))


def product(rng):
    batched, summed = rng.integers(0, 2), rng.integers(1, 3)
    left, right = (rng.permutation(3).tolist() for _ in range(2))
    numbers = [(left[at : at + count], right[at : at + count]) for at, count in ((batched, summed), (0, batched))]
    return lambda x, y: lax.dot_general(x, y, tuple(numbers)), floats(rng), floats(rng)


def convolution(rng):
    specs = tuple("".join(rng.permutation(list(letters))) for letters in ("NCH", "OIH", "NCH"))
    groups = [{}, {"feature_group_count": 2}, {"batch_group_count": 2}][rng.integers(3)]
    kernel = [SIDE // groups.get("feature_group_count", 1) if letter == "I" else SIDE for letter in specs[1]]
    options = {"window_strides": (1,), "padding": "SAME", "dimension_numbers": specs, **groups}
    return lambda x, y: lax.conv_general_dilated(x, y, **options), floats(rng), floats(rng, kernel)


def reshape(rng):
    sizes = [(36, 6), (6, 36), (2, 3, 6, 6), (6, 12, 3), (4, 9, 6), (6, 1, 6, 6), (216,)][rng.integers(7)]
    order = rng.permutation(3).tolist() if rng.random() < 0.4 else None
    return lambda x: lax.reshape(x, sizes, order), floats(rng)


def broadcast(rng):
    axes, shape = some_axes(rng), rng.choice([1, SIDE, SIDE], 2)
    return lambda x: lax.broadcast_in_dim(x, CUBE, axes), floats(rng, shape[: len(axes)])


def indexing(function):
    """By rows, by pairs, along an axis and by windows. Some indices lie outside, if the mode allows it."""

    def example(rng):
        axis, mode, kind = an_axis(rng), MODES[rng.integers(3)], rng.integers(4)
        beyond = 2 * (mode != "promise_in_bounds")
        indices = rng.integers(-beyond, SIDE + beyond, (SIDE, SIDE), dtype=np.int32)

        def indexed(x, indices):
            options = {"mode": mode, "wrap_negative_indices": False}
            if kind == 0:
                return function(x.at[(slice(None),) * axis + (indices,)], options)
            if kind == 1:
                return function(x.at[indices[0], :, indices[1]], options)
            if kind == 2:
                return jax.vmap(lambda rows, own: function(rows.at[own], options), (axis, 0))(x, indices)
            return function(x.at[indices[0], 1:3], options)

        return indexed, floats(rng), indices

    return example


def scattered(method):
    def function(place, options):
        taken = place.get(**options)
        return getattr(place, method)(jnp.arange(taken.size, dtype=taken.dtype).reshape(taken.shape) / 64, **options)

    return indexing(function)


def ragged_product(rng):
    """One of the three products of a layer of experts. Some groups are empty, and some rows may be in none."""
    sizes, part = rng.multinomial(SIDE, np.ones(SIDE + 1) / (SIDE + 1))[:SIDE].astype(np.int32), rng.integers(3)

    def function(rows, matrices):
        result, backward = jax.vjp(lambda *both: lax.ragged_dot(*both, sizes), rows, matrices)
        return (result, *backward(rows))[part]

    return function, floats(rng, CUBE[1:]), floats(rng)


def window(function):
    def example(rng):
        axis, (size, stride, pads) = an_axis(rng), [(2, 1, (0, 1)), (1, 2, (3, 2)), (1, 1, (0, 0))][rng.integers(3)]
        settings = [
            tuple(own if at == axis else other for at in range(3))
            for own, other in ((size, 1), (stride, 1), (pads, (0, 0)))
        ]
        return lambda x: function(x, settings), floats(rng)

    return example


def pooled(start, combine):
    return lambda x, settings: lax.reduce_window(x, start, combine, *settings)


def random_bits(rng):
    dtype, key = [jnp.uint8, jnp.uint16, jnp.uint32][rng.integers(3)], jax.random.key(rng.integers(99))
    if rng.random() < 0.5:
        return lambda key: jax.random.bits(key, CUBE, dtype), key
    return jax.vmap(lambda key: jax.random.bits(key, CUBE[1:], dtype)), jax.random.split(key, SIDE)


def matrices(function):
    def example(rng):
        x = floats(rng)
        return function, x @ x.mT + np.eye(SIDE, dtype=np.float32)

    return example


def statistics(rng):
    def function(grad, rows, cols):
        return pallas_statistics(grad, rows, cols, jnp.float32(0.5), jnp.float32(1e-30), layout=layout)

    layout = layout_of(ox.Axes(stack=0), "kernel", jax.ShapeDtypeStruct((SIDE, 256, 256), jnp.float32))
    return function, floats(rng, (SIDE, 256, 256)), floats(rng, (SIDE, 256)), floats(rng, (SIDE, 256))


def sliced(x, axis):
    return lax.slice_in_dim(x, 1, 5, 2, axis)


_UNARY = """abs acos asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1 floor is_finite
    lgamma log log1p log2 logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
_BINARY = "add atan2 div eq ge gt le lt max min mul ne nextafter pow rem sub complex"
_BITWISE = "shift_left shift_right_arithmetic shift_right_logical mulhi"

EXAMPLES = {
    **{name: unary(lambda x, name=name: getattr(lax, name)(x)) for name in _UNARY.split()},
    **{name: binary(getattr(lax, name)) for name in _BINARY.split()},
    **{name: binary(getattr(lax, name), integers) for name in _BITWISE.split()},
    **{name: binary(getattr(lax, f"bitwise_{name}"), integers) for name in ("and", "or", "xor")},
    **{name: unary(getattr(lax, name), integers) for name in ("clz", "population_count")},
    **{name: unary(getattr(lax, name), complexes) for name in ("conj", "imag", "real")},
    **{name: along(getattr(lax, name)) for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort")},
    **{name: along(getattr(jnp, name)) for name in ("argmax", "argmin")},
    **{f"reduce_{name}": along(getattr(jnp, name), axes=some_axes) for name in ("max", "min", "prod", "sum")},
    **{name: binary(getattr(lax, f"{name}_p").bind) for name in ("eq_to", "le_to", "lt_to")},
    **{name: binary(lambda x, y, name=name: getattr(lax, name)(x, y, x)) for name in ("fma", "fmuladd")},
    DECIDED: unary(decided),
    DECIDED_BITS: lambda rng: (lambda x: decided_bits(x > 0.5, 1), floats(rng, (SIDE, 32, SIDE))),
    MARK: unary(lambda x: mark(x, Label.LOSS)),
    "acosh": unary(lambda x: lax.acosh(x + 1)),
    "adafactor_statistics": statistics,
    "add_any": unary(jax.grad(lambda x: jnp.sum(x * x))),
    "bitcast_convert_type": along(lax.bitcast_convert_type, axes=lambda rng: rng.choice(["int32", "uint8"])),
    "broadcast_in_dim": broadcast,
    "cholesky": matrices(jnp.linalg.cholesky),
    "clamp": binary(lambda x, y: lax.clamp(jnp.float32(0.3), x, jnp.broadcast_to(y, CUBE))),
    "concatenate": along(lambda x, axis: jnp.concatenate([sliced(x, axis), x * 2], axis)),
    "conv_general_dilated": convolution,
    "convert_element_type": unary(lambda x: x.astype(jnp.bfloat16)),
    "copy": unary(jnp.copy),
    "device_put": unary(lambda x: jax.device_put(x, jax.memory.Space.Device)),
    "dot_general": product,
    "dynamic_slice": along(lambda x, axis: lax.dynamic_slice_in_dim(x, jnp.int32(5), 2, axis)),
    "dynamic_update_slice": along(
        lambda x, axis: lax.dynamic_update_slice_in_dim(x, sliced(x, axis), jnp.int32(3), axis)
    ),
    "eigh": matrices(jnp.linalg.eigh),
    "gather": indexing(lambda place, options: place.get(**options, fill_value=7.0)),
    "integer_pow": unary(lambda x: x**3),
    "iota": along(lambda x, axis: lax.broadcasted_iota(x.dtype, CUBE, axis)),
    "layout_constraint": unary(lambda x: with_layout_constraint(x, Layout((0, 1, 2)))),
    "name": unary(lambda x: checkpoint_name(x, "kept")),
    "not": unary(lax.bitwise_not, flags),
    "one_minus_square": unary(jax.grad(lambda x: jnp.sum(jnp.tanh(x)))),
    "optimization_barrier": binary(lambda x, y: lax.optimization_barrier((x, y))),
    "pad": along(lambda x, axis: lax.pad(x, 0.5, [(1, -1, 0) if at == axis else (0, 0, 0) for at in range(3)])),
    "qr": matrices(jnp.linalg.qr),
    "ragged_dot_general": ragged_product,
    "random_bits": random_bits,
    "reduce": along(lambda x, axes: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, axes), axes=some_axes),
    "reduce_and": along(jnp.all, flags, some_axes),
    "reduce_or": along(lambda x, axes: jnp.any(~x, axes), flags, some_axes),
    "reduce_precision": unary(lambda x: lax.reduce_precision(x, 5, 4)),
    "reduce_window_max": window(pooled(-np.inf, lax.max)),
    "reduce_window_min": window(pooled(np.inf, lax.min)),
    "reduce_window_sum": window(pooled(0.0, lax.add)),
    "reshape": reshape,
    "reshard": unary(lambda x: jax.sharding.reshard(x, NamedSharding(mesh(AxisType.Explicit), jax.P("data")))),
    "rev": along(lax.rev, axes=some_axes),
    "scatter": scattered("set"),
    "scatter-add": scattered("add"),
    "scatter-max": scattered("max"),
    "scatter-min": scattered("min"),
    "scatter-mul": scattered("multiply"),
    "scatter-sub": scattered("subtract"),
    "select_and_scatter_add": window(
        lambda x, own: jax.grad(lambda x: jnp.sum(pooled(-np.inf, lax.max)(x, own) ** 2))(x)
    ),
    "select_n": binary(lambda x, y: lax.select_n(x > y, x, x * 2)),
    "sharding_constraint": unary(lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh(), jax.P("data")))),
    "slice": along(sliced),
    "split": along(lambda x, axis: lax.split(x, (2, 4), axis)),
    "split_product": unary(lambda x: _split_product_p.bind(x, mesh=mesh().abstract_mesh, dealt=((),))),
    "squeeze": along(lambda x, axis: lax.squeeze(jnp.expand_dims(x, axis), (axis,))),
    "stack": along(lambda x, axis: jnp.stack([x * 2] + [x] * (SIDE - 1), axis)),
    "stop_gradient": unary(lax.stop_gradient),
    "svd": matrices(jnp.linalg.svd),
    "threefry2x32": unary(lambda x: threefry2x32_p.bind(*(x.astype(np.uint32) + at for at in range(4))), integers),
    "tile": along(lambda x, axis: jnp.tile(x, [1 + (at == axis) for at in range(3)])),
    "top_k": along(lambda x, axis: lax.top_k(x, SIDE, axis=axis)),
    "transpose": along(lax.transpose, axes=lambda rng: [(1, 2, 0), (2, 0, 1), (0, 2, 1)][rng.integers(3)]),
    "triangular_solve": matrices(lambda x: lax.linalg.triangular_solve(x, x + 1)),
    "unstack": along(lambda x, axis: jnp.unstack(x, axis=axis)),
    "xla_metadata_value": unary(lambda x: set_xla_metadata(x, note="kept")),
}

# These need a shard_map around them.
COLLECTIVES = {
    "pmax": lambda x: lax.pmax(x, "data"),
    "pmin": lambda x: lax.pmin(x, "data"),
    **dict.fromkeys(["psum", "psum_invariant", "pvary"], lambda x: x * lax.psum(x, "data")),
}
