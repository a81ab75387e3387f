"""Which axes two stored factors of a second moment average over. No state records it, so it is read from shapes."""

import itertools
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Factoring(NamedTuple):
    """A parameter's shape, and the axis that its first and its second factor lacks."""

    shape: Shape
    reduced: tuple[int, ...]

    @property
    def factor_shapes(self) -> tuple[Shape, ...]:
        return tuple(self.shape[:axis] + self.shape[axis + 1 :] for axis in self.reduced)

    @property
    def takes_longest(self) -> bool:
        """Whether the first factor lacks a longest axis and the second a next longest, as Optax's do on any CPU."""
        return [self.shape[axis] for axis in self.reduced] == sorted(self.shape, reverse=True)[:2]


def optax_factoring(shape: Shape) -> Factoring:
    """Finds how Optax's `v_row` and `v_col` factor `shape` on this machine.

    NumPy's default sort breaks ties differently on different CPUs.
    """
    second, longest = np.argsort(shape)[-2:].tolist()
    return Factoring(shape, (longest, second))


def default_factoring(shape: Shape) -> Factoring:
    """Finds how `rows` and `cols` factor `shape` where `Axes` names neither. It is the same on every machine."""
    earlier, later = sorted(np.argsort(shape, kind="stable")[-2:].tolist())
    return Factoring(shape, (later, earlier))


def factorings(first: Shape, second: Shape) -> list[Factoring]:
    """Lists every shape and pair of axes that gives factors of the shapes `first` and `second`."""
    if len(first) != len(second):
        return []
    found = []
    for first_lacks, second_lacks in itertools.permutations(range(len(first) + 1), 2):
        # The second factor still has the axis that the first lacks, one place earlier if it lost one before it.
        length = second[first_lacks - 1 if first_lacks > second_lacks else first_lacks]
        guess = Factoring((*first[:first_lacks], length, *first[first_lacks:]), (first_lacks, second_lacks))
        if guess.factor_shapes == (first, second):
            found.append(guess)
    return found


def full_moment(first: np.ndarray, second: np.ndarray, reduced: tuple[int, ...]) -> np.ndarray:
    """Computes the second moment that two factors stand for: R C / mean(R)."""
    rows, cols = (np.expand_dims(_wide(factor), axis) for factor, axis in zip((first, second), reduced, strict=True))
    mean = rows.mean(reduced[1], keepdims=True)
    return np.divide(rows, mean, out=np.zeros_like(rows), where=mean > 0) * cols


def _wide(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)
