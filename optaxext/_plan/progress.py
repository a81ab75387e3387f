"""Says what the planner is doing, once it has taken more than a few seconds."""

import sys
import threading
import time
from typing import Self

import jax

PATIENCE = 5.0  # seconds


class Progress:
    """A context in which `now` names each stage. Only the first process prints, to standard error."""

    def __init__(self) -> None:
        self._stage, self._is_shown, self._start = "tracing the model", False, time.monotonic()
        # One compile can take minutes, so the first line cannot wait for the next stage.
        self._timer = threading.Timer(PATIENCE, self._show)
        self._timer.daemon = True

    def __enter__(self) -> Self:
        if jax.process_index() == 0:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self.now("done")

    def now(self, stage: str) -> None:
        self._stage = stage
        if self._is_shown:
            self._show()

    def _show(self) -> None:
        self._is_shown = True
        seconds = time.monotonic() - self._start
        print(f"optaxext: planning for the memory limit, {seconds:.0f} s: {self._stage}", file=sys.stderr, flush=True)
