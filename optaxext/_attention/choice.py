"""Chooses the fastest kernel that computes what the model does."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from optaxext._advice.mistakes import SetupWarning
from optaxext._attention import kernels
from optaxext._attention.blocks import attend_by_blocks, sharded_like
from optaxext._attention.definition import Attention
from optaxext._attention.kernels import VendorKernel
from optaxext._attention.matching import Match
from optaxext._attention.plain import CAUSAL, FULL, Plain, find_band, find_mask, find_scale
from optaxext._attention.proof import find_fault
from optaxext._attention.visibility import largest_product

Attend = Callable[[Sequence[jax.Array]], jax.Array]


@dataclasses.dataclass(frozen=True)
class Target:
    """The device to choose for. Unless it `is_certain`, the program keeps blocks for any other kind."""

    device: Any
    is_certain: bool = True


class Choice(NamedTuple):
    """`attend` takes the operands in the layout of `definition.py`."""

    kernel: str
    reason: str
    attend: Attend


def choose_kernel(match: Match, target: Target, is_sharded: bool) -> Choice:
    attention, known_sides, device = match.attention, match.known_sides(), target.device

    def by_blocks(operands: Sequence[jax.Array]) -> jax.Array:
        return attend_by_blocks(attention, operands, known_sides, device.platform, is_sharded)

    kernel = next((kernel for kernel in kernels.KERNELS if kernel.serves(device)), None)
    if kernel is None:
        return Choice("blocks", f"There is no other kernel for {device.device_kind}.", by_blocks)
    operands = [jax.ShapeDtypeStruct(own.shape, own.value.aval.dtype) for own in match.operands[:3]]
    variants = _plain_variants(match, known_sides)
    if not variants:
        reason = "It has a bias, a soft cap, a sink, dropout or a layout that the device's kernel does not take."
        return Choice("blocks", reason, by_blocks)
    is_varying = any(own.value.aval.manual_axis_type.varying for own in match.operands)
    for plain in variants:
        if objection := kernel.objection(plain, operands, device, is_sharded or is_varying):
            return Choice("blocks", objection, by_blocks)
        if fault := find_fault(kernel, plain, attention, known_sides, operands, device):
            reason = f"The {kernel.name} kernel is not used on {device.device_kind}: on a sample, {fault}."
            warnings.warn(f"{reason} Attention runs by blocks, which is right but slower.", SetupWarning, stacklevel=2)
            return Choice("blocks", reason, by_blocks)

    run = kernel if target.is_certain else functools.partial(_with_loop_for_vmap, kernel)
    attend = functools.partial(_by_kernel, run, variants, attention, by_blocks)
    if not target.is_certain:
        attend = functools.partial(_if_on, device, attend, by_blocks)
    reason = "It is a scaled product under a constant mask."
    if variants[0].has_mask:
        reason = "Blocks take over in a step whose mask leaves a query no key, or adds a bias."
    return Choice(kernel.name, reason, attend)


def _plain_variants(match: Match, known_sides: Any) -> list[Plain]:
    """One, if the mask is a constant band. Any other mask may turn out to be causal when the step runs."""
    queries, keys, values = (own.shape for own in match.operands[:3])
    grouped = [own < size for own, size in zip(keys[:-2], queries, strict=False)]
    has_heads = keys[:-1] == values[:-1] and all(own <= size for own, size in zip(keys[:-2], queries, strict=False))
    if not has_heads or grouped != sorted(grouped) or (scale := find_scale(match.attention)) is None:
        return []
    lengths = queries[-2], keys[-2]
    if known_sides is not None and (band := find_band(match.attention, lengths, known_sides)) is not None:
        return [Plain(scale, band)]
    if not match.attention.scores.sides() or _has_bias(match):
        return []
    return [Plain(scale, band, has_mask=True) for band in ([FULL, CAUSAL] if lengths[0] == lengths[1] else [FULL])]


def _has_bias(match: Match) -> bool:
    """Floats that differ between heads are a bias. Others may be a mask, which the step finds out when it runs."""
    if match.attention.scores.tables():
        return True
    leading = match.operands[1].shape[:-2]
    heads = max((axis for axis, size in enumerate(leading) if size > 1), default=0)
    if heads == 0 and len(leading) > 1:
        heads = 1  # with one head of keys, the first axis is the batch
    sides = [match.operands[3 + at] for at in match.attention.scores.sides()]
    floats = [side for side in sides if jnp.issubdtype(side.value.aval.dtype, jnp.floating)]
    return any(max(side.shape[heads:-2], default=1) > 1 for side in floats)


def _by_kernel(
    kernel: Callable[..., jax.Array],
    variants: Sequence[Plain],
    attention: Attention,
    by_blocks: Attend,
    operands: Sequence[Any],
) -> jax.Array:
    queries, keys, values, *sides = operands

    def attend(plain: Plain, mask: jax.Array | None = None) -> jax.Array:
        return sharded_like(jax.typeof(queries), kernel(plain, queries, keys, values, mask).astype(attention.dtype))

    if not variants[0].has_mask:
        return attend(variants[0])
    largest = largest_product(queries, keys, attention.wide_dtype)
    mask, is_exact = find_mask(attention, *lax.stop_gradient((largest, sides)))
    mask = jnp.broadcast_to(mask, (*mask.shape[:-2], queries.shape[-2], keys.shape[-2]))
    is_causal = ~jnp.any(jnp.triu(mask, 1)) & (variants[-1].band == CAUSAL)
    branches = [functools.partial(by_blocks, operands), *(functools.partial(attend, own, mask) for own in variants)]
    is_exact &= ~_is_differentiated([side for side in sides if jnp.issubdtype(side.dtype, jnp.floating)])
    return lax.switch(jnp.where(is_exact, jnp.where(is_causal, 2, 1), 0), branches)


def _with_loop_for_vmap(kernel: VendorKernel, plain: Plain, *arrays: Any) -> jax.Array:
    """JAX's own rule for cuDNN under `vmap` fails on a mask that the heads share, and on keys that are not mapped."""

    def with_backward(queries: Any, keys: Any, values: Any, mask: Any) -> tuple[jax.Array, Any]:
        return jax.vjp(functools.partial(kernel, plain, mask=mask), queries, keys, values)

    def with_residuals(*own: Any) -> tuple[jax.Array, list[Any]]:
        # Each trace gives `backward` another structure, which a rule for `vmap` must not.
        result, backward = with_backward(*own)
        return result, jax.tree.leaves(backward)

    def forward(*own: Any) -> tuple[jax.Array, Any]:
        result, residuals = sequential_vmap(with_residuals)(*own)
        return result, jax.tree.unflatten(jax.tree.structure(jax.eval_shape(with_backward, *own)[1]), residuals)

    attend = jax.custom_vjp(lambda *own: sequential_vmap(functools.partial(kernel, plain))(*own))
    attend.defvjp(forward, sequential_vmap(lambda backward, cotangent: (*backward(cotangent), None)))
    return attend(*arrays)


@jax.custom_jvp
def _is_differentiated(arrays: Sequence[jax.Array]) -> jax.Array:
    """A learned bias that starts at zero looks like a mask, to which a kernel would give no gradient."""
    return jnp.array(False)


@_is_differentiated.defjvp
def _with_tangents(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return jnp.array(True), np.zeros((), jax.dtypes.float0)


def _if_on(device: Any, attend: Attend, otherwise: Attend, operands: Sequence[jax.Array]) -> jax.Array:
    platform = "cuda" if device.platform == "gpu" else device.platform
    return lax.platform_dependent(operands, default=otherwise, **{platform: attend})
