"""The devices that a step runs on, and the memory that they have free for it."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from optaxext._step.cards import card_of, usable_bytes
from optaxext._step.whole_step import shard_bytes, sharding_of

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of cgroups: the controller, its files for the limit and the use, and the line of idle cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def first_device(leaves: Iterable[Any]) -> Any:
    """Returns one of the devices that hold `leaves`, from this process if it has any of them."""
    for leaf in leaves:
        if (sharding := _concrete_sharding(leaf)) is not None:
            return min(sharding.addressable_devices or sharding.device_set, key=lambda device: device.id)
    return jax.local_devices()[0]


def free_bytes(leaves: Sequence[Any]) -> int:
    """Returns what a step on these arguments may use on each device. All processes get the same figure.

    A step's peak includes its arguments, so the memory that they already take counts as free.
    """
    devices = _devices(leaves)
    if isinstance(devices[0], jax.Device) and (card := card_of(devices[0])):
        return usable_bytes(card)
    local = [device for device in devices if device.process_index == jax.process_index()] or devices
    held = sum(shard_bytes(leaf) for leaf in leaves if isinstance(leaf, jax.Array))
    if local[0].platform == "cpu":
        free = _free_on_host() // len(local) + held
    else:
        free = min(_free_on_accelerator(device, held) for device in local)
    return free if len(local) == len(devices) else _least_of_all(free, devices)


def _concrete_sharding(leaf: Any) -> Any:
    sharding = sharding_of(leaf)
    return None if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh) else sharding


def _devices(leaves: Sequence[Any]) -> list[Any]:
    """Returns the devices that hold `leaves`. Under a trace only their number is known, so the first ones are taken."""
    count, largest = 1, set[Any]()
    for leaf in leaves:
        count = max(count, jax.typeof(leaf).sharding.mesh.size)
        sharding = _concrete_sharding(leaf)
        if sharding is not None and len(sharding.device_set) > len(largest):
            largest = sharding.device_set
    if len(largest) >= count:
        return sorted(largest, key=lambda device: device.id)
    candidates = jax.local_devices() if count <= jax.local_device_count() else jax.devices()
    return list(candidates[:count])


def _free_on_accelerator(device: Any, held: int) -> int:
    try:
        statistics = device.memory_stats()
        return int(statistics["bytes_limit"] - max(0, statistics.get("bytes_in_use", 0) - held))
    except (KeyError, TypeError, jax.errors.JaxRuntimeError):
        raise ValueError(
            f'memory_limit goes by the free memory, but {device} reports none. Pass a size, such as "24GiB".'
        ) from None


def _free_on_host() -> int:
    """Returns the machine's available memory, or less if a container's limit comes first."""
    free = float(psutil.virtual_memory().available)
    for controller, *files in _CGROUP_FILES:
        for folder in _cgroup_folders(controller):
            free = min(free, _free_in_cgroup(folder, *files))
    return max(0, int(free))


def _cgroup_folders(controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of those above it, any of which may have a limit."""
    own = Path()
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    return [_CGROUP_ROOT / controller / folder for folder in (own, *own.parents)]


def _free_in_cgroup(folder: Path, limit_file: str, use_file: str, cache_line: str) -> float:
    try:
        limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
    except (OSError, ValueError):  # there is no such group, or its limit reads "max"
        return math.inf
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:
        statistics = {}
    return limit - use + int(statistics.get(cache_line, 0))


def _least_of_all(free: int, devices: Sequence[Any]) -> int:
    """Returns the least of all processes' figures. With different limits, their programs would not match."""
    mesh = jax.sharding.Mesh(np.array(devices), ("devices",))
    kibibytes = np.full(1, min(free // 1024, np.iinfo(np.uint32).max), np.uint32)
    with jax.core.eval_context(), jax.set_mesh(mesh), jax.transfer_guard("allow"):
        split = jax.NamedSharding(mesh, jax.P("devices"))
        figures = jax.make_array_from_callback((len(devices),), split, lambda _: kibibytes)
        least = jax.jit(jnp.min, out_shardings=jax.NamedSharding(mesh, jax.P()))(figures)
        return 1024 * int(least.addressable_data(0))
