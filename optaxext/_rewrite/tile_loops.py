"""One loop over tiles: which ops it can take along an axis, what that costs, and running it."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._advice.mistakes import SetupWarning
from optaxext._program import calls
from optaxext._program.axis_rules import reduction_of, sum_dtype
from optaxext._program.blocks import Block, on_mesh_of
from optaxext._program.costs import auto_devices, device_bytes, estimate_peak
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import Label, mark
from optaxext._program.slicing import Slicing, run_block
from optaxext._rewrite.xla.waiting import filled_after
from optaxext._rewrite.xla.wide_sums import widen_on_cpu

Retile = Callable[[Graph], Graph]

_LANES = 8  # products are fastest on multiples of this


class TileError(Exception):
    """An op failed to run by blocks, although its axis rule said that it could."""

    def __init__(self, op: Op) -> None:
        super().__init__(op.name)
        self.op = op


def warn_of_failure(error: BaseException | None, op: Op | None = None) -> None:
    """Warns that `op`, or else the whole program, runs as it was written."""
    where = "its large arrays" if op is None else f'the large arrays around one "{op.name}"'
    warnings.warn(
        f"This program could not be tiled ({type(error).__name__}: {error}), so {where} stay whole. Please "
        "report this.",
        SetupWarning,
        stacklevel=2,
    )


def accumulator_bytes(value: Value) -> int:
    return int(device_bytes(value) * sum_dtype(value.aval.dtype).itemsize // value.aval.dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """Runs `steps` a block at a time.

    Attributes:
        steps: The ops in order, with their slicings.
        exits: The results that exist whole afterwards. Each is written along its axis, or reduced.
        largest: The bytes of the largest value that exists only by blocks.
        max_bytes: The size of a tile.
        retile: Tiles a block that is still too large, along another axis.
        outer_bytes: If given, this sets the number of tiles, and `retile` sees to what is larger.
    """

    steps: Sequence[tuple[Op, Slicing]]
    exits: Sequence[Value]
    largest: int
    max_bytes: float
    retile: Retile
    outer_bytes: int = 0

    @functools.cached_property
    def axes(self) -> Mapping[Value, int | None]:
        return {
            v: slicing.axes.get(at) for op, slicing in self.steps for at, v in enumerate(op.outputs, len(op.inputs))
        }

    @functools.cached_property
    def parts(self) -> Sequence[tuple[Value, int | None]]:
        """What it reads from outside: along an axis, or with None whole."""
        read = ((value, slicing.axes.get(at)) for op, slicing in self.steps for at, value in enumerate(op.inputs))
        return list(dict.fromkeys(part for part in read if part[1] is None or self.axes.get(part[0]) != part[1]))

    @functools.cached_property
    def shards(self) -> int:
        """Which axes an Auto mesh splits is unknown, so any may be split between all of its devices."""
        explicit = math.lcm(*(slicing.shards for _, slicing in self.steps))
        return explicit * math.gcd(self._length // explicit, max(map(auto_devices, self.axes)))

    @property
    def units(self) -> int:
        """The number of the smallest possible tiles."""
        return self._length // self.shards

    @property
    def wanted_count(self) -> int:
        return max(2, math.ceil((self.outer_bytes or self.largest) / self.max_bytes))

    @functools.cached_property
    def size(self) -> int:
        """The units in a tile. A shorter last tile doubles the code, so a near divisor is better."""
        most = max(1, self.units // self.wanted_count)
        divisors = [size for size in range(most, most // 2, -1) if self.units % size == 0]
        aligned = [size for size in divisors if size % _LANES == 0]
        return (aligned or divisors or [most - most % _LANES or most])[0]

    @property
    def is_too_large(self) -> bool:
        """Whether a tile must be tiled again, along another axis."""
        return self.largest * self.size > self.max_bytes * self.units

    def op(self) -> Op:
        inputs = tuple(dict.fromkeys(value for value, _ in self.parts))
        tiles = {size: self._traced(size) for size in (self.size, self.units % self.size) if size}
        wider = sum(accumulator_bytes(v) - device_bytes(v) for v in self.exits if self.axes[v] is None)
        blocks = (
            inner for inner, (_, axis) in zip(tiles[self.size].inputs[1:], self.parts, strict=True) if axis is not None
        )
        held = wider + sum(map(device_bytes, blocks)) + estimate_peak(tiles[self.size]).nbytes
        run = functools.partial(self._run, inputs, tiles)
        ops, count = tuple(op for op, _ in self.steps), self.units / self.size
        params = {"held_bytes": held, "tile": tiles[self.size], "count": count, "ops": ops}
        return Op(calls.TILES, inputs, tuple(self.exits), run, params)

    @property
    def _length(self) -> int:
        return math.gcd(*(slicing.length for _, slicing in self.steps))

    def _traced(self, size: int) -> Graph:
        """From where a tile of `size` starts, and its parts, to its share of the exits."""

        def part(value: Value, axis: int | None) -> Value:
            shape = value.shape if axis is None else Block(0, size, self.units).shape(value.shape, axis)
            return Value(value.aval.update(shape=shape))

        with on_mesh_of(self.exits[0].aval):
            everywhere = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
            inputs = [
                Value(jax.core.ShapedArray((), jnp.int32, sharding=everywhere)),
                *(part(*each) for each in self.parts),
            ]
            tile = Graph.traced(lambda at, *parts: self._tile(Block(at, size, self.units, self.shards), *parts), inputs)
        return widen_on_cpu(self.retile(tile) if self.is_too_large else tile)

    def _run(self, inputs: Sequence[Value], tiles: Mapping[int, Graph], *arguments: Any) -> list[Any]:
        try:
            return self._looped(inputs, tiles, arguments)
        except jax.errors.JaxRuntimeError:  # outside a jit the loop really runs, and its ops whole would take more
            raise
        except Exception as error:  # JAX keeps adding types, and the ops as they were written are right
            warn_of_failure(error, self.steps[-1][0])
            known = dict(zip(inputs, arguments, strict=True))
            plain = Graph.around([op for op, _ in self.steps], self.exits)
            return plain.run(*(known[value] for value in plain.inputs))

    def _looped(self, inputs: Sequence[Value], tiles: Mapping[int, Graph], arguments: Sequence[Any]) -> list[Any]:
        whole, makers = dict(zip(inputs, arguments, strict=True)), {v: op for op, _ in self.steps for v in op.outputs}

        def iteration(start: Any, size: int, totals: list[Any]) -> list[Any]:
            block = Block(start, size, self.units, self.shards)
            parts = [whole[value] if axis is None else block.read(whole[value], axis) for value, axis in self.parts]
            shares = tiles[size].run(start, *parts)
            return [joined(block, *each) for each in zip(self.exits, totals, shares, strict=True)]

        def joined(block: Block, value: Value, total: Any, share: Any) -> Any:
            if (axis := self.axes[value]) is not None:
                return block.write(total, share, axis)
            with on_mesh_of(value.aval):
                return reduction_of(makers[value]).pair(total, share.astype(total.dtype))

        def empty(value: Value) -> Any:
            is_sum = self.axes[value] is None
            dtype = sum_dtype(value.aval.dtype) if is_sum else value.aval.dtype
            with makers[value].source(), on_mesh_of(value.aval):
                start = reduction_of(makers[value]).along(jnp.zeros(0, dtype), (0,)) if is_sum else jnp.zeros((), dtype)
                zeros = ad.zeros_like_aval(value.aval.update(dtype=dtype, weak_type=False))
                return filled_after(zeros, start, arguments)

        def finished(value: Value, total: Any) -> Any:
            with on_mesh_of(value.aval):
                return total.astype(value.aval.dtype)

        count, rest = divmod(self.units, self.size)
        with on_mesh_of(self.exits[0].aval):
            totals = list(map(empty, self.exits))
            starts = mark(jnp.arange(count, dtype=jnp.int32) * self.size, Label.TILE_STARTS)
            totals, _ = lax.scan(lambda totals, start: (iteration(start, self.size, totals), None), totals, starts)
            totals = iteration(jnp.int32(count * self.size), rest, totals) if rest else totals
            return list(map(finished, self.exits, totals))

    def _tile(self, block: Block, *parts: Any) -> list[Any]:
        known = dict(zip(self.parts, parts, strict=True))
        for op, slicing in self.steps:
            operands = [known[value, slicing.axes.get(at)] for at, value in enumerate(op.inputs)]
            try:
                results = run_block(op, slicing, block, operands)
            except Exception as error:
                raise TileError(op) from error
            known |= {
                (value, -1 if slicing.reduces else self.axes[value]): new
                for value, new in zip(op.outputs, results, strict=True)
            }
        return [known[value, -1 if self.axes[value] is None else self.axes[value]] for value in self.exits]
