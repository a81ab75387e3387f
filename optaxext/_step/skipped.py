"""Tells the user of a run that keeps skipping its steps, and never waits for the device to do so."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from optaxext._tree.paths import quote_paths

_WINDOW, _TOO_MANY = 16, 8  # steps
_MOST_UNREAD = 32  # to wait for a step that is so far back leaves the device with enough to do


class SkippedSteps:
    """Reads each step's flags once the device has finished that step anyway."""

    def __init__(self) -> None:
        self._unread: collections.deque[Any] = collections.deque()
        self._recent: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self._total = self._total_at_warning = 0

    def add(self, flags: jax.Array) -> None:
        """Takes in the flags that `guarded_update` gave in one step."""
        self._unread.append(flags)

    def warnings(self, paths: Callable[[], Sequence[str]]) -> Iterator[str]:
        """A warning comes again when the number of skipped steps has doubled. `paths` gives those of the gradients."""
        while self._unread and (len(self._unread) > _MOST_UNREAD or self._unread[0].is_ready()):
            with jax.transfer_guard_device_to_host("allow"):
                known = np.asarray(self._unread.popleft().addressable_data(0))
            is_skipped = bool(known.any())
            self._recent.append(is_skipped)
            self._total += is_skipped
            if is_skipped and sum(self._recent) >= _TOO_MANY and self._total >= 2 * self._total_at_warning:
                self._total_at_warning = self._total
                yield (
                    f"train_step has skipped {sum(self._recent)} of the last {len(self._recent)} steps, and "
                    f"{self._total} in all, because {_cause(known, paths())}. Those weights are not learning. Check "
                    'the data and the learning rate. To find the first NaN, pass on_nonfinite="propagate" and set '
                    "jax_debug_nans."
                )


def _cause(flags: np.ndarray, paths: Sequence[str]) -> str:
    *are_gradients_bad, is_loss_bad, _ = flags
    if is_loss_bad:
        return "the loss is not finite"
    if any(are_gradients_bad):
        bad = [path for path, is_bad in zip(paths, are_gradients_bad, strict=False) if is_bad]
        return f"the gradient of {quote_paths(bad)} is not finite"
    return "the optimizer's update is not finite, although the gradients are"
