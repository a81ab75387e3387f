"""What work costs on a device, in seconds.

An accelerator's rates are its maker's published figures for dense products, times the share of them that large
programs reach. They need only be good enough to rank plans. They depend on the kind of device alone, so that all hosts
choose the same plan.
"""

import dataclasses
import math
import os
from typing import Any

from optaxext._plan.accelerators import Published, published_figures
from optaxext._program.work import Work

_REACHED = 0.8  # of a published rate

# Measured on two cores of an AMD EPYC. A CPU has no faster products in half precision. Its memory streams
# much faster than `moved_bytes` says, but XLA:CPU stores more than `work.py` counts, so that rate fits whole steps.
_CPU_CORES = 2
_CPU = Work(
    half_flops=400e9,
    single_flops=440e9,
    convolution_flops=420e9,
    kernel_flops=170e9,
    block_flops=230e9,
    instructions=90e9,
    moved_bytes=28e9,
    host_bytes=55e9,
    exchanged_bytes=5e9,
    gathered_bytes=5e9,
    launches=500e3,
)
# XLA:CPU allocates its temporaries anew for each step. The allocator reuses up to 32 MiB, and the system zeroes more.
_CPU_FRESH_BYTES, _REUSED_BYTES = 6e9, 2**25


@dataclasses.dataclass(frozen=True)
class Prices:
    """A device's speed.

    Attributes:
        rates: How much of each kind of work it does in a second.
        fresh_bytes: How many bytes of temporaries it sets up in a second.
        slowness: A factor for all times, which changes no choice. It is the only figure that may differ between hosts.
    """

    rates: Work
    fresh_bytes: float = math.inf
    slowness: float = 1.0

    def seconds(self, work: Work, held_bytes: float = 0) -> float:
        """The time of `work` that holds so many bytes of temporaries, without the `slowness`."""
        working = sum(amount / rate for amount, rate in zip(work, self.rates, strict=True))
        return working + self.allocation_seconds(held_bytes)

    def allocation_seconds(self, held_bytes: float) -> float:
        """Returns the time that it takes to set up so many bytes of temporaries."""
        return max(0, held_bytes - _REUSED_BYTES) / self.fresh_bytes


def prices_of(device: Any, are_weights_split: bool = False) -> Prices:
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or _CPU_CORES
        prices = Prices(_CPU, _CPU_FRESH_BYTES, _CPU_CORES / cores)
    else:
        prices = Prices(_accelerator_rates(published_figures(device)))
    if are_weights_split:
        return prices
    return dataclasses.replace(prices, rates=prices.rates._replace(gathered_bytes=math.inf))


def _accelerator_rates(published: Published) -> Work:
    half, single = (1e12 * _REACHED * rate for rate in published[:2])
    memory, link, host = (1e9 * _REACHED * rate for rate in published[2:])
    return Work(
        half_flops=half,
        single_flops=single,
        convolution_flops=half,
        kernel_flops=0.6 * half,  # as FlashAttention's kernels reach
        block_flops=8 * memory,  # each score goes through memory several times
        instructions=10 * memory,
        moved_bytes=memory,
        host_bytes=host,
        exchanged_bytes=link,
        gathered_bytes=link,
        launches=1 / 3e-6,
    )
