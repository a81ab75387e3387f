"""A jitted step that looks for likely mistakes when it first meets the parameters."""

import contextlib
import warnings
from typing import Any

import optax

from optaxext._advice.mistakes import SetupWarning, review


class ReviewedStep:
    """It stands outside the jit, where the parameters still have values, and is that jit in all else."""

    def __init__(self, jitted: Any, tx: optax.GradientTransformation) -> None:
        self._jitted, self._unreviewed = jitted, [tx]

    def __call__(self, params: Any, /, *args: Any, **extra: Any) -> Any:
        return self._reviewed(params)(params, *args, **extra)

    def lower(self, params: Any, /, *args: Any, **extra: Any) -> Any:
        return self._reviewed(params).lower(params, *args, **extra)

    def trace(self, params: Any, /, *args: Any, **extra: Any) -> Any:
        return self._reviewed(params).trace(params, *args, **extra)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jitted"), name)

    def _reviewed(self, params: Any) -> Any:
        sentences: tuple[str, ...] = ()
        if self._unreviewed:
            with contextlib.suppress(Exception):  # the step itself says what is wrong with its arguments
                sentences = review(self._unreviewed.pop(), params).warnings
        for sentence in sentences:
            warnings.warn(sentence, SetupWarning, stacklevel=3)
        return self._jitted
