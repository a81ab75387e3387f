"""Choosing a batch size on the host: once from compiled memory figures, or step by step from measured use."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import jax

from optaxext._program.costs import lowered_bytes, traced_bytes
from optaxext._step.refusal import MemoryLimitError
from optaxext._step.step import TrainStep
from optaxext._tree.checks import check_count, check_positive, check_range, is_traced
from optaxext._tree.sizes import as_bytes

_SHRINK_ABOVE, _GROW_BELOW = 1.1, 0.8
_LARGEST_OVER_BASE = 4
_MOST_GROWTH = 16  # between two probes, since `make_args` may allocate what it is asked for
_FLAT_UNITS = 4096  # a step that needs no more memory for this many batches does not depend on the batch


class BatchSizer:
    """Moves a batch size by a tenth at a time, until memory and bandwidth use lie near their thresholds.

    Pressure is the larger of use / threshold. Above 1.1 the size falls and under 0.8 it grows, always by at least
    `multiple_of`. It stays between `multiple_of` and 4 times `base`.

    ```python
    import optaxext as ox

    sizer = ox.BatchSizer(100, memory_threshold="8GiB")
    assert sizer.adjust(memory=10 * 2**30) == 90
    ```

    Args:
        base: The first size, rounded down to a multiple of `multiple_of`.
        memory_threshold: The use to aim at, in the unit that `adjust` gets. A text such as "8GiB" means bytes.
            Use may settle up to a tenth above it.
        bandwidth_threshold: The same for bandwidth. None ignores bandwidth.
        multiple_of: Every size is a multiple of this, so a step compiles at most 4 base / multiple_of times.
    """

    def __init__(
        self,
        base: int,
        *,
        memory_threshold: float | str,
        bandwidth_threshold: float | None = None,
        multiple_of: int = 1,
    ) -> None:
        _require_concrete(
            base=base,
            memory_threshold=memory_threshold,
            bandwidth_threshold=bandwidth_threshold,
            multiple_of=multiple_of,
        )
        check_count("base", base, 1, hint="Pass the first batch size.")
        check_count("multiple_of", multiple_of, 1)
        if isinstance(memory_threshold, str):
            memory_threshold = as_bytes("memory_threshold", memory_threshold)
        check_positive("memory_threshold", memory_threshold, hint="Pass the use to aim at, in bytes, say.")
        if bandwidth_threshold is not None:
            check_positive("bandwidth_threshold", bandwidth_threshold, hint="Pass None to ignore bandwidth.")
        self._base, self._multiple = int(base), int(multiple_of)
        if self._base < self._multiple:
            raise ValueError(f"base must be at least multiple_of={multiple_of}, got {base}. Raise it.")
        self._memory_threshold = float(memory_threshold)
        self._bandwidth_threshold = None if bandwidth_threshold is None else float(bandwidth_threshold)
        self._size, self._pressure = self._rounded_down(self._base), 0.0

    @property
    def size(self) -> int:
        """The batch size to use now."""
        return self._size

    def adjust(self, memory: float | str, bandwidth: float = 0.0) -> int:
        """The next batch size, given the use that was measured at the present one.

        Args:
            memory: The memory in use, in the unit of `memory_threshold`.
            bandwidth: The same for bandwidth.

        Returns:
            The new `size`.
        """
        _require_concrete(memory=memory, bandwidth=bandwidth)
        if memory is None:
            raise ValueError(
                "memory must be a number, got None. A CPU has no memory_stats(): "
                "use the figures of jax.jit(step).lower(...).compile().memory_analysis()."
            )
        if isinstance(memory, str):
            memory = as_bytes("memory", memory, least=0)
        check_range("memory", memory, 0, ends="[]", hint="Pass the use at the present batch size.")
        check_range("bandwidth", bandwidth, 0, ends="[]", hint="Pass the use at the present batch size.")
        by_bandwidth = 0.0 if self._bandwidth_threshold is None else float(bandwidth) / self._bandwidth_threshold
        self._pressure = max(float(memory) / self._memory_threshold, by_bandwidth)
        tenth = self._multiple * max(1, (self._size // self._multiple + 5) // 10)
        if self._pressure > _SHRINK_ABOVE:
            self._size = max(self._size - tenth, self._multiple)
        elif self._pressure < _GROW_BELOW:
            self._size = min(self._size + tenth, self._rounded_down(_LARGEST_OVER_BASE * self._base))
        return self._size

    def utilization(self) -> dict[str, float | None]:
        """The current and base size, the two thresholds, and the pressure at the latest `adjust` (0 before any).

        Returns:
            A dict with "current_size", "base_size", "memory_threshold", "bandwidth_threshold" and "pressure".
        """
        return {
            "current_size": self._size,
            "base_size": self._base,
            "memory_threshold": self._memory_threshold,
            "bandwidth_threshold": self._bandwidth_threshold,
            "pressure": self._pressure,
        }

    def _rounded_down(self, size: int) -> int:
        return size - size % self._multiple

    def __repr__(self) -> str:
        return f"BatchSizer({', '.join(f'{name}={value}' for name, value in self.utilization().items())})"


def largest_batch(
    step: Callable[..., Any], make_args: Callable[[int], Any], memory_limit: float | str, *, multiple_of: int = 1
) -> int:
    """The largest batch size at which `step` needs at most `memory_limit` bytes a device. It compiles, and never runs.

    The need is that of arguments, results and temporaries, with donated buffers counted once, and closed-over arrays.
    A `train_step` with a `memory_limit` is planned for each size, and a size that it refuses does not fit.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    size = ox.largest_batch(jnp.tanh, lambda n: (jax.ShapeDtypeStruct((n, 256), jnp.float32),), "1MiB")
    assert size == 512
    ```

    Args:
        step: A function. Jit it yourself to give it donation, shardings or static arguments.
        make_args: Gives the arguments of `step` for a batch size. `jax.ShapeDtypeStruct`s allocate nothing.
        memory_limit: A number of bytes, or a text such as "24GiB".
        multiple_of: Only multiples of this are tried, as a batch that is split across devices needs.

    Returns:
        The batch size.
    """
    for name, function in (("step", step), ("make_args", make_args)):
        if not callable(function):
            raise ValueError(f"{name} must be a function, got {function!r:.80}. Pass step, and lambda n: (its args).")
    _require_concrete(memory_limit=memory_limit, multiple_of=multiple_of)
    memory_limit = as_bytes("memory_limit", memory_limit)
    check_count("multiple_of", multiple_of, 1)
    jitted, multiple = step if hasattr(step, "lower") else jax.jit(step), int(multiple_of)

    def arguments(units: int) -> Any:
        args = make_args(units * multiple)
        return args if isinstance(args, tuple | list) else (args,)

    def need(units: int) -> float:
        return _compiled_bytes(jitted, arguments(units))

    least = need(1)
    if least > memory_limit:
        needed = (
            f"{least:,.0f} bytes" if math.isfinite(least) else "more than the device or the step's own limit allows"
        )
        raise ValueError(
            f"Even a batch of {multiple} needs {needed}, and memory_limit is {float(memory_limit):,.0f}. "
            "Raise the limit, donate the parameters and the state, or shard them."
        )
    if isinstance(step, TrainStep) and (limit := step.limit_bytes(*arguments(1))) <= memory_limit:
        # Its plans fill its limit at any size. Its least peak does grow with the batch, and takes fewer compiles.
        def lowest(units: int) -> float:
            return step.least_bytes(*arguments(units))

        known = _last_that_fits(lowest, lowest(1), limit)
        return multiple * _last_near(lambda units: need(units) <= limit, known)
    return multiple * _last_that_fits(need, least, float(memory_limit))


def _last_near(fits: Callable[[int], bool], low: int) -> int:
    """Finds the last size that fits, searching up from `low`, which fits and is seldom far below it."""
    gap = 1
    while fits(low + gap):
        low, gap = low + gap, 2 * gap
    return low + bisect.bisect_left(range(low + 1, low + gap), True, key=lambda units: not fits(units))


def _last_that_fits(need: Callable[[int], float], least: float, limit: float) -> int:
    """Finds the last size whose need is within the limit. `least` is the need of size 1.

    Memory is nearly linear in the batch, so a line through two probes finds the answer in a few compiles. `low` is the
    largest size that is known to fit, and `high` the smallest that is known not to.
    """
    needs, low, high = {1: least}, 1, math.inf
    while high - low > 1:
        if low >= _FLAT_UNITS and needs[low] == least:
            raise ValueError(
                f"step needs {least:,.0f} bytes whatever the batch size is. "
                "Check that make_args(n) returns a batch of n, and that the results of step depend on it."
            )
        guess = _crossing(needs, limit)
        if math.isinf(high):
            # Where the line keeps falling short, doubling bounds the number of compiles.
            floor = low + 1 if len(needs) < 8 else 2 * low
            probe = int(min(max(guess, floor), low * _MOST_GROWTH))
        elif low <= guess < high + 1 and len(needs) % 4 != 0:  # every fourth probe bisects, in case the line misleads
            probe = int(min(max(guess, low + 1), high - 1))
        else:
            probe = int(low + high) // 2
        needs[probe] = need(probe)
        low, high = (probe, high) if needs[probe] <= limit else (low, probe)
    return low


def _crossing(needs: dict[int, float], limit: float) -> float:
    """Returns where the line through the latest two probes meets the limit, or infinity if it never does."""
    if len(needs) < 2:
        return math.inf
    (before, need_before), (last, need_last) = list(needs.items())[-2:]
    slope = (need_last - need_before) / (last - before)
    return last + (limit - need_last) / slope if 0 < slope < math.inf else math.inf


def _compiled_bytes(jitted: Any, args: Any) -> float:
    try:
        if not hasattr(jitted, "trace"):  # as under Equinox
            return lowered_bytes(lambda: jitted.lower(*args))
        traced = jitted.trace(*args)
        return traced_bytes(getattr(traced, "traced", traced))  # NNX wraps JAX's
    except MemoryLimitError:
        return math.inf


def _require_concrete(**values: Any) -> None:
    for name, value in values.items():
        if is_traced(value):
            raise ValueError(
                f"{name} is traced, but a batch size is a shape, chosen on the host. Call this outside jit."
            )
