"""Finds the arrays that are cheap to make from stored weights: casts, dequantised blocks, merged adapters."""

from collections.abc import Collection

import jax

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.costs import product_flops
from optaxext._program.decisions import is_float, jumps, runs_once
from optaxext._program.graph import Graph, Op, Value

_BARRIERS = ("fence", "optimization_barrier")
_VIEWS = (COPIES - {"convert_element_type"}) | {"stop_gradient"}
_ARRANGING = {"broadcast_in_dim", "concatenate", "dynamic_slice", "pad", "rev", "slice", "split", "stack", "unstack"}
_CHEAP = ELEMENTWISE | COPIES | _ARRANGING | {"bitcast_convert_type", "iota"}

_MOST_PACKED = 32  # weights in one stored number
_HIGHEST_RANK = 256  # of an adapter that is merged again


class Derived:
    """The values of a graph that are made of weights and constants alone, by ops that are cheap and do not jump.

    Args:
        graph: A program without calls.
        frozen: Its inputs that get no gradient. Its constants count as frozen too.
        trained: Its inputs that get one.
    """

    def __init__(self, graph: Graph, frozen: Collection[Value], trained: Collection[Value]) -> None:
        # For each such value, the size of the largest frozen array that it is made of.
        self._frozen_sizes = dict.fromkeys(trained, 0) | {value: value.size for value in frozen}
        self._makers: dict[Value, Op] = {}
        self._computed: set[Value] = set()
        for op in graph.ops:
            if op.name in _BARRIERS:
                for old, new in zip(op.inputs, op.outputs, strict=True):
                    self._visit(Op("copy", (old,), (new,), lambda same: [same]))
            else:
                self._visit(op)

    def __contains__(self, value: Value) -> bool:
        return value.constant is not None or value in self._frozen_sizes

    def is_frozen(self, value: Value) -> bool:
        """Whether `value` is a frozen array in some form."""
        return value.size > 1 and _MOST_PACKED * self._frozen_size(value) >= value.size

    def is_computed(self, value: Value) -> bool:
        """Whether `value` takes memory of its own, as a transpose or a reshape does not."""
        return value in self._computed

    def needs_copy(self, value: Value) -> bool:
        """Whether a product reads these frozen weights from a copy. XLA:CPU makes one to widen half precision."""
        if not self.is_frozen(value) or not is_float(value) or len(value.shape) < 2:
            return False
        if value.aval.memory_space != jax.memory.Space.Device:  # the model fetches those itself
            return False
        return self.is_computed(value) or value.aval.dtype.itemsize < 4

    def maker(self, value: Value) -> Op | None:
        """The op that derives `value`. None if it is stored."""
        return self._makers.get(value)

    def recipe(self, value: Value) -> Graph:
        """The graph that makes `value`, whose inputs are all stored arrays that it needs, constant or not."""
        ops: dict[Op, None] = {}
        stored: dict[Value, None] = {}

        def add(value: Value) -> None:
            if (op := self._makers.get(value)) is None:
                if value.constant is None or value.size > 1:
                    stored[value] = None
            elif op not in ops:
                for operand in op.inputs:
                    add(operand)
                ops[op] = None

        add(value)
        return Graph(stored, ops, [value])

    def _frozen_size(self, value: Value) -> int:
        return value.size if value.constant is not None else self._frozen_sizes.get(value, 0)

    def _visit(self, op: Op) -> None:
        if not all(value in self for value in op.inputs) or not self._is_cheap(op):
            return
        self._frozen_sizes |= dict.fromkeys(op.outputs, max(map(self._frozen_size, op.inputs), default=0))
        self._makers |= dict.fromkeys(op.outputs, op)
        if op.name not in _VIEWS or not self._computed.isdisjoint(op.inputs):
            self._computed.update(op.outputs)

    def _is_cheap(self, op: Op) -> bool:
        if op.effects or jumps(op) or runs_once(op) or calls.programs(op):
            return False
        if op.name == "gather":  # a codebook's lookup, as for NF4, and no embedding's
            return op.outputs[0].size <= 2 * op.inputs[1].size
        if op.name == "dot_general":
            is_adapter = not any(map(self.is_frozen, op.inputs))
            return is_adapter and product_flops(op) <= 2 * _HIGHEST_RANK * op.outputs[0].size
        return op.name in _CHEAP
