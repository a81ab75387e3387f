"""Which kernel serves a leaf on a chip, or why none does. Lowering and `describe` both ask here."""

import importlib
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optaxext._kernels.chips import Chip, default_chip
from optaxext._tree.layout import Layout

# Each module has `fits`, `is_stored_by_columns` and `square_sums`.
KERNELS = {
    "TPU": "optaxext._kernels.tpu",
    "Mosaic GPU": "optaxext._kernels.mosaic_gpu",
}

_MIN_SIDE = 128  # a narrower matrix would fill its blocks with padding
_MOSAIC_CAPABILITIES = (9, 10)  # Hopper, and the Blackwell chips that have as much shared memory


class Choice(NamedTuple):
    """The kernel that serves a leaf, or else the reason why none does."""

    kernel: str | None = None  # a key of KERNELS
    reason: str | None = None  # why XLA serves, as a clause that follows "because"


def choose(leaf: Any, layout: Layout, chip: Chip | None = None, *, is_partitioned: bool = False) -> Choice:
    """Chooses the kernel for `leaf`, which is a gradient or its type, on `chip` or else on the default device.

    `is_partitioned` says that the program spans several devices.
    """
    chip = chip or default_chip()
    choice = _for_chip(chip)
    if choice.kernel is None:
        return choice
    if is_partitioned:
        return Choice(reason="the program spans several devices, and the compiler cannot split a kernel")
    if objection := objection_to_leaf(leaf, layout):
        return Choice(reason=objection)
    try:
        kernel = load(choice.kernel)
    except ImportError as error:  # Pallas is experimental
        reason = f"this JAX cannot load the {choice.kernel} kernel ({error})"
        warnings.warn(f'backend="pallas" falls back to "xla" on {chip.platform}: {reason}', stacklevel=1)
        return Choice(reason=reason)
    height, width = leaf.shape[-2:]
    lines, length = ("columns", height) if kernel.is_stored_by_columns(height, width) else ("rows", width)
    return choice if kernel.fits(length, leaf.dtype) else Choice(reason=f"{lines} of {length:,} do not fit on the chip")


def load(kernel: str) -> ModuleType:
    return importlib.import_module(KERNELS[kernel])


def objection_to_leaf(leaf: Any, layout: Layout) -> str | None:
    """Says why no kernel can read `leaf`, or returns None.

    A kernel takes a batch of large matrices as it lies in memory. Any other leaf would have to be copied first.
    """
    ndim = len(leaf.shape)
    if not layout.factored:
        return "the second moments are not factored"
    if leaf.dtype not in (jnp.float32, jnp.bfloat16):
        return f"the kernels read float32 and bfloat16, not {leaf.dtype}"
    if {layout.rows, layout.cols} != {(ndim - 2,), (ndim - 1,)}:
        return "the rows and columns are not the last two axes"
    if any(jax.export.is_symbolic_dim(size) for size in leaf.shape):
        return "the shape is symbolic"
    if min(leaf.shape[-2:]) < _MIN_SIDE:
        return f"a side is shorter than {_MIN_SIDE}"
    return "the stack is empty" if 0 in leaf.shape else None


def _for_chip(chip: Chip) -> Choice:
    if chip.platform == "tpu":
        return Choice("TPU")
    if chip.platform != "cuda":
        return Choice(reason=f"the kernels are for TPUs and NVIDIA GPUs, and the device is {chip.platform}")
    if chip.capability in _MOSAIC_CAPABILITIES:
        return Choice("Mosaic GPU")
    if chip.name is None:
        return Choice(reason="there is no GPU to choose a kernel for")
    return Choice(reason=f"the GPU kernel is for compute capability 9 and 10 (H100, B200), and the GPU is {chip.name}")
