"""Compensated summation of updates into half-precision weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optaxext._math.reads import Gradient
from optaxext._math.residues import step_with_byte, step_with_float
from optaxext._math.rounding import even_noise, next_count
from optaxext._protocol.descriptions import describes
from optaxext._protocol.driver import from_rule
from optaxext._protocol.rule import Leaf, LeafRule, Slots, Stepped, StoredArray
from optaxext._tree.checks import check_choice
from optaxext._tree.dtypes import is_half, widen


@describes(mirrors=("compensation",), rounds=True, optional=True, first={"*": 0})
class KahanSummationState(NamedTuple):
    """What each half-precision parameter has yet to receive, by path, in float32."""

    compensation: dict[str, jax.Array]


@describes(mirrors=("residue",), rounds=True, optional=True, first={"*": 0})
class ByteResidueState(NamedTuple):
    """The same in one byte a weight. The count drives the dither with which that byte is rounded."""

    count: jax.Array  # type: ignore[assignment]
    residue: dict[str, jax.Array]


def kahan_summation(dtype: DTypeLike | None = None) -> optax.GradientTransformationExtraArgs:
    """Carries the part of each update that a half-precision weight cannot take over to the next (Kahan, 1965).

    A bfloat16 weight of 1 ignores any update under about 0.002. With this link last in the chain, the weight stays
    at the nearest number to the sum of all its updates. The updates of wider parameters pass through.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.adafactor(1e-3, rounding=None), ox.kahan_summation())
    ```

    Args:
        dtype: Of what is kept for each half-precision weight. None is float32. "int8" keeps it to an 84th of the
            weight's last place, and smaller updates on average.

    Returns:
        A transformation to put last in an `optax.chain`.
    """
    name = "float32" if dtype is None else dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    check_choice("dtype", name, ("float32", "int8"))
    slots = {"residue": StoredArray(dtype=jnp.int8)} if name == "int8" else {"compensation": StoredArray()}
    rule = LeafRule(
        "kahan_summation",
        _step,
        scalars=lambda count: count,
        state=ByteResidueState if name == "int8" else KahanSummationState,
        slots=lambda leaf: slots if is_half(leaf) else {},
        needs_params=True,
        needs_whole=lambda leaf: False,
        next_count=next_count,
    )
    return from_rule(rule)


def _step(update: Gradient, param: jax.Array, slots: Slots, leaf: Leaf, count: jax.Array) -> Stepped:
    if not is_half(leaf):
        return update.value, slots
    weight, wanted = widen(param), update.value.astype(jnp.float32)
    if "residue" in slots:
        step, residue = step_with_byte(weight, wanted, slots["residue"], even_noise(count, param.shape), leaf.dtype)
        return step, {"residue": residue}
    step, owed = step_with_float(weight, wanted, slots["compensation"], leaf.dtype)
    return step, {"compensation": owed}
