"""One parameter's second moments, from one way of factoring them to another. No state records its axes: shapes tell."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from optaxext._tree.factors import Shape, factorings

# The axes that each stored array averages over: none for a full moment, and otherwise the columns and then the rows.
Reduced = tuple[tuple[int, ...], ...]


def refactoring(old: list[Shape], new: list[Shape], parameters: list[Shape]) -> Callable[..., list[np.ndarray]] | None:
    """A function from arrays of the `old` shapes to those of the `new`, or None if no one parameter has both.

    Each list holds the shape of a full moment, or those of two factors. `parameters` has guesses at the parameter's.
    """
    guesses = list(parameters)
    for shapes in (old, new):
        guesses += shapes if len(shapes) == 1 else [own.shape for own in factorings(*shapes)]
    for shape in guesses:
        before, after = _reduced(shape, old), _reduced(shape, new)
        if before and after:
            return lambda *arrays: factors_of(whole_moment(arrays, before), after)
    return None


def whole_moment(arrays: Sequence[np.ndarray], reduced: Reduced) -> np.ndarray:
    """R C / mean(R). Adafactor marks a matrix that began at zero by the sign of R, which this keeps."""
    if len(arrays) == 1:
        return arrays[0]
    wide = (array if array.itemsize >= 4 else array.astype(np.float32) for array in arrays)
    rows, cols = map(np.expand_dims, wide, reduced)
    mean = np.abs(rows).mean(reduced[1], keepdims=True)
    return np.divide(rows, mean, out=np.zeros_like(rows), where=mean > 0) * cols


def factors_of(moment: np.ndarray, reduced: Reduced) -> list[np.ndarray]:
    if len(reduced) < 2:
        return [moment]
    return [moment.mean(reduced[0], np.float64), np.abs(moment.mean(reduced[1], np.float64))]


def _reduced(shape: Shape, stored: list[Shape]) -> Reduced | None:
    """Where axes of equal length leave a choice, the last ones are the matrix, as the optimizers take them."""
    if len(stored) == 1:
        return ((),) if stored[0] == shape else None
    cols, rows = (_removable(shape, factor) for factor in stored)
    pairs = [(later, earlier) for later in cols for earlier in rows if earlier < later and not {*earlier} & {*later}]
    return max(pairs, default=None)


def _removable(shape: Shape, factor: Shape) -> list[tuple[int, ...]]:
    """Each set of axes without which `shape` is `factor`."""
    count = len(shape) - len(factor)
    choices = itertools.combinations(range(len(shape)), count) if count > 0 else ()
    return [axes for axes in choices if tuple(np.delete(shape, axes)) == factor]
