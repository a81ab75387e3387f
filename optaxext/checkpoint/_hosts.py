"""How the processes of a `jax.distributed` run agree, and learn of each other's failures.

They talk through JAX's coordination service, which uses no device, so a background thread may do it. One process alone
communicates nothing.
"""

import contextlib
import itertools
import json
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from optaxext.checkpoint._background import Pulse

Item = TypeVar("Item")

SILENCE_SECONDS = 40.0
# A process may be busy elsewhere before it joins. JAX itself ends the run if one has died.
_ARRIVAL_SECONDS = 3600.0
_POLL_SECONDS = 1
_OPERATIONS = itertools.count()


def is_primary() -> bool:
    """Whether this is the one process that writes manifests and deletes."""
    return jax.process_index() == 0


def is_global(leaf: Any) -> bool:
    """Whether other processes hold parts or copies of this array."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    return items[jax.process_index() :: jax.process_count()]


def to_numpy(leaf: Any) -> np.ndarray:
    """The whole array on this host."""
    if is_global(leaf) and not leaf.is_fully_replicated:
        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def whose() -> str:
    """What to put before this process's error."""
    return f"process {jax.process_index()} on {socket.gethostname()}: " if jax.process_count() > 1 else ""


class HostError(OSError):
    """Another process has failed. The message names it."""


class Team:
    """All processes, during one save or restore. An exception that leaves the `with` block of one is raised in all."""

    def __init__(self, task: str) -> None:
        self._task, self._prefix, self._round = task, f"optaxext/{next(_OPERATIONS)}", 0
        self._index, self._size = jax.process_index(), jax.process_count()
        self._began = time.monotonic()
        self._heard: dict[int, tuple[str | None, float]] = {}  # each process's latest beat, and when it was new

    def __enter__(self) -> Self:
        if self._size > 1:
            self._client = _coordination_client()
            self._pulse = Pulse(self._beat, 2 * _POLL_SECONDS)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._size > 1:
            self._pulse.stop()
        if error is not None:
            self.report(error)

    def report(self, error: BaseException) -> None:
        """Tells the others at once. The first cause stands."""
        if self._size > 1:
            cause = str(error) if isinstance(error, HostError) else f"{whose()}{str(error) or repr(error)}"
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._client.key_value_set(f"{self._prefix}/failed", json.dumps(cause))

    def decide(self, own: Any, combine: Callable[[list[Any]], Any] = list) -> Any:
        """What process 0 makes of every process's `own`. Both must be plain JSON data."""
        if self._size == 1:
            return combine([own])
        self._round += 1
        key = f"{self._prefix}/{self._round}"
        if self._index:
            self._client.key_value_set(f"{key}/{self._index}", json.dumps([self._task, own]))
            return self._receive(f"{key}/0")
        posted = [(self._task, own), *(self._receive(f"{key}/{index}") for index in range(1, self._size))]
        for index, (task, _) in enumerate(posted):
            if task != self._task:
                raise OSError(f"it is to {self._task}, but process {index} is to {task}. Make the same calls in each")
        self._client.key_value_delete(f"{self._prefix}/{self._round - 1}/")
        self._client.key_value_delete(f"{key}/")
        decision = combine([value for _, value in posted])
        self._client.key_value_set(f"{key}/0", json.dumps(decision))
        return decision

    def follow(self, work: Callable[[], Any]) -> Any:
        """What `work` returns in process 0."""
        return self.decide(None, lambda _: work())

    def check(self) -> None:
        """Raises if another process has failed, or has gone silent. Process 0 watches all, and all watch it."""
        if self._size == 1:
            return
        if (cause := self._look_up(f"{self._prefix}/failed")) is not None:
            raise HostError(json.loads(cause))
        for index in [0] if self._index else range(1, self._size):
            beat, now = self._look_up(f"{self._prefix}/beats/{index}"), time.monotonic()
            last, since = self._heard.get(index, (None, self._began))
            if beat != last:
                self._heard[index] = (beat, now)
            elif beat is None and now - since > _ARRIVAL_SECONDS:
                raise HostError(f"process {index} has not come to {self._task}. Make the same calls in each")
            elif beat is not None and now - since > SILENCE_SECONDS:
                raise HostError(f"process {index} on {beat.split()[0]} has not answered for {now - since:.0f} seconds")

    def _beat(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            beat = f"{socket.gethostname()} {time.monotonic()}"
            self._client.key_value_set(f"{self._prefix}/beats/{self._index}", beat, allow_overwrite=True)

    def _look_up(self, key: str) -> str | None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return self._client.key_value_try_get(key)
        return None

    def _receive(self, key: str) -> Any:
        while True:
            try:
                return json.loads(self._client.blocking_key_value_get(key, 1000 * _POLL_SECONDS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise HostError(f"JAX's coordinator, in process 0, cannot be reached: {error}") from error
            self.check()


def _coordination_client() -> Any:
    """Neither JAX nor Orbax exports it, and the barrier that Orbax does export cannot carry a cause."""
    from orbax.checkpoint._src.multihost.multihost import get_jax_distributed_client

    return get_jax_distributed_client()
