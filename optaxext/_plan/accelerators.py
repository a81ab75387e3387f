"""The speeds that the makers of accelerators publish. Those of products are for dense matrices."""

from typing import Any, NamedTuple


class Published(NamedTuple):
    half_teraflops: float
    single_teraflops: float  # at JAX's default precision: TensorFloat-32 on a GPU that has it, bfloat16 on a TPU
    memory_gigabytes: float  # a second, like the next two
    link_gigabytes: float  # to other devices, in one direction
    host_gigabytes: float


# The first name that is part of a device's `device_kind` applies.
_ACCELERATORS = {
    "B200": Published(2250, 1100, 8000, 900, 64),
    "H200": Published(989, 495, 4800, 450, 64),
    "H100 PCIe": Published(756, 378, 2000, 64, 64),
    "H100": Published(989, 495, 3350, 450, 64),
    "A100-SXM4-40GB": Published(312, 156, 1555, 300, 32),
    "A100": Published(312, 156, 2039, 300, 32),
    "A10": Published(125, 62.5, 600, 32, 32),
    "L40S": Published(362, 183, 864, 32, 32),
    "L40": Published(181, 90.5, 864, 32, 32),
    "L4": Published(121, 60, 300, 32, 32),
    "T4": Published(65, 8.1, 320, 16, 16),
    "V100": Published(125, 15.7, 900, 150, 16),
    "RTX 4090": Published(165, 83, 1008, 32, 32),
    "RTX 3090": Published(71, 35.6, 936, 32, 32),
    "TPU v6": Published(918, 918, 1640, 448, 32),
    "TPU v5 lite": Published(197, 197, 819, 200, 16),
    "TPU v5": Published(459, 459, 2765, 600, 16),
    "TPU v4": Published(275, 275, 1200, 300, 16),
}
_UNKNOWN = {"gpu": "A100", "tpu": "TPU v5 lite"}


def published_figures(device: Any) -> Published:
    """Returns the figures of a GPU or TPU. One that is not in the table counts as a common one of its platform."""
    for name, figures in _ACCELERATORS.items():
        if name.lower() in device.device_kind.lower():
            return figures
    return _ACCELERATORS[_UNKNOWN.get(device.platform, "A100")]
