"""What work costs on a device, in seconds.

An accelerator's rates are its maker's published figures for dense products, times the share of them that large
programs reach. They need only be good enough to rank plans. They depend on the kind of device alone, so that all hosts
choose the same plan.
"""

import dataclasses
import functools
import math
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from optaxext._plan.accelerators import Published, published_figures
from optaxext._program.work import Work

_REACHED = 0.8  # of a published rate

# Measured on two cores of an AMD EPYC with AVX-512. A CPU has no faster products in half precision. Its memory streams
# much faster than `moved_bytes` says, but XLA:CPU stores more than `work.py` counts, so that rate fits whole steps.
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
    """

    rates: Work
    fresh_bytes: float = math.inf

    def seconds(self, work: Work, held_bytes: float = 0) -> float:
        """The time of `work` that holds so many bytes of temporaries."""
        working = sum(amount / rate for amount, rate in zip(work, self.rates, strict=True))
        return working + self.allocation_seconds(held_bytes)

    def allocation_seconds(self, held_bytes: float) -> float:
        """Returns the time that it takes to set up so many bytes of temporaries."""
        return max(0, held_bytes - _REUSED_BYTES) / self.fresh_bytes


def prices_of(device: Any, are_weights_split: bool = False) -> Prices:
    if device.platform == "cpu":
        prices = Prices(_CPU, _CPU_FRESH_BYTES)
    else:
        prices = Prices(_accelerator_rates(published_figures(device)))
    if are_weights_split:
        return prices
    return dataclasses.replace(prices, rates=prices.rates._replace(gathered_bytes=math.inf))


@functools.cache
def cpu_slowness() -> float:
    """Times a product, and returns how many times longer this machine takes than the CPU of the prices.

    CPUs differ severalfold and publish no rates. Only a report may use this, since it varies between hosts and runs.
    """
    with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's mesh and trace
        return _CPU.single_flops / pool.submit(_timed_flops).result()


def _timed_flops() -> float:
    width = 512  # so short a product often runs undisturbed, even on a busy machine
    matrix = jax.device_put(np.ones((width, width), np.float32), jax.local_devices(backend="cpu")[0])
    product = jax.jit(lambda own: own @ own.T)
    return 2 * width**3 / min(timeit.repeat(lambda: product(matrix).block_until_ready(), number=1, repeat=40))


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
