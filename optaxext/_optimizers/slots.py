"""The slots of a rule, which it sees as wide floats however they are stored."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optaxext._math.blocks import block_of, decode, encode
from optaxext._optimizers.momentum import is_short_in_range, keep_where_nan, rounding_key, rounding_noise
from optaxext._protocol.descriptions import description_of
from optaxext._protocol.rule import Leaf, Slots, StoredArray
from optaxext._tree.checks import float_dtype
from optaxext._tree.dtypes import statistics_dtype, update_dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class Slot:
    """One array of a leaf's state. It starts at zero, and is sharded as the leaf's axes that it keeps are.

    ```python
    from optaxext import extend

    def slots(leaf):
        return {"momentum": extend.Slot(dtype="int8"), "by_layer": extend.Slot(axes=leaf.layout.stack)}
    ```

    Args:
        axes: The leaf's axes that it keeps, in rising order. None keeps all.
        dtype: How it is stored; the rule always sees float32 or wider. None stores just that. With "int8", or a float
            as short in range as float16, a slot x is rounded at random to blocks of codes with a scale each. It must
            then keep all axes, and the state needs the fields x_codes and x_scales. Complex leaves ignore it.
    """

    axes: tuple[int, ...] | None = None
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if not (self.axes is None or (isinstance(self.axes, tuple) and all(type(axis) is int for axis in self.axes))):
            raise ValueError(f"axes must be a tuple of axes or None, got {self.axes!r}. Pass leaf.layout.stack, say.")
        if self.dtype is not None:
            is_int8 = self.dtype in ("int8", jnp.int8)
            object.__setattr__(self, "dtype", jnp.dtype("int8") if is_int8 else float_dtype("dtype", self.dtype))


def stored_arrays(state: Any, slots: Mapping[str, Any], leaf: Leaf) -> dict[str, StoredArray]:
    """Our own rules also name arrays that they read and write as they are stored."""
    arrays: dict[str, StoredArray] = {}
    for name, slot in slots.items():
        if isinstance(slot, StoredArray):
            arrays[name] = slot
            continue
        if not isinstance(slot, Slot):
            raise ValueError(f'slots must map names to Slots, but "{name}" is {slot!r}. Pass Slot().')
        own = _arrays_of(name, slot, leaf)
        if missing := [field for field in own if field not in description_of(state).mirrors]:
            fields = " and ".join(f"`{field}: dict[str, jax.Array]`" for field in missing)
            raise ValueError(f'{state.__name__} has no field for the slot "{name}". Add {fields} to it.')
        arrays |= own
    return arrays


def read_slots(stored: Slots, names: Collection[str], leaf: Leaf) -> Slots:
    slots = dict(stored)
    for name in names:
        value = slots[name] if name in slots else decode(slots.pop(f"{name}_codes"), slots.pop(f"{name}_scales"))
        slots[name] = value if jnp.iscomplexobj(value) else value.astype(statistics_dtype(leaf))
    return slots


def written_slots(new: Slots, stored: Slots, names: Collection[str], leaf: Leaf, count: jax.Array) -> Slots:
    slots = dict(new)
    for name in names:
        if name not in stored:
            old, block = stored[f"{name}_codes"], block_of(leaf.shape, leaf.layout.within_layer)
            noise = rounding_noise(rounding_key(count), old, leaf.layout)
            value = jnp.asarray(slots.pop(name), stored[f"{name}_scales"].dtype)
            codes, slots[f"{name}_scales"] = encode(value, block, old.dtype, noise)
            slots[f"{name}_codes"] = keep_where_nan(value, codes, old)
    return slots


def _arrays_of(name: str, slot: Slot, leaf: Leaf) -> dict[str, StoredArray]:
    ndim = len(leaf.shape)
    axes = slot.axes and tuple(axis + ndim if axis < 0 else axis for axis in slot.axes)
    if axes and list(axes) != sorted(set(axes) & set(range(ndim))):
        raise ValueError(
            f'The slot "{name}" keeps the axes {slot.axes}, which do not fit a leaf of shape {leaf.shape}. List them '
            "in rising order, and pass a function of the leaf as slots."
        )
    if slot.dtype is None or jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        return {name: StoredArray(axes, update_dtype(leaf) if axes is None else None)}
    if not is_short_in_range(jnp.dtype(slot.dtype)):
        return {name: StoredArray(axes, slot.dtype)}
    if axes is not None:
        raise ValueError(f'The slot "{name}" is stored in blocks of {slot.dtype}, so it must keep all axes. Omit one.')
    block = block_of(leaf.shape, leaf.layout.within_layer)
    return {f"{name}_codes": StoredArray(dtype=slot.dtype), f"{name}_scales": StoredArray(block=block)}
