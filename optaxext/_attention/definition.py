"""One attention, in the one layout that every kernel takes.

    queries [..., T, D]    keys [..., S, D]    values [..., S, E]    sides [..., T or 1, S or 1]    result [..., T, E]

The leading axes are the batch, the heads and any others. All arrays have the same number of them, and one of size 1 is
broadcast, as the keys of grouped heads are. They are never merged, so each stays sharded as it was. A side that is the
table of a lookup, as for T5's bias, has its entries in the place of the keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._attention.formulas import Formula, evaluate
from optaxext._attention.softmax import UNGATED

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Attention:
    """gate(softmax(scores(queries . keys))) . values

    Attributes:
        scores: A formula of the product and the sides.
        dtype: The type of the result.
        gate: A formula of the softmax and the sides that is linear in the softmax.
        has_sink: Whether the last side is a further score in each row, which has no value.
        adds_logs: Whether the model normalises by `logsumexp`, where a mask's huge fill absorbs the log of the total.
        precisions: Those of the two products.
    """

    scores: Formula
    dtype: np.dtype
    gate: Formula = UNGATED
    has_sink: bool = False
    adds_logs: bool = False
    precisions: tuple[Any, Any] = (None, None)

    @property
    def wide_dtype(self) -> np.dtype:
        """The type of the scores and of all sums."""
        is_double = any(part.dtype == np.float64 for part in self.scores.parts() if part.is_score)
        return np.dtype(np.float64 if is_double or self.dtype == np.float64 else np.float32)

    def is_table(self, side: int) -> bool:
        return side in self.scores.tables() | self.gate.tables()

    def scores_at(self, product: Any, sides: Any) -> jax.Array:
        return evaluate(self.scores, [jnp.asarray(product, self.wide_dtype)], sides)


def scores_shape(shapes: Sequence[Shape]) -> Shape:
    """[..., T, S], from the shapes of the queries and the keys, which come first."""
    queries, keys = shapes[:2]
    return (*np.broadcast_shapes(queries[:-2], keys[:-2]), queries[-2], keys[-2])
