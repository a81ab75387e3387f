"""What the processes of a `jax.distributed` run must agree on. With one process, none of it communicates."""

import secrets
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from optaxext.checkpoint._orbax import ocp

Item = TypeVar("Item")

TIMEOUT_SECONDS = 3600


def is_primary() -> bool:
    """Whether this is the one process that writes manifests and deletes."""
    return jax.process_index() == 0


def is_global(leaf: Any) -> bool:
    """Whether other processes hold parts or copies of this array."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def gather(own: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. It runs on the devices, so no background thread may call it."""
    return multihost_utils.process_allgather(own) if jax.process_count() > 1 and own.size else own[None]


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    return items[jax.process_index() :: jax.process_count()]


def shared_token() -> str:
    """Sixteen random hex digits, the same in every process."""
    return gather(np.frombuffer(secrets.token_bytes(8), np.uint8))[0].tobytes().hex()


def barrier(name: str) -> None:
    """Waits for every process. It uses no device, so a background thread may call it."""
    ocp.multihost.get_barrier_sync_fn()(key=f"optaxext:{name}", timeout_ms=1000 * TIMEOUT_SECONDS)


def to_numpy(leaf: Any) -> np.ndarray:
    """The whole array on this host."""
    if is_global(leaf) and not leaf.is_fully_replicated:
        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)
