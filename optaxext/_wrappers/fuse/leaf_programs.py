"""A traced update, split into one small program for each leaf and one that they all share.

Leaves whose programs are equal are treated alike, whatever selectors, masks or paths led to that. Equal programs can
run once, on stacked inputs, under `vmap`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from optaxext._math.jaxprs import equation_key, nested_equations, survives_vmap, value_key

# Values are numbered. The first numbers are those of the traced function's arguments.
Value = int

_LONGEST_TAIL = 6


class MixesLeavesError(Exception):
    """Its arguments are the paths of two leaves that meet in one operation."""


class Operation(NamedTuple):
    jaxpr: Any  # the one that holds `equation`
    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclasses.dataclass
class Program:
    """`owners` gives the path of the leaf that a value depends on. Shared values and operations have the owner None."""

    owners: dict[Value, str]
    operations: dict[str | None, list[Operation]]
    constants: dict[Value, Any]
    results: list[Value]
    tail: list[Operation] = dataclasses.field(default_factory=list)  # runs last, and never on stacks


class LeafProgram(NamedTuple):
    """Leaves with equal `signature`s compute the same `outputs` from their own `inputs`."""

    signature: Hashable
    inputs: list[Value]
    outputs: list[Value]


def split_by_leaf(closed: Any, owners: Mapping[Value, str], carried: Mapping[int, Value]) -> Program:
    """Splits a closed jaxpr whose arguments `owners` belong to leaves.

    `carried` maps the position of a result to the argument that it becomes at the next step. State belongs to the leaf
    that its next value depends on, so nothing need be known about how an optimizer arranges it.
    """
    while True:
        program = _Splitter(len(closed.jaxpr.invars), owners).split(closed)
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


def split_off_tails(program: Program, params: Collection[Value], states: Collection[Value]) -> None:
    """Moves a parameter's uses to the tail where they are a few last touches to its update, as weight decay is.

    Those fuse with `apply_updates`, and the parameter need not be copied into a stack.
    """
    for path, operations in program.operations.items():
        reached: set[Value] = set()
        head, tail = [], []
        for operation in operations:
            if any(value in params or value in reached for value in operation.inputs):
                reached.update(operation.outputs)
                tail.append(operation)
            else:
                head.append(operation)
        shapes = {var.aval.shape for operation in tail for var in operation.equation.outvars}
        length = sum(1 for operation in tail for _ in nested_equations(operation.equation))
        if length <= _LONGEST_TAIL and len(shapes) == 1 and not any(value in states for value in reached):
            program.operations[path] = head
            program.tail += tail


def leaf_programs(program: Program) -> dict[str, LeafProgram]:
    """The program of each leaf that has one."""
    results, described = {*program.results, *(value for operation in program.tail for value in operation.inputs)}, {}
    keys: dict[Hashable, int] = {}
    batchable: dict[Hashable, bool] = {}
    for path, operations in program.operations.items():
        if path is None or not operations:
            continue
        local: dict[Value, int] = {}
        inputs, steps = [], []
        for operation in operations:
            for value, atom in zip(operation.inputs, operation.equation.invars, strict=True):
                if value in program.owners and value not in local:
                    inputs.append(value)
                    local[value] = -len(local) - 1
                    steps.append(atom.aval)
            steps.append((equation_key(operation.equation, keys), *(local.get(v, v) for v in operation.inputs)))
            local.update({value: -len(local) - 1 - index for index, value in enumerate(operation.outputs)})
        outputs = [value for operation in operations for value in operation.outputs if value in results]
        signature = (*steps, *(local[value] for value in outputs))
        if signature not in batchable:
            batchable[signature] = all(survives_vmap(operation.equation) for operation in operations)
        described[path] = LeafProgram(signature if batchable[signature] else path, inputs, outputs)
    return described


def run(operations: Iterable[Operation], known: Mapping[Value, Any]) -> Mapping[Value, Any]:
    """The `known` values, and all that `operations` compute from them."""
    values: collections.ChainMap[Value, Any] = collections.ChainMap({}, known)  # type: ignore[arg-type]
    for jaxpr, equation, inputs, outputs in operations:
        pairs = zip(equation.invars, inputs, strict=True)
        arguments = {atom: values[value] for atom, value in pairs if not isinstance(atom, Literal)}
        alone = jaxpr.replace(constvars=[], invars=list(arguments), outvars=equation.outvars, eqns=[equation])
        values.update(zip(outputs, jax.core.eval_jaxpr(alone, [], *arguments.values()), strict=True))
    return values


class _Splitter:
    """One pass over a jaxpr. Repeated shared work, such as a bias correction for each leaf, gets one number."""

    def __init__(self, arguments: int, owners: Mapping[Value, str]) -> None:
        self._program = Program(dict(owners), collections.defaultdict(list), {}, [])
        self._arguments = range(arguments)
        self._numbers = itertools.count(arguments)
        self._shared: dict[Hashable, tuple[Value, ...]] = {}
        self._jaxpr_keys: dict[Hashable, int] = {}

    def split(self, closed: Any) -> Program:
        self._program.results = self._read(closed, self._arguments)
        return self._program

    def _read(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))

        def number(atom: Any) -> Value:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._add(jaxpr, equation, tuple(map(number, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(number, jaxpr.outvars))

    def _add(self, jaxpr: Any, equation: Any, inputs: tuple[Value, ...]) -> Sequence[Value]:
        owners = {self._program.owners[value] for value in inputs if value in self._program.owners}
        if len(owners) > 1 and equation.primitive.name == "jit":
            return self._read(equation.params["jaxpr"], inputs)
        owner = _only_owner(owners)
        key = None if owners or equation.effects else (equation_key(equation, self._jaxpr_keys), inputs)
        if key in self._shared:
            return self._shared[key]
        outputs = tuple(next(self._numbers) for _ in equation.outvars)
        self._program.operations[owner].append(Operation(jaxpr, equation, inputs, outputs))
        if owner is not None:
            self._program.owners.update(dict.fromkeys(outputs, owner))
        elif key is not None:
            self._shared[key] = outputs
        return outputs

    def _constant(self, value: Any, aval: Any = None) -> Value:
        key = ("constant", value_key(value), aval)
        if key not in self._shared:
            self._shared[key] = (next(self._numbers),)
            self._program.constants[self._shared[key][0]] = value
        return self._shared[key][0]


def _only_owner(owners: set[str]) -> str | None:
    if len(owners) > 1:
        raise MixesLeavesError(*sorted(owners)[:2])
    return next(iter(owners), None)
