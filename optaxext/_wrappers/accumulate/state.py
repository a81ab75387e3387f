"""The state of `accumulate`."""

from typing import Any, NamedTuple

import jax

from optaxext._protocol.descriptions import describes
from optaxext._wrappers.accumulate.tally import Tally
from optaxext._wrappers.accumulate.window import Progress, Window, progress_metrics

_described: Any = describes(
    "AccumulateState",
    mirrors=("buffer",),
    buffers=("buffer",),
    inner=("inner",),
    metrics=lambda state: progress_metrics(state.progress),
    gate=lambda old, new: new.progress.steps != old.progress.steps,
    reads_window=True,
    whole=("window", "progress", "tally", "extras"),
    optional=True,
    first={"*": 0},
    records=("progress/readings",),
    layouts=("window/rule", "progress/readings"),
    filled=("window/size",),
)


@_described
class AccumulateState(NamedTuple):
    """`buffer` is keyed by parameter path. It means nothing while `window.weight` is 0."""

    buffer: dict[str, jax.Array]
    window: Window
    progress: Progress
    inner: Any


@_described
class ExtendedAccumulateState(NamedTuple):
    """With a clock that counts data, with extra arguments to average, or around very many groups."""

    buffer: dict[str, jax.Array]
    window: Window
    progress: Progress
    inner: Any
    tally: Tally | None
    extras: dict[str, jax.Array]


def assemble(buffer: Any, window: Window, progress: Progress, inner: Any, tally: Tally | None, extras: Any) -> Any:
    if tally is None and not extras:
        return AccumulateState(buffer, window, progress, inner)
    return ExtendedAccumulateState(buffer, window, progress, inner, tally, extras)
