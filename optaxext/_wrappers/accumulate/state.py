"""The state of `accumulate`."""

from typing import Any, NamedTuple

import jax

from optaxext._protocol.descriptions import describes
from optaxext._wrappers.accumulate.group_weights import GroupShares
from optaxext._wrappers.accumulate.tally import Tally
from optaxext._wrappers.accumulate.window import Progress, Window, progress_metrics
from optaxext._wrappers.partition.membership import Members


@describes(
    mirrors=("buffer",),
    buffers=("buffer",),
    inner=("inner",),
    metrics=lambda state: progress_metrics(state.progress),
    did_step=lambda old, new: new.progress.steps != old.progress.steps,
    reads_window=True,
    whole=("window", "progress", "tally", "extras", "group_shares"),
    optional=True,
    first={"*": 0},
    records=("progress/readings",),
    expendable=("group_shares",),
    layouts=("window/rule", "progress/readings"),
    filled=("window/size",),
)
class AccumulateState(NamedTuple):
    """`buffer` is keyed by parameter path. It means nothing while `window.weight` is 0."""

    buffer: dict[str, jax.Array]
    window: Window
    progress: Progress
    inner: Any  # or an `AccumulateExtension` around it


@describes(inner=("inner",), mirrors=("members",), whole=("tally", "extras", "group_shares"), is_extension=True)
class AccumulateExtension(NamedTuple):
    inner: Any
    tally: Tally | None = None  # with a clock that counts data
    extras: dict[str, jax.Array] | None = None  # the means of the extra arguments that `average` names
    members: Members | None = None  # around a partition
    group_shares: GroupShares | None = None  # around a partition, if a window can stay open
