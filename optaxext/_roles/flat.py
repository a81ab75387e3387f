"""A program with its calls, branches and loops opened into one graph, which is for reading and cannot run.

Their boundaries become ops that do the same to axes: a scan unstacks what it scans, and a branch selects its results.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from optaxext._program import calls
from optaxext._program.graph import Graph, Op, Value

CARRY = "max"  # of a loop's first value and the one that its body feeds back, which a later op makes
RESIZE = "tile"  # between an array and one device's share of it


@dataclasses.dataclass(frozen=True)
class Flat:
    """`graph` has only the ops that its results need. `callers` has, for a value, the call or loop that it lay in."""

    graph: Graph
    callers: Mapping[Value, Op]

    @classmethod
    def of(cls, nested: Graph) -> "Flat":
        callers: dict[Value, Op] = {}

        def visit(op: Op) -> Graph | None:
            if (inside := _opened(op)) is not None:
                callers.update((own.outputs[0], op) for own in inside.ops if own.outputs)
            return inside

        whole = nested.expanded(visit)
        needed = whole.ancestors(whole.results)
        ops = [op for op in whole.ops if not needed.isdisjoint(op.outputs)]
        return cls(Graph(whole.inputs, ops, whole.results), callers)

    def is_under(self, op: Op | None, transform: str) -> bool:
        """Whether JAX made `op` for a `transform` of the user's code, such as "vmap"."""
        while op is not None:
            if op.equation is not None and f"{transform}(" in str(op.equation.source_info.name_stack):
                return True
            op = self.callers.get(op.outputs[0])
        return False

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """Returns `values` and all that is computed from them, also in a loop's later iterations."""
        reached, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in reached:
                reached.add(value)
                pending += (made for op in self.graph.users.get(value, ()) for made in op.outputs)
        return reached

    def ancestors(self, values: Iterable[Value], stops: Collection[str]) -> set[Value]:
        """Returns `values` and all that they are computed from, but not beyond the primitives in `stops`."""
        return Graph([], [op for op in self.graph.ops if op.name not in stops], []).ancestors(values)

    def copied_input(self, value: Value) -> Value | None:
        """The input of which `value` is a copy, if there is one."""
        source = value
        while (op := self.graph.producers.get(source)) is not None and op.inputs:
            source = op.inputs[0]
        return source if op is None and source.constant is None and self.is_copy(value, source) else None

    def is_copy(self, value: Value, source: Value) -> bool:
        """Whether `value` is `source`, having only passed through calls and loops."""
        seen, pending, permutation = {source}, [value], list(range(len(source.shape)))
        transposes = []
        while pending:
            if (own := pending.pop()) not in seen:
                seen.add(own)
                op = self.graph.producers.get(own)
                if op is None or not (op.equation is None or op.name in ("copy", "sharding_constraint", "transpose")):
                    return False
                pending += op.inputs
                if op.name == "transpose" and len(op.params["permutation"]) == len(permutation):
                    transposes.append(op.params["permutation"])
        for order in reversed(transposes):
            permutation = [permutation[axis] for axis in order]
        return value.shape == source.shape and permutation == sorted(permutation)


def is_carry(op: Op) -> bool:
    return op.name == CARRY and op.equation is None


def _opened(op: Op) -> Graph | None:
    if op.equation is None or not (programs := calls.programs(op)):
        return None
    if op.name == "cond":
        branches = [program.applied(op.inputs[1:]) for program in programs]
        choices = zip(op.outputs, *(branch.results for branch in branches), strict=True)
        selects = [Op("select_n", tuple(results), (output.fresh(),)) for output, *results in choices]
        return _ending_in([own for branch in branches for own in branch.ops], selects)
    if op.name == "scan":
        return _loop(op, programs[0], op.inputs, *calls.scan_parts(op))
    if op.name == "while":
        operands = [op.inputs[place] for place in calls.operand_places(op, 1)]
        return _loop(op, programs[1], operands, len(operands) - len(op.outputs), len(op.outputs))
    if op.name == "shard_map":
        entries = _each(RESIZE, op.inputs, programs[0].inputs)
        body = programs[0].applied([entry.outputs[0] for entry in entries])
        return _ending_in([*entries, *body.ops], _each(RESIZE, body.results, op.outputs))
    return programs[0].applied(op.inputs)


def _loop(op: Op, body: Graph, operands: Sequence[Value], constants: int, carries: int) -> Graph:
    """Opens a loop into one iteration, in which each carry that changes reads its own result too."""
    inputs, entries, feedback = list(operands), [], {}
    for at in range(constants, constants + carries):
        if body.results[at - constants] is not body.inputs[at]:
            feedback[at - constants], inputs[at] = operands[at].fresh(), operands[at].fresh()
            entries.append(Op(CARRY, (operands[at], feedback[at - constants]), (inputs[at],)))
    rows = _each("unstack", operands[constants + carries :], body.inputs[constants + carries :])
    body = body.applied([*inputs[: constants + carries], *(row.outputs[0] for row in rows)])
    fed_back = [Op("copy", (body.results[at],), (value,)) for at, value in feedback.items()]
    exits = _each("copy", body.results[:carries], op.outputs[:carries])
    exits += _each("stack", body.results[carries:], op.outputs[carries:])
    return _ending_in([*entries, *rows, *body.ops, *fed_back], exits)


def _each(name: str, values: Sequence[Value], like: Sequence[Value]) -> list[Op]:
    """Makes one op for each of `values`, whose result has the type of its partner in `like`."""
    return [Op(name, (value,), (own.fresh(),), params={"axis": 0}) for value, own in zip(values, like, strict=True)]


def _ending_in(ops: Sequence[Op], exits: Sequence[Op]) -> Graph:
    return Graph([], [*ops, *exits], [op.outputs[0] for op in exits])
