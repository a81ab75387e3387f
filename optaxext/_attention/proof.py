"""Checks a vendor's kernel on the user's device before it is used, since such kernels have had faults at some sizes."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.backend import backends

from optaxext._attention import formulas
from optaxext._attention.blocks import attend_by_blocks
from optaxext._attention.definition import Attention, Shape
from optaxext._attention.kernels import VendorKernel
from optaxext._attention.plain import CAUSAL, Plain
from optaxext._attention.visibility import outside_traces

_TOLERANCE = 0.04  # of the error's norm over the value's, which is five times bfloat16's epsilon
_faults: dict[Hashable, str | None] = {}


def find_fault(
    kernel: VendorKernel,
    plain: Plain,
    attention: Attention,
    known_sides: Sequence[np.ndarray] | None,
    operands: Sequence[Any],
    device: Any,
) -> str | None:
    """What goes wrong on a sample that has the real lengths and widths and few heads, or None.

    The kernel's result and gradients are compared with those of the model's own ops, run by blocks. On a device that
    can only be compiled for, the kernel is just traced.
    """
    shapes, dtype = _sample_shapes([operand.shape for operand in operands]), operands[0].dtype
    key = kernel, plain, attention, shapes, dtype, device
    if key in _faults:
        return _faults[key]
    if plain.has_mask or known_sides is None:
        attention, sides = _masked_sample(plain, shapes, attention.dtype)
    else:
        sides = [side[tuple(map(slice, shapes[0][:-2]))] for side in known_sides]

    def by_kernel(operands: Sequence[jax.Array], sides: Sequence[jax.Array]) -> jax.Array:
        return kernel(plain, *operands, *(sides if plain.has_mask else ()))

    def by_blocks(operands: Sequence[jax.Array], sides: Sequence[jax.Array]) -> jax.Array:
        return attend_by_blocks(attention, [*operands, *sides], None, device.platform, is_sharded=False)

    try:
        arrays = _sample_arrays(shapes, dtype, plain.scale)
        _faults[key] = outside_traces(lambda: _compared(by_kernel, by_blocks, (*arrays, sides), device))
    except Exception as error:  # drivers and compilers fail in many ways, and blocks need neither
        _faults[key] = f"it fails ({type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''})"
    return _faults[key]


def _sample_shapes(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    """Two of the keys' heads, and one sequence. Each keeps all its queries' heads, on which a kernel may depend."""
    shared = [axis for axis, size in enumerate(shapes[1][:-2]) if size > 1]
    sizes = dict.fromkeys(shared, 1) | dict.fromkeys(shared[-1:], 2)
    return tuple(tuple(sizes.get(axis, size) for axis, size in enumerate(shape)) for shape in shapes)


def _sample_arrays(shapes: Sequence[Shape], dtype: Any, scale: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Operands whose scores have a deviation of 1, and a cotangent."""
    rng, deviation = np.random.default_rng(0), 1 / math.sqrt(scale * math.sqrt(shapes[0][-1]))
    operands = [
        (rng.standard_normal(shape, np.float32) * own).astype(dtype)
        for shape, own in zip(shapes, [deviation, deviation, 1], strict=True)
    ]
    return operands, rng.standard_normal((*shapes[0][:-1], shapes[2][-1]), np.float32)


def _masked_sample(plain: Plain, shapes: Sequence[Shape], dtype: Any) -> tuple[Attention, list[np.ndarray]]:
    """For a mask that is only known when the step runs: one with padding at the end, and holes."""
    queries, keys = np.ogrid[: shapes[0][-2], : shapes[1][-2]]
    mask = (keys == 0) | ((keys < 0.8 * keys.size) & (queries % 7 != keys % 7))
    if plain.band == CAUSAL:
        mask &= keys <= queries
    scaled = [formulas.argument(np.float32), formulas.constant(plain.scale, np.float32)]
    cases = [formulas.constant(-np.inf, np.float32), formulas.op_formula(lax.mul, scaled)]
    scores = formulas.op_formula(lax.select_n, [formulas.side(0, bool, along_keys=True), *cases])
    return Attention(scores, dtype), [mask.reshape((1,) * (len(shapes[0]) - 2) + mask.shape)]


def _compared(by_kernel: Callable[..., Any], by_blocks: Callable[..., Any], sample: Any, device: Any) -> str | None:
    def with_gradients(attend: Callable[..., Any], operands: Any, cotangent: Any, sides: Any) -> list[jax.Array]:
        result, backward = jax.vjp(lambda own: attend(own, sides).astype(jnp.float32), operands)
        return [result, *backward(cotangent)[0]]

    if not _is_attached(device):
        jax.eval_shape(functools.partial(with_gradients, by_kernel), *sample)
        return None
    sample = jax.device_put(sample, device)
    found, expected = (jax.jit(functools.partial(with_gradients, own))(*sample) for own in (by_kernel, by_blocks))
    names = "result", "gradient of the queries", "gradient of the keys", "gradient of the values"
    for name, own, right in zip(names, jax.device_get(found), jax.device_get(expected), strict=True):
        own, right = own.astype(np.float32), right.astype(np.float32)
        if not np.linalg.norm(own - right) <= _TOLERANCE * np.linalg.norm(right):
            return f"its {name} is off by {np.linalg.norm(own - right) / np.linalg.norm(right):.0%}"
    return None


def _is_attached(device: Any) -> bool:
    return any(device.client is backend for backend in backends().values())
