"""Recognises the attention that the vendors' kernels take: a scale, a mask and nothing else."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._attention import formulas
from optaxext._attention.definition import Attention
from optaxext._attention.formulas import Formula
from optaxext._attention.softmax import UNGATED
from optaxext._attention.visibility import LARGEST_PRODUCT, computed_now, hidden_scores, map_rows

_ROWS = 128  # looked at together


class Band(NamedTuple):
    """How many keys before and after its own position a query sees. None means all of them."""

    before: int | None = None
    after: int | None = None


FULL, CAUSAL = Band(), Band(None, 0)


@dataclasses.dataclass(frozen=True)
class Plain:
    """softmax(scale * queries . keys) over the keys in a `band`. With `has_mask`, a boolean array hides more."""

    scale: float
    band: Band = FULL
    has_mask: bool = False


def find_scale(attention: Attention) -> float | None:
    """The constant that multiplies the product, if the scores are that plus or instead of something else."""
    if attention.gate is not UNGATED or attention.has_sink or (scaling := _scaling(attention.scores)) is None:
        return None
    scale = float(computed_now(scaling, lambda: formulas.evaluate(scaling, [jnp.ones((), jnp.float32)], ()), ()))
    return scale if 0 < scale < np.inf else None


def _scaling(part: Formula) -> Formula | None:
    """`part` without its masks and additions, or None if it is not affine in the product with a constant slope."""
    part = part.uncast()
    scores = [at for at, operand in enumerate(part.operands) if operand.is_score]
    if len(scores) != 1:
        return part if part.name == formulas.ARGUMENT else None
    (place,), operand = scores, part.operands[scores[0]]
    if (inner := _scaling(operand)) is None:
        return None
    if part.name == "add" or (part.name, place) == ("sub", 0) or (part.name == "select_n" and place > 0):
        return inner
    is_scaled = part.name == "mul" or (part.name, place) == ("div", 0)
    return part.with_operand(operand, inner) if is_scaled and not part.operands[1 - place].sides() else None


def find_mask(attention: Attention, largest: Any, sides: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Which scores are the scaled product alone, and whether each row has such a score and hides all its others."""
    is_plain = (attention.scores_at(0, sides) == 0) & (attention.scores_at(1, sides) > 0)
    is_exact = jnp.all(is_plain | hidden_scores(attention, largest, sides)) & jnp.all(jnp.any(is_plain, -1))
    return is_plain, is_exact


def find_band(attention: Attention, lengths: tuple[int, int], sides: Sequence[np.ndarray]) -> Band | None:
    """For `sides` that are constants: the band that is the same as the model's mask, if there is one."""
    if not any(part.name == formulas.SIDE for part in attention.scores.parts()):
        return None if any(part.name == "select_n" for part in attention.scores.parts()) else FULL
    (length, count), size = lengths, min(_ROWS, lengths[0])

    def visible_ranges(rows: list[jax.Array]) -> Any:
        is_plain, is_exact = find_mask(attention, LARGEST_PRODUCT, rows)
        is_plain = jnp.broadcast_to(is_plain, (*is_plain.shape[:-2], size, count)).reshape(-1, size, count)
        first, last = is_plain.argmax(-1), count - 1 - is_plain[..., ::-1].argmax(-1)
        return first, last, is_exact & jnp.all(is_plain.sum(-1) == last - first + 1)

    key = find_band, attention, lengths
    first, last, are_ranges = computed_now(key, lambda *own: map_rows(visible_ranges, own, length, size), sides)
    positions = np.minimum(np.arange(0, length, size), length - size)[:, None, None] + np.arange(size)
    before, after = int(np.max(positions - first)), int(np.max(last - positions))
    starts_as_band = np.all(first == np.maximum(positions - before, 0))
    ends_as_band = np.all(last == np.minimum(positions + after, count - 1))
    if not (are_ranges.all() and starts_as_band and ends_as_band):
        return None
    return Band(before if first.any() else None, after if np.any(last < count - 1) else None)
