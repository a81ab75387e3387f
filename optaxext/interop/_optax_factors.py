"""Optax's `v_row` and `v_col` as our `rows` and `cols`.

Optax's row factor lacks the longest axis, and ours the later one. Between axes of equal length Optax chooses by an
unstable sort, whose result depends on the CPU and on NumPy's version.
"""

from typing import Any

import jax

from optaxext._tree.factors import Factoring, Shape, default_factoring, factorings, full_moment, optax_factoring
from optaxext._tree.paths import quote_paths
from optaxext.checkpoint._hosts import to_numpy


class FactorConverter:
    """Converts the factors of one parameter at a time, and remembers which are not certain to be right."""

    def __init__(self, *, is_live: bool, same_machine: bool) -> None:
        self._same_machine = same_machine
        self._is_live = is_live  # the state is in Optax's own types, as this machine's Optax would step it
        self._assumed: list[str] = []
        self._estimated: list[str] = []

    def convert(self, path: str, v_row: Any, v_col: Any, shapes: tuple[Shape, Shape]) -> tuple[Any, Any]:
        """Factors of `shapes`. Those that cannot be converted come back as they are, for the caller to refuse."""
        pairs = [
            (old, new)
            for old in factorings(v_row.shape, v_col.shape)
            for new in factorings(*shapes)
            if _is_convertible(old, new)
        ]
        if not pairs:
            return v_row, v_col
        old, new = max(pairs, key=lambda pair: _likelihood(*pair))
        # No sort moves the sizes of a shape that is in order already.
        is_open = len({own for own, _ in pairs}) > 1 and list(old.shape) != sorted(old.shape)
        is_from_here = self._is_live and isinstance(v_row, jax.Array) and old == optax_factoring(old.shape)
        if is_open and not (is_from_here or self._same_machine):
            self._assumed.append(path)
        if set(old.reduced) == set(new.reduced):
            return (v_row, v_col) if old.reduced == new.reduced else (v_col, v_row)
        self._estimated.append(path)
        full = full_moment(to_numpy(v_row), to_numpy(v_col), old.reduced)
        return full.mean(new.reduced[0]), full.mean(new.reduced[1])

    def problems(self) -> list[str]:
        if not self._assumed:
            return []
        return [
            f"{quote_paths(self._assumed)}: Optax chooses between axes of equal length differently on different CPUs, "
            "and its state does not say which it factored. Import it with the kind of CPU and the NumPy that trained "
            "it, and pass same_machine=True"
        ]

    def notes(self) -> list[str]:
        """What to warn of."""
        if not self._estimated:
            return []
        return [
            f"{quote_paths(self._estimated)}: Optax factored another of the axes of equal length than like does, so "
            "the factors are estimated from Optax's, and the next steps differ. To keep them, give these parameters a "
            "Group with optax.adafactor."
        ]


def _is_convertible(old: Factoring, new: Factoring) -> bool:
    is_in_our_order = new.reduced[0] > new.reduced[1]
    is_same_choice = set(old.reduced) == set(new.reduced) or new == default_factoring(new.shape)
    return old.shape == new.shape and old.takes_longest and is_in_our_order and is_same_choice


def _likelihood(old: Factoring, new: Factoring) -> tuple[bool, ...]:
    is_same_pair = set(old.reduced) == set(new.reduced)
    return new == default_factoring(new.shape), old == optax_factoring(old.shape), is_same_pair
