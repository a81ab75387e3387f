"""NVIDIA cards that are not in this machine, as devices that JAX can compile for.

XLA's GPU compiler needs no GPU if it is given a description of one. JAX's CUDA plugin then makes devices that take
shardings and compile programs, but hold no array and run nothing. The `cards` extra installs that plugin, the CUDA
compiler and cuDNN. The sources of the figures are those of `_plan/accelerators.py`.
"""

import contextlib
import difflib
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax.experimental import topologies

from optaxext._plan.accelerators import figures_by_name

_PLUGINS = ("xla_cuda13", "xla_cuda12")
# The plugin's check looks for libraries that only a real GPU needs, such as cuFFT. Its compiler logs an error for a
# step that exceeds the card, which the report says better.
_QUIET = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
_DEFAULT_FRACTION = 0.75  # of a GPU's memory, which is all that JAX takes by default


class Card(NamedTuple):
    device_kind: str
    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int
    gigahertz: float
    cache_mebibytes: float


class _Multiprocessor(NamedTuple):
    cores: int
    threads: int
    shared_kibibytes: int
    shared_kibibytes_a_block: int


CARDS = {
    "b200": Card("NVIDIA B200", (10, 0), 191_502_876_672, 148, 1.965, 126.5),
    "h200": Card("NVIDIA H200", (9, 0), 151_397_597_184, 132, 1.98, 50),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 84_942_979_072, 132, 1.98, 50),
    "h100-pcie": Card("NVIDIA H100 PCIe", (9, 0), 84_942_979_072, 114, 1.755, 50),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 85_100_068_864, 108, 1.41, 40),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 42_298_834_944, 108, 1.41, 40),
    "l4": Card("NVIDIA L4", (8, 9), 23_612_293_120, 58, 2.04, 48),
    "t4": Card("Tesla T4", (7, 5), 15_843_721_216, 40, 1.59, 4),
    "rtx-4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 25_250_627_584, 128, 2.52, 72),
    "rtx-3090": Card("NVIDIA GeForce RTX 3090", (8, 6), 25_443_893_248, 82, 1.695, 6),
}
_MULTIPROCESSORS = {
    (7, 5): _Multiprocessor(64, 1024, 64, 64),
    (8, 0): _Multiprocessor(64, 2048, 164, 163),
    (8, 6): _Multiprocessor(128, 1536, 100, 99),
    (8, 9): _Multiprocessor(128, 1536, 100, 99),
    (9, 0): _Multiprocessor(128, 2048, 228, 227),
    (10, 0): _Multiprocessor(128, 2048, 228, 227),
}
_cards_by_device: dict[Any, Card] = {}


def card_named(name: str) -> Card:
    """Looks a card up by its name in `CARDS`, in which case, spaces and hyphens do not matter."""
    for known, card in CARDS.items():
        if _letters(name) in (_letters(known), _letters(card.device_kind)):
            return card
    meant = difflib.get_close_matches(name.lower(), CARDS, n=1)
    hint = f' Did you mean "{meant[0]}"?' if meant else ""
    raise ValueError(
        f"device is {name!r}, which is no card that we have figures for.{hint} Pass one of {', '.join(CARDS)}. For "
        "another card, pass a similar one and give train_step its memory_limit. For this machine, leave device out."
    )


def card_of(device: Any) -> Card | None:
    """Returns the card that `device` stands for, or None for a device that `card_devices` did not make."""
    return _cards_by_device.get(device)


def usable_bytes(card: Card) -> int:
    """The memory that JAX would take on the card, under this process's environment variables."""
    fraction = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return int(card.memory_bytes * min(1.0, float(fraction or _DEFAULT_FRACTION)))


@functools.cache
def card_devices(card: Card, count: int) -> list[Any]:
    """Makes `count` devices of one machine. They are cached, so that a step finds its plans and programs again."""
    plugin = _installed_plugin()
    if plugin is None:
        raise ImportError(
            f"To compile for {card.device_kind} needs JAX's CUDA plugin, the CUDA compiler and cuDNN, but no GPU. "
            'Install them with pip install "optaxext[cards]". They exist only for Linux, which may be WSL or Docker.'
        )
    describe = functools.partial(
        topologies.get_topology_desc, platform="cuda", target_config=_description(card), topology=f"1x1x{count}"
    )
    try:
        devices = describe().devices
    except NotImplementedError:  # JAX has tried to load the plugin, whose check failed for want of a GPU
        with _quietly():
            importlib.import_module(plugin).initialize()
        devices = describe().devices
    _cards_by_device.update(dict.fromkeys(devices, card))
    return list(devices)


def _load_plugin_without_gpu() -> None:
    """On a machine with the `cards` extra and no GPU, loads the plugin before JAX does, which would log a traceback.

    Where all of CUDA is installed, somebody means to use a GPU and should hear that it is missing, so nothing is done.
    """
    has_gpu = any(Path("/dev", name).exists() for name in ("nvidia0", "nvidiactl", "dxg"))
    if has_gpu or not _installed_plugin() or any(importlib.metadata.distributions(name="nvidia-cufft")):
        return
    # This starts no back end. A broken installation is for `describe_step` to report, and not for the import.
    with _quietly(), contextlib.suppress(Exception):
        card_devices(CARDS["h100"], 1)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The plugin reads these variables once, when it is loaded."""
    before = {name: os.environ[name] for name in _QUIET if name in os.environ}
    os.environ.update(_QUIET)
    try:
        yield
    finally:
        for name in _QUIET:
            del os.environ[name]
        os.environ.update(before)


def _installed_plugin() -> str | None:
    if importlib.util.find_spec("jax_plugins") is not None:
        for name in _PLUGINS:
            if importlib.util.find_spec(f"jax_plugins.{name}") is not None:
                return f"jax_plugins.{name}"
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]|nvidia", "", name.lower())


def _description(card: Card) -> str:
    """Writes XLA's `GpuTargetConfigProto` as text."""
    unit, speeds = _MULTIPROCESSORS[card.capability], figures_by_name(card.device_kind)
    assert speeds is not None
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.device_kind}"
        dnn_version_info {{ major: 8 minor: 9 patch: 4 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.capability[0]} minor: {card.capability[1]} }}
            device_memory_size: {card.memory_bytes}
            memory_bandwidth: {int(speeds.memory_gigabytes * 1e9)}
            l2_cache_size: {int(card.cache_mebibytes * 2**20)}
            clock_rate_ghz: {card.gigahertz}
            core_count: {card.multiprocessors}
            fpus_per_core: {unit.cores}
            threads_per_core_limit: {unit.threads}
            shared_memory_per_core: {1024 * unit.shared_kibibytes}
            shared_memory_per_block_optin: {1024 * unit.shared_kibibytes_a_block}
            shared_memory_per_block: 49152
            threads_per_warp: 32
            threads_per_block_limit: 1024
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """


_load_plugin_without_gpu()
