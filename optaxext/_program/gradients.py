"""Where each value of a training step stands: in which backward pass it lies, and whose gradient it is made of.

A value that a gradient reaches by way of arrays alone, such as a new moment, is *full-size*. One that it reaches only
by way of a few numbers, as it does the norm, is a *global reduction*.
"""

from collections.abc import Collection, Mapping

from optaxext._program.calls import runs_at_most_once
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import Label

PASS_START = "backward_pass"  # the op that gives a backward pass the loss's cotangent; `index` counts from 0
# Fewer numbers than this, reduced from a larger array, are global reductions: a few sums returned side by side.
FEW = 4

# Values that cost no memory of their own, each with the donated argument that it may overwrite, if one has its type.
Donations = Mapping[Value, Value | None]


class GradientFlow:
    """The analysis of one step. It is keyed by values, so it stays true of those that a later pass keeps.

    Attributes:
        passes: The index of the backward pass that computes a value.
        owners: The leaves whose gradients a full-size value is made of.
        sources: The latest pass that a value reads, and the gradient if it reads only one of that pass.
        buffers: Sums of a gradient and an array of the state, as under `accumulate`, each with that array.
    """

    def __init__(self, state: Collection[Value] = (), scanned: Collection[str] = ()) -> None:
        self.passes: dict[Value, int] = {}
        self.owners: dict[Value, frozenset[str]] = {}
        self.sources: dict[Value, tuple[int, Value | None]] = {}
        self.buffers: dict[Value, Value] = {}
        self._scanned, self._state = scanned, {value: value for value in state}

    @classmethod
    def of(cls, graph: Graph, state: Collection[Value] = (), scanned: Collection[str] = ()) -> "GradientFlow":
        flow = cls(state, scanned)
        for op in graph.ops:
            flow.visit(op)
        return flow

    def pass_of(self, op: Op) -> int | None:
        """The index of the backward pass that `op` belongs to. None for the forward pass and the optimizer."""
        return max((self.passes[value] for value in op.outputs or op.inputs if value in self.passes), default=None)

    def full_size_inputs(self, op: Op) -> list[Value]:
        return [value for value in op.inputs if value in self.owners]

    def leaves_of(self, op: Op) -> frozenset[str]:
        """The leaves whose gradients `op` reads in full size."""
        if op.leaf is not None:
            return frozenset([op.leaf])
        return frozenset().union(*(self.owners[value] for value in self.full_size_inputs(op)))

    def is_conditional_step(self, op: Op) -> bool:
        """Whether `op` is a loop of at most one iteration that gradients reach only in buffers, as in `accumulate`."""
        arrays = self.full_size_inputs(op)
        return bool(arrays) and all(value in self._state for value in arrays) and runs_at_most_once(op)

    def visit(self, op: Op) -> None:
        """Takes in the next op."""
        index = self._backward_pass_of(op)
        if index is not None:
            self.passes |= dict.fromkeys(op.outputs, index)
            self.sources |= dict.fromkeys(op.outputs, (index, None))
            return
        self._note_sources(op)
        if self.is_conditional_step(op):
            self.buffers |= {value: self._state[value] for value in self.full_size_inputs(op)}
        else:
            self._note_owners(op)
            self._note_new_state(op)

    def _backward_pass_of(self, op: Op) -> int | None:
        """A backward pass ends where it hands a gradient or the loss to the optimizer."""
        if op.name == PASS_START:
            return int(op.params["index"])
        if op.leaf is not None or op.label is Label.LOSS:
            return None
        return max((self.passes[value] for value in op.inputs if value in self.passes), default=None)

    def _note_sources(self, op: Op) -> None:
        read = [self.sources[value] for value in op.inputs if value in self.sources]
        if not read or op.label is Label.LOSS:
            return
        latest = max(index for index, _ in read)
        gradients = {gradient for index, gradient in read if index == latest}
        only_gradient = None
        if op.leaf is not None:
            only_gradient = op.outputs[0]
        elif len(gradients) == 1 and not self.is_conditional_step(op):
            (only_gradient,) = gradients
        self.sources |= dict.fromkeys(op.outputs, (latest, only_gradient))

    def _note_owners(self, op: Op) -> None:
        """A stack's statistic with one number a layer is full-size too, since its layers can step one by one."""
        leaves, least_size = self.leaves_of(op), 2
        if op.leaf is None and leaves.isdisjoint(self._scanned):
            least_size = min([FEW, *(value.size for value in self.full_size_inputs(op))])
        if leaves:
            self.owners |= {value: leaves for value in op.outputs if value.size >= least_size}

    def _note_new_state(self, op: Op) -> None:
        """Takes a result for the next value of the first array of the state that has its type."""
        stored = [value for value in op.inputs if value in self._state]
        for value in op.outputs:
            alike = [old for old in stored if old.has_type_of(value)]
            if alike:
                self._state[value] = self._state[alike[0]]


def find_donations(graph: Graph, stored: int, flow: GradientFlow) -> Donations:
    """Finds what each value may overwrite. The first `stored` results replace the first `stored` arguments."""
    pairs = zip(graph.results[:stored], graph.inputs, strict=False)
    donations = {new: old if new.has_type_of(old) else None for new, old in pairs}
    steps = filter(flow.is_conditional_step, graph.ops)
    after_steps = graph.descendants(value for op in steps for value in op.outputs)
    for value, old in flow.buffers.items():
        # A buffer that is read again after the inner step cannot be overwritten before it.
        if all(after_steps.isdisjoint(op.outputs) for op in graph.users[old]):
            donations[value] = old
    return donations
