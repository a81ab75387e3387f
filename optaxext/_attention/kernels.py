"""The vendors' attention kernels: what each takes, and how to call it."""

import abc
import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._attention.plain import CAUSAL, FULL, Plain

_AMPERE = 8


class VendorKernel(abc.ABC):
    name: ClassVar[str]

    @abc.abstractmethod
    def serves(self, device: Any) -> bool: ...

    @abc.abstractmethod
    def objection(self, plain: Plain, operands: Sequence[Any], device: Any, is_sharded: bool) -> str | None:
        """Why it cannot take these queries, keys and values, or None if it can."""

    @abc.abstractmethod
    def attend(self, plain: Plain, queries: Any, keys: Any, values: Any, mask: Any) -> jax.Array:
        """On [batch, positions, heads, features], with a mask of [batch or 1, heads or 1, queries, keys]."""

    def __call__(self, plain: Plain, queries: Any, keys: Any, values: Any, mask: Any = None) -> jax.Array:
        """`attend` in the layout of `definition.py`. The last leading axis that the keys have is their heads."""
        leading = queries.shape[:-2]
        split = max((axis for axis, size in enumerate(keys.shape[:-2]) if size > 1), default=0)
        if split == 0 and len(leading) > 1 and mask is not None and mask.shape[0] > 1:
            split = 1  # one head of keys for each sequence, whose mask need not be repeated for the queries' heads

        def by_heads(array: jax.Array) -> jax.Array:
            moved = jnp.moveaxis(array, -2, split)
            return moved.reshape(math.prod(leading[:split]), array.shape[-2], -1, array.shape[-1])

        if mask is not None:
            parts = [(mask.shape[:split], leading[:split]), (mask.shape[split:-2], leading[split:])]
            batch, heads = (own if math.prod(own) == 1 else whole for own, whole in parts)
            lengths = queries.shape[-2], keys.shape[-2]
            mask = jnp.broadcast_to(mask, (*batch, *heads, *lengths)).reshape(math.prod(batch), -1, *lengths)
        result = self.attend(plain, by_heads(queries), by_heads(keys), by_heads(values), mask)
        return jnp.moveaxis(result.reshape(*leading[:split], queries.shape[-2], *leading[split:], -1), split, -2)


@dataclasses.dataclass(frozen=True)
class Cudnn(VendorKernel):
    name = "cudnn"

    def serves(self, device: Any) -> bool:
        return _generation(device) >= _AMPERE

    def objection(self, plain: Plain, operands: Sequence[Any], device: Any, is_sharded: bool) -> str | None:
        (length, width), (count, value_width) = operands[0].shape[-2:], operands[2].shape[-2:]
        if {operand.dtype for operand in operands} not in ({jnp.dtype(jnp.bfloat16)}, {jnp.dtype(jnp.float16)}):
            return "cuDNN takes half precision only."
        widest = 256 if _generation(device) > _AMPERE else 128
        if width != value_width or width % 8 or width > widest:
            return f"cuDNN takes keys and values of one width, which is a multiple of 8 up to {widest}."
        if plain.has_mask and (length % 2 or count % 2):
            return "cuDNN takes a mask at even lengths only."
        if plain.band != FULL and (plain.band.after != 0 or length != count or (plain.band.before or 0) < 0):
            return "cuDNN takes causal windows only."
        return None

    def attend(self, plain: Plain, queries: Any, keys: Any, values: Any, mask: Any) -> jax.Array:
        mesh = jax.typeof(queries).sharding.mesh
        batch, heads = _split_of(mesh, len(keys), keys.shape[2])

        def placed(array: jax.Array, *spec: Any) -> jax.Array:
            """cuDNN fails to compile unless all its arrays are split alike, which XLA's own choice need not be."""
            spec = tuple(names if size > 1 else None for names, size in zip(spec, array.shape, strict=False))
            is_split = math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1
            return lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P(*spec))) if is_split else array

        result = jax.nn.dot_product_attention(
            placed(queries, batch, None, heads),
            placed(keys, batch, None, heads),
            placed(values, batch, None, heads),
            mask=None if mask is None else placed(mask, batch, heads),
            scale=plain.scale,
            is_causal=plain.band != FULL,
            local_window_size=None if plain.band.before is None else (plain.band.before, 0),
            implementation="cudnn",
        )
        return placed(result, batch, None, heads)


def _split_of(mesh: Any, sequences: int, heads: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The Auto axes of `mesh` that split the batch, and those that split the heads. Any other repeats the work."""
    of_batch, of_heads = [], []
    for name in mesh.auto_axes:
        if sequences % mesh.shape[name] == 0:
            of_batch.append(name)
            sequences //= mesh.shape[name]
        elif heads % mesh.shape[name] == 0:
            of_heads.append(name)
            heads //= mesh.shape[name]
    return tuple(of_batch), tuple(of_heads)


def _generation(device: Any) -> int:
    """The major compute capability of an NVIDIA GPU, or else 0. AMD's give a name in place of a number."""
    capability = re.fullmatch(r"(\d+)\.\d+", str(getattr(device, "compute_capability", "")))
    return int(capability[1]) if capability else 0


@dataclasses.dataclass(frozen=True)
class Splash(VendorKernel):
    name = "splash"
    interpret: bool = False

    def serves(self, device: Any) -> bool:
        return bool(device.platform == "tpu")

    def objection(self, plain: Plain, operands: Sequence[Any], device: Any, is_sharded: bool) -> str | None:
        if is_sharded:
            return "The splash kernel runs on one device, or inside a shard_map with check_vma=False."
        if plain.has_mask:
            return "The splash kernel takes a mask that is a constant window."
        if len({operand.dtype for operand in operands}) > 1 or operands[0].dtype not in (jnp.bfloat16, jnp.float32):
            return "The splash kernel takes bfloat16 or float32."
        if any(operand.shape[-2] % 128 for operand in operands):
            return "The splash kernel takes lengths that are multiples of 128."
        return None

    def attend(self, plain: Plain, queries: Any, keys: Any, values: Any, mask: Any) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas takes long to load

        lengths = queries.shape[1], keys.shape[1]
        if plain.band == FULL:
            band: Any = splash.FullMask(lengths)
        else:
            band = splash.CausalMask(lengths) if plain.band == CAUSAL else splash.LocalMask(lengths, plain.band, 0)
        rows, columns = (math.gcd(length, 512) for length in lengths)
        sizes = splash.BlockSizes(
            block_q=rows,
            block_kv=columns,
            block_q_dkv=rows,
            block_kv_dkv=columns,
            block_q_dq=rows,
            block_kv_dq=columns,
        )
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([band] * queries.shape[2]), block_sizes=sizes, interpret=self.interpret
        )
        scaled = (queries.astype(jnp.float32) * plain.scale).astype(queries.dtype)
        return jax.vmap(kernel)(*(array.swapaxes(1, 2) for array in (scaled, keys, values))).swapaxes(1, 2)


KERNELS: list[VendorKernel] = [Cudnn(), Splash()]
