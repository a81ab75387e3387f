"""A traced program as a graph that can be edited, and then run again under a trace."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params


@dataclasses.dataclass(eq=False)
class Value:
    """An argument, a constant or a result of an operation."""

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size * self.aval.dtype.itemsize)


@dataclasses.dataclass(eq=False)
class Op:
    """One equation of a jaxpr, or a `function` of ours that returns a list."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    equation: Any = None
    function: Callable[..., Sequence[Any]] | None = None
    turn: int | None = None  # which backward pass it belongs to, from 0
    leaf: str | None = None  # set on the identity that hands this leaf's gradient to the optimizer
    is_bypassed: bool = False  # the numbers that it only passes on are read from before it

    @property
    def params(self) -> Mapping[str, Any]:
        return {} if self.equation is None else self.equation.params

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.outputs

    def run(self, arguments: Sequence[Any], **changed: Any) -> Sequence[Any]:
        if self.function is not None:
            return self.function(*arguments)
        primitive, source = self.equation.primitive, self.equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), self.equation.ctx.manager:
            results = primitive.bind(*arguments, **primitive.get_bind_params({**self.params, **changed}))
        return results if primitive.multiple_results else [results]


@dataclasses.dataclass(eq=False)
class Graph:
    """`ops` are in an order in which they can run."""

    inputs: list[Value]
    ops: list[Op]
    results: list[Value]

    @classmethod
    def of(cls, closed: Any, inputs: Sequence[Value] | None = None) -> "Graph":
        """The graph of an open or closed jaxpr, reading `inputs` if they are given."""
        jaxpr = getattr(closed, "jaxpr", closed)
        inputs = [Value(var.aval) for var in jaxpr.invars] if inputs is None else list(inputs)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = Value(var.aval, constant)

        def read(atoms: Iterable[Any]) -> list[Value]:
            return [Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

        ops = []
        for equation in jaxpr.eqns:
            outputs = [Value(var.aval) for var in equation.outvars]
            ops.append(Op(equation.primitive.name, read(equation.invars), outputs, equation))
            values.update(zip(equation.outvars, outputs, strict=True))
        return cls(inputs, ops, read(jaxpr.outvars))

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            known.update(
                zip(op.outputs, op.run([known.get(value, value.constant) for value in op.inputs]), strict=True)
            )
        return [known.get(value, value.constant) for value in self.results]

    def expand(self, visit: Callable[[Op], "Graph | None"]) -> None:
        """Shows `visit` every op in order. A graph that it returns replaces the op, and its ops are shown next."""
        pending, kept = self.ops[::-1], []
        replaced: dict[Value, Value] = {}

        def current(value: Value) -> Value:
            while value in replaced:
                value = replaced[value]
            return value

        while pending:
            op = pending.pop()
            op.inputs = list(map(current, op.inputs))
            if (inside := visit(op)) is None:
                kept.append(op)
            else:
                replaced.update(zip(op.outputs, inside.results, strict=True))
                pending += inside.ops[::-1]
        self.ops, self.results = kept, list(map(current, self.results))

    def tidy(self) -> None:
        """Puts each op after those that it reads, and otherwise where it was, and drops what nothing needs."""
        producers, ordered, seen = self.producers(), [], set()
        stack = [(op, False) for op in reversed(self.ops)]
        while stack:
            op, is_ready = stack.pop()
            if is_ready:
                ordered.append(op)
            elif op not in seen:
                seen.add(op)
                stack += [(op, True), *((producers[value], False) for value in op.inputs[::-1] if value in producers)]

        needed, self.ops = set(self.results), []
        for op in reversed(ordered):
            if op.name == "fence":
                kept = [index for index, value in enumerate(op.outputs) if value in needed]
                op.inputs, op.outputs = [op.inputs[index] for index in kept], [op.outputs[index] for index in kept]
            if not needed.isdisjoint(op.outputs) or (op.equation is not None and effects(op.equation)):
                needed.update(op.inputs)
                self.ops.append(op)
        self.ops.reverse()

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def users(self) -> dict[Value, list[Op]]:
        users: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in op.inputs:
                users.setdefault(value, []).append(op)
        return users

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is computed from them."""
        reached = set(values)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached


def effects(program: Any) -> set[str]:
    """The kinds of side effect that a jaxpr or an equation has. To name a mesh axis is none."""
    return {type(effect).__name__ for effect in program.effects} - {"NamedAxisEffect"}


def nested_equations(op: Op) -> Iterator[Any]:
    """The equations inside `op`, at any depth."""
    pending = list(jaxprs_in_params(dict(op.params)))
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            pending += jaxprs_in_params(equation.params)


def scan_parts(op: Op) -> tuple[int, int]:
    """How many constants and carries a scan has. Types say so in every version of JAX, and its parameters do not."""
    body = op.params["jaxpr"]

    def unstacked(values: Sequence[Value], avals: Sequence[Any]) -> int:
        return sum(len(value.shape) == len(aval.shape) for value, aval in zip(values, avals, strict=True))

    carries = unstacked(op.outputs, body.out_avals)
    return unstacked(op.inputs, body.in_avals) - carries, carries
