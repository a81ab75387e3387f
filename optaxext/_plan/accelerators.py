"""The speeds that the makers of accelerators publish. Those of products are for dense matrices.

They were checked against OpenXLA's descriptions of GPUs, JAX's `tpu_info`, the book "How to Scale Your Model", PyTorch
Lightning's table of NVIDIA's data sheets, and cards' own answers to CUDA's `deviceQuery`. A card without NVLink
reaches other cards over PCIe, and a TPU's figure for its links is that of all of them.
"""

from typing import Any, NamedTuple


class Published(NamedTuple):
    half_teraflops: float
    single_teraflops: float  # at JAX's default precision: TensorFloat-32 on a GPU that has it, bfloat16 on a TPU
    memory_gigabytes: float  # a second, like the next two
    link_gigabytes: float  # to other devices, in one direction
    host_gigabytes: float


# The first name that is part of a device's `device_kind` applies.
_ACCELERATORS = {
    "B200": Published(2250, 1112, 7672, 900, 64),
    "H200": Published(989, 495, 4800, 450, 64),
    "H100 PCIe": Published(756, 378, 2039, 64, 64),
    "H100": Published(989, 495, 3350, 450, 64),
    "A100-SXM4-40GB": Published(312, 156, 1555, 300, 32),
    "A100": Published(312, 156, 2039, 300, 32),
    "A10": Published(125, 62.5, 600, 32, 32),
    "L40S": Published(362, 181, 864, 32, 32),
    "L40": Published(181, 90.5, 864, 32, 32),
    "L4": Published(121, 60, 300, 32, 32),
    "T4": Published(65, 8.1, 320, 16, 16),
    "V100": Published(125, 15.7, 900, 150, 16),
    "RTX 4090": Published(165, 82.6, 1008, 32, 32),
    "RTX 3090": Published(71, 35.6, 936, 32, 32),
    "TPU v6": Published(920, 920, 1640, 400, 32),
    "TPU v5 lite": Published(197, 197, 820, 200, 15),
    "TPU v5e": Published(197, 197, 820, 200, 15),
    "TPU v5": Published(459, 459, 2460, 600, 15),
    "TPU v4": Published(275, 275, 1230, 270, 15),
}
_UNKNOWN = {"gpu": "A100", "tpu": "TPU v5 lite"}


def published_figures(device: Any) -> Published:
    """Returns the figures of a GPU or TPU. One that is not in the table counts as a common one of its platform."""
    return figures_by_name(device.device_kind) or _ACCELERATORS[_UNKNOWN.get(device.platform, "A100")]


def has_bfloat16(device: Any) -> bool:
    """Whether its matrix units take bfloat16. NVIDIA's do from the A100 on."""
    return not any(name in device.device_kind for name in ("T4", "V100"))


def figures_by_name(device_kind: str) -> Published | None:
    for name, figures in _ACCELERATORS.items():
        if name.lower() in device_kind.lower():
            return figures
    return None
