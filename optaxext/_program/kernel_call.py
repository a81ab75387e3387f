"""A function of batches of matrices as one op, so that no pass spends time in its loops or takes them apart.

All its operands have one rank. Their last two axes are the matrices', and the others broadcast.
"""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optaxext._program.calls import KERNEL

_NO_MESH = jax.sharding.AbstractMesh((), ())


class Kernel(Protocol):
    """It must take any number of leading axes of any size."""

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]: ...

    def __hash__(self) -> int: ...

    def differentiable(self) -> "Kernel":
        """The same function with loops of a known length, which JAX can differentiate in reverse."""

    def flops(self, shapes: Sequence[tuple[int, ...]]) -> int:
        """The arithmetic of its products."""

    def held_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int:
        """Its temporaries."""


def call_kernel(function: Kernel, *operands: Any) -> list[jax.Array]:
    """Inside `shard_map`, the operands must vary along the same axes of the mesh."""
    return list(_kernel_p.bind(*operands, function=function))


def _without_mesh(avals: Sequence[Any]) -> tuple[Any, ...]:
    """The function is traced without shardings, which the compiler then infers from its operands."""
    return tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals)


@functools.lru_cache(256)
def _traced(function: Kernel, avals: tuple[Any, ...]) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.make_jaxpr(lambda *operands: function(*operands))(*avals)


def _result_types(*avals: Any, function: Kernel) -> list[Any]:
    """Each leading axis is sharded as the operands' is."""
    meshed = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    specs = [
        next(filter(None, names), None) for names in zip(*(aval.sharding.spec[:-2] for aval in avals), strict=True)
    ]
    results = []
    for aval in _traced(function, _without_mesh(avals)).out_avals:
        spec = jax.P(*(names if size > 1 else None for names, size in zip(specs, aval.shape, strict=False)), None, None)
        sharding = meshed.sharding.update(spec=spec)
        results.append(meshed.update(shape=aval.shape, dtype=aval.dtype, weak_type=False, sharding=sharding))
    return results


def _run(*operands: Any, function: Kernel) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(function, *operands)


def _lower(context: Any, *operands: Any, function: Kernel) -> Any:
    closed = _traced(function, _without_mesh(context.avals_in))
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        lower = mlir.lower_fun(functools.partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts))
        return lower(context.replace(avals_in=closed.in_avals, avals_out=closed.out_avals), *operands)


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, function: Kernel) -> tuple[Any, Any]:
    """One more leading axis. Every operand gets it, or a gradient would be summed over it."""
    if all(dim is None for dim in dims):
        results = call_kernel(function, *operands)
        return results, [None] * len(results)
    in_front = jax.vmap(lambda *same: same, tuple(dims), axis_size=axis.size)(*map(jnp.asarray, operands))
    results = call_kernel(function, *in_front)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Kernel) -> Any:
    inlined = function.differentiable()
    return jax.jvp(lambda *same: list(inlined(*same)), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_jitted = jax.jit(call_kernel, static_argnums=0)
_kernel_p = Primitive(KERNEL)
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(_result_types)
mlir.register_lowering(_kernel_p, _lower)
batching.fancy_primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _jvp
