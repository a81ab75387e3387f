"""A traced update, split into one small program for each leaf and one that they all share.

Leaves whose programs are equal are treated alike, whatever selectors, masks or paths led to that. Equal programs can
run once, on stacked inputs, under `vmap`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from optaxext._program import calls
from optaxext._program.equality import equation_key, value_key
from optaxext._program.graph import Graph, Op, Value

# Values are numbered. The first numbers are those of the traced function's arguments.
ValueId = int

_LONGEST_TAIL = 6


class MixesLeavesError(Exception):
    """Its arguments are the paths of two leaves that meet in one operation."""


class Operation(NamedTuple):
    op: Op
    inputs: tuple[ValueId, ...]
    outputs: tuple[ValueId, ...]


@dataclasses.dataclass
class Program:
    """`owners` gives the path of the leaf that a value depends on. Shared values and operations have the owner None."""

    owners: dict[ValueId, str]
    operations: dict[str | None, list[Operation]]
    constants: dict[ValueId, Any]
    results: list[ValueId]
    tail: list[Operation] = dataclasses.field(default_factory=list)  # runs last, and never on stacks


class LeafProgram(NamedTuple):
    """Leaves with equal `signature`s compute the same `outputs` from their own `inputs`."""

    signature: Hashable
    inputs: list[ValueId]
    outputs: list[ValueId]


def split_by_leaf(closed: Any, owners: Mapping[ValueId, str], carried: Mapping[int, ValueId]) -> Program:
    """Splits a closed jaxpr whose arguments `owners` belong to leaves.

    `carried` maps the position of a result to the argument that it becomes at the next step. State belongs to the leaf
    that its next value depends on, so nothing need be known about how an optimizer arranges it.
    """
    whole = Graph.of(closed)
    while True:
        program = _Splitter(len(whole.inputs), owners).split(whole)
        found = {
            argument: program.owners[program.results[position]]
            for position, argument in carried.items()
            if program.results[position] in program.owners
        }
        for argument in found.keys() & owners.keys():
            _only_owner({found[argument], owners[argument]})
        if found.keys() <= owners.keys():
            return program
        owners = {**owners, **found}


def split_off_tails(program: Program, params: Collection[ValueId], states: Collection[ValueId]) -> None:
    """Moves a parameter's uses to the tail where they are a few last touches to its update, as weight decay is.

    Those fuse with `apply_updates`, and the parameter need not be copied into a stack.
    """
    for path, operations in program.operations.items():
        reached: set[ValueId] = set()
        head, tail = [], []
        for operation in operations:
            if any(value in params or value in reached for value in operation.inputs):
                reached.update(operation.outputs)
                tail.append(operation)
            else:
                head.append(operation)
        if _is_short_and_elementwise(tail) and reached.isdisjoint(states):
            program.operations[path] = head
            program.tail += tail


def _is_short_and_elementwise(operations: Sequence[Operation]) -> bool:
    length, shapes = 0, set[tuple[int, ...]]()
    for operation in operations:
        length += len(list(calls.nested_ops(operation.op)))
        shapes.update(value.shape for value in operation.op.outputs)
    return length <= _LONGEST_TAIL and len(shapes) == 1


def leaf_programs(program: Program) -> dict[str, LeafProgram]:
    """The program of each leaf that has one. One that `vmap` would change gets a signature that no other has."""
    needed = set(program.results)
    for operation in program.tail:
        needed.update(operation.inputs)
    jaxpr_keys: dict[Hashable, int] = {}
    is_batchable: dict[Hashable, bool] = {}
    programs = {}
    for path, operations in program.operations.items():
        if path is None or not operations:
            continue
        own = _leaf_program(operations, program.owners, needed, jaxpr_keys)
        if own.signature not in is_batchable:
            is_batchable[own.signature] = all(_survives_vmap(operation.op) for operation in operations)
        programs[path] = own if is_batchable[own.signature] else own._replace(signature=path)
    return programs


def _leaf_program(
    operations: Sequence[Operation],
    owned: Collection[ValueId],
    needed: Collection[ValueId],
    jaxpr_keys: dict[Hashable, int],
) -> LeafProgram:
    """The signature numbers a leaf's own values -1, -2 and so on as they appear. Shared values keep their numbers."""
    local: dict[ValueId, int] = {}
    inputs, outputs, signature = [], [], []
    for operation in operations:
        for value, operand in zip(operation.inputs, operation.op.inputs, strict=True):
            if value in owned and value not in local:
                inputs.append(value)
                local[value] = -len(local) - 1
                signature.append(operand.aval)
        operands = [local.get(value, value) for value in operation.inputs]
        signature.append((equation_key(operation.op.equation, jaxpr_keys), *operands))
        for value in operation.outputs:
            local[value] = -len(local) - 1
            if value in needed:
                outputs.append(value)
    signature += [local[value] for value in outputs]
    return LeafProgram(tuple(signature), inputs, outputs)


def run(operations: Iterable[Operation], known: Mapping[ValueId, Any]) -> Mapping[ValueId, Any]:
    """The `known` values, and all that `operations` compute from them."""
    values: collections.ChainMap[ValueId, Any] = collections.ChainMap({}, known)  # type: ignore[arg-type]
    for op, inputs, outputs in operations:
        values.update(zip(outputs, op.run([values[value] for value in inputs]), strict=True))
    return values


class _Splitter:
    """One pass over a jaxpr. Repeated shared work, such as a bias correction for each leaf, gets one number."""

    def __init__(self, arguments: int, owners: Mapping[ValueId, str]) -> None:
        self._program = Program(dict(owners), collections.defaultdict(list), {}, [])
        self._arguments = range(arguments)
        self._numbers = itertools.count(arguments)
        self._shared: dict[Hashable, tuple[ValueId, ...]] = {}
        self._jaxpr_keys: dict[Hashable, int] = {}

    def split(self, whole: Graph) -> Program:
        self._program.results = self._read(whole, self._arguments)
        return self._program

    def _read(self, program: Graph, arguments: Sequence[ValueId]) -> list[ValueId]:
        values = dict(zip(program.inputs, arguments, strict=True))

        def number(value: Value) -> ValueId:
            return values[value] if value.constant is None else self._constant(value.constant, value.aval)

        for op in program.ops:
            values.update(zip(op.outputs, self._add(op, tuple(map(number, op.inputs))), strict=True))
        return list(map(number, program.results))

    def _add(self, op: Op, inputs: tuple[ValueId, ...]) -> Sequence[ValueId]:
        owners = {self._program.owners[value] for value in inputs if value in self._program.owners}
        if len(owners) > 1 and op.name == "jit":
            return self._read(calls.programs(op)[0], inputs)
        owner = _only_owner(owners)
        key = None if owners or op.equation.effects else (equation_key(op.equation, self._jaxpr_keys), inputs)
        if key in self._shared:
            return self._shared[key]
        outputs = tuple(next(self._numbers) for _ in op.outputs)
        self._program.operations[owner].append(Operation(op, inputs, outputs))
        if owner is not None:
            self._program.owners.update(dict.fromkeys(outputs, owner))
        elif key is not None:
            self._shared[key] = outputs
        return outputs

    def _constant(self, value: Any, aval: Any) -> ValueId:
        key = ("constant", value_key(value), aval)
        if key not in self._shared:
            self._shared[key] = (next(self._numbers),)
            self._program.constants[self._shared[key][0]] = value
        return self._shared[key][0]


def _survives_vmap(op: Op) -> bool:
    """A callback may refuse to be batched, and some generators give other random bits when they are."""
    return not any(word in each.name for each in calls.nested_ops(op) for word in ("callback", "random_", "rng_"))


def _only_owner(owners: set[str]) -> str | None:
    if len(owners) > 1:
        raise MixesLeavesError(*sorted(owners)[:2])
    return next(iter(owners), None)
