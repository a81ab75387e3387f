"""Finds the chip that a program is lowered for."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

# An abstract device has only a name. These are the GPUs that have a kernel, by their major compute capability.
_GPU_NAMES = {9: r"H(20|100|800)|G?H200", 10: r"G?B[123]00"}


class Chip(NamedTuple):
    platform: str  # as in `jax.export`: "cpu", "cuda", "rocm" or "tpu"
    name: str | None = None  # None when a program is lowered for a platform that is not there
    capability: int | None = None  # the major compute capability of an NVIDIA GPU, if known


def default_chip() -> Chip:
    """Finds the chip that the current mesh names, or else the default device."""
    device, abstract = get_default_device(), jax.sharding.get_abstract_mesh().abstract_device
    if abstract is None or abstract.device_kind == device.device_kind:
        return _chip_of(device)
    return find_chip(abstract.platform.replace("gpu", "cuda"), [])


def find_chip(platform: str, devices: Sequence[Any]) -> Chip:
    """Finds the chip that the current abstract mesh names, or else the weakest of `devices` on `platform`."""
    present = [_chip_of(device) for device in devices if _platform_of(device) == platform]
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is None or abstract.platform.replace("gpu", "cuda") != platform:
        return min(present, key=lambda chip: chip.capability or 0, default=Chip(platform))
    name = abstract.device_kind
    for chip in present:
        if chip.name == name:
            return chip
    for capability, names in _GPU_NAMES.items():
        if re.search(rf"\b({names})\b", name, re.IGNORECASE):
            return Chip(platform, name, capability)
    return Chip(platform, name)


def _chip_of(device: Any) -> Chip:
    platform = _platform_of(device)
    return Chip(platform, device.device_kind, int(float(device.compute_capability)) if platform == "cuda" else None)


def _platform_of(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    # AMD's GPUs give an architecture such as "gfx942" here.
    return "cuda" if getattr(device, "compute_capability", "")[:1].isdigit() else "rocm"
