"""A traced program as an immutable graph, which can be run again under a trace."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from optaxext._program.barriers import behind_barrier
from optaxext._program.marks import MARK, GradientOf
from optaxext._program.miscompiles import safe_product_operands
from optaxext._program.versions import effect_kinds

Function = Callable[..., Sequence[Any]]

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An argument, a constant or a result of an operation."""

    aval: Any
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size * self.aval.dtype.itemsize) if hasattr(self.aval, "dtype") else 0

    def fresh(self) -> "Value":
        """Another value of the same type."""
        return Value(self.aval)

    def has_type_of(self, other: "Value") -> bool:
        def kind(aval: Any) -> tuple[Any, ...]:
            return aval.shape, aval.dtype, tuple(aval.sharding.spec), aval.manual_axis_type, aval.memory_space

        return kind(self.aval) == kind(other.aval)


@dataclasses.dataclass(frozen=True, eq=False, slots=True, repr=False)  # printing its programs would take minutes
class Op:
    """One `equation` of a jaxpr, or a `function` of ours that returns a list."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    function: Function | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    effects: frozenset[str] = frozenset()
    equation: Any = None

    @property
    def values(self) -> tuple[Value, ...]:
        return self.inputs + self.outputs

    @property
    def label(self) -> Hashable:
        return self.params["label"] if self.name == MARK else None

    @property
    def leaf(self) -> str | None:
        """The leaf whose gradient this op hands to the optimizer."""
        return self.label.leaf if isinstance(self.label, GradientOf) else None

    def on(self, inputs: Iterable[Value], outputs: Iterable[Value] | None = None) -> "Op":
        """The same operation on other values."""
        inputs, outputs = tuple(inputs), self.outputs if outputs is None else tuple(outputs)
        if inputs == self.inputs and outputs == self.outputs:
            return self
        return Op(self.name, inputs, outputs, self.function, self.params, self.effects, self.equation)

    def with_replaced(self, replaced: Mapping[Value, Value]) -> "Op":
        return self.on(replaced.get(value, value) for value in self.inputs)

    def source(self) -> contextlib.AbstractContextManager[Any]:
        """What is traced in this context counts as written where this op was."""
        if self.equation is None:
            return contextlib.nullcontext()
        names = source_info_util.current_name_stack() + self.equation.source_info.name_stack
        return source_info_util.user_context(self.equation.source_info.traceback, name_stack=names)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Restores the settings under which this op was traced, such as its mesh and the generator's flag."""
        return contextlib.nullcontext() if self.equation is None else self.equation.ctx.manager

    def run(self, arguments: Sequence[Any], **changed: Any) -> Sequence[Any]:
        if self.function is not None:
            return self.function(*arguments)
        primitive, params = self.equation.primitive, {**self.params, **changed}
        with self.source(), self.context():
            if self.name == "dot_general":
                arguments = safe_product_operands(arguments, params["dimension_numbers"])
            if self.name.startswith("custom_"):
                # A trace holds its constants as NumPy arrays, which a rule could not index by a traced number.
                arguments = [jax.lax.stage(each) for each in arguments]
            results = primitive.bind(*arguments, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]


def fence(values: Sequence[Value], outputs: Sequence[Value]) -> Op:
    """The barrier that keeps XLA from replacing recomputed values with stored ones. Unread operands may be dropped."""
    return Op("fence", tuple(values), tuple(outputs), lambda *same: behind_barrier(same))


class Graph:
    """`ops` are in an order in which they can run. Nothing changes a graph: a pass returns a new one."""

    def __init__(self, inputs: Iterable[Value], ops: Iterable[Op], results: Iterable[Value]) -> None:
        self.inputs, self.ops, self.results = tuple(inputs), tuple(ops), tuple(results)

    @classmethod
    def of(cls, closed: Any, inputs: Sequence[Value] | None = None) -> "Graph":
        """The graph of an open or closed jaxpr, reading `inputs` if they are given."""
        jaxpr = getattr(closed, "jaxpr", closed)
        inputs = [Value(var.aval) for var in jaxpr.invars] if inputs is None else inputs
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = Value(var.aval, constant)

        def read(atoms: Iterable[Any]) -> tuple[Value, ...]:
            return tuple(Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms)

        ops = []
        for equation in jaxpr.eqns:
            name, outputs = equation.primitive.name, tuple(Value(var.aval) for var in equation.outvars)
            ops.append(
                Op(name, read(equation.invars), outputs, None, equation.params, effect_kinds(equation), equation)
            )
            values.update(zip(equation.outvars, outputs, strict=True))
        return cls(inputs, ops, read(jaxpr.outvars))

    @classmethod
    def traced(cls, function: Function, inputs: Sequence[Value]) -> "Graph":
        return cls.of(jax.make_jaxpr(function)(*(value.aval for value in inputs)), inputs)

    @classmethod
    def around(cls, ops: Iterable[Op], results: Iterable[Value]) -> "Graph":
        """The graph of `ops`, whose inputs are what they read from elsewhere."""
        ops, results = tuple(ops), tuple(results)
        made = {value for op in ops for value in op.outputs}
        read = dict.fromkeys([*(value for op in ops for value in op.inputs), *results])
        return cls([value for value in read if value not in made and value.constant is None], ops, results)

    def run(self, *arguments: Any) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            results = op.run([known.get(value, value.constant) for value in op.inputs])
            known.update(zip(op.outputs, results, strict=True))
        return [known.get(value, value.constant) for value in self.results]

    def jaxpr(self) -> Any:
        return jax.make_jaxpr(self.run)(*(value.aval for value in self.inputs))

    def applied(self, inputs: Sequence[Value]) -> "Graph":
        """A copy that reads `inputs`, and shares no computed value with this graph."""
        new = dict(zip(self.inputs, inputs, strict=True))
        return Graph(inputs, [copied(op, new) for op in self.ops], [new.get(value, value) for value in self.results])

    def closed_over(self) -> tuple["Graph", list[Any]]:
        """This graph with the outer traces' values that it holds as its last inputs, and those values."""
        read = dict.fromkeys([*(value for op in self.ops for value in op.inputs), *self.results])
        new = {value: value.fresh() for value in read if isinstance(value.constant, jax.core.Tracer)}
        ops, results = [op.with_replaced(new) for op in self.ops], [new.get(value, value) for value in self.results]
        return Graph([*self.inputs, *new.values()], ops, results), [value.constant for value in new]

    def expanded(self, visit: Callable[[Op], "Graph | None"]) -> "Graph":
        """Shows `visit` every op in order. A graph that it returns replaces the op, and its ops are shown next."""
        pending, kept = list(self.ops[::-1]), []
        replaced: dict[Value, Value] = {}

        def current(value: Value) -> Value:
            while value in replaced:
                value = replaced[value]
            return value

        while pending:
            op = pending.pop()
            op = op.on(map(current, op.inputs))
            if (inside := visit(op)) is None:
                kept.append(op)
            else:
                replaced.update(zip(op.outputs, inside.results, strict=True))
                pending += _written_at(op, inside.ops)[::-1]
        return Graph(self.inputs, kept, map(current, self.results))

    def rebuilt(self, ops: Sequence[Op], results: Iterable[Value] | None = None) -> "Graph":
        """A graph of `ops` on the same inputs: each after those that it reads, and without those that nothing needs."""
        producers, ordered, seen = {value: op for op in ops for value in op.outputs}, [], set()
        stack = [(op, False) for op in reversed(ops)]
        while stack:
            op, is_ready = stack.pop()
            if is_ready:
                ordered.append(op)
            elif op not in seen:
                seen.add(op)
                stack += [(op, True), *((producers[value], False) for value in op.inputs[::-1] if value in producers)]

        results = self.results if results is None else tuple(results)
        needed, kept = set(results), []
        for op in reversed(ordered):
            if op.name == "fence":
                pairs = [(old, new) for old, new in zip(op.inputs, op.outputs, strict=True) if new in needed]
                op = op.on([old for old, _ in pairs], [new for _, new in pairs])
            if op.effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return Graph(self.inputs, kept[::-1], results)

    @functools.cached_property
    def producers(self) -> Mapping[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def users(self) -> Mapping[Value, Sequence[Op]]:
        users: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in op.inputs:
                users.setdefault(value, []).append(op)
        return users

    @functools.cached_property
    def positions(self) -> Mapping[Op, int]:
        return {op: position for position, op in enumerate(self.ops)}

    @functools.cached_property
    def effects(self) -> frozenset[str]:
        return frozenset().union(*(op.effects for op in self.ops))

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is computed from them."""
        reached = set(values)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def ancestors(self, values: Iterable[Value], first: int = 0) -> set[Value]:
        """`values`, and all that they are computed from by the ops from position `first` on."""
        reached, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in reached:
                reached.add(value)
                if (op := self.producers.get(value)) is not None and self.positions[op] >= first:
                    pending += op.inputs
        return reached


def _written_at(call: Op, ops: Sequence[Op]) -> Sequence[Op]:
    """Gives the ops of one of JAX's own jitted functions the traceback of its call, since theirs ends at the jit."""
    if call.name != "jit" or call.equation is None:
        return ops
    if _JAX_FOLDER not in (call.params["jaxpr"].jaxpr.debug_info.func_src_info or ""):
        return ops
    traceback, moved = call.equation.source_info.traceback, []
    for op in ops:
        if op.equation is not None:
            equation = op.equation.replace(source_info=op.equation.source_info.replace(traceback=traceback))
            op = dataclasses.replace(op, equation=equation)
        moved.append(op)
    return moved


def copied(op: Op, new: dict[Value, Value]) -> Op:
    """`op` on the `new` values, with fresh results, which are added to them."""
    inputs = [new.get(value, value) for value in op.inputs]
    new.update({value: value.fresh() for value in op.outputs})
    return op.on(inputs, map(new.__getitem__, op.outputs))


def verify(graph: Graph) -> None:
    """Raises unless each value is made once and before it is read, and each op gives the types that it declares."""
    made = set(graph.inputs)
    for op in graph.ops:
        if any(value not in made and value.constant is None for value in op.inputs):
            raise AssertionError(f"{op.name} reads a value that does not exist yet")
        if not made.isdisjoint(op.outputs) or len(set(op.outputs)) < len(op.outputs):
            raise AssertionError(f"{op.name} makes a value that exists already")
        made.update(op.outputs)
        if op.equation is None:
            declared, actual = op.outputs, Graph.traced(lambda *same, op=op: op.run(same), op.inputs).results
        else:
            declared, actual = op.values, tuple(Value(var.aval) for var in op.equation.invars + op.equation.outvars)
        if [(value.shape, value.nbytes) for value in declared] != [(value.shape, value.nbytes) for value in actual]:
            raise AssertionError(f"{op.name} does not have the types that it declares")
    if any(value not in made and value.constant is None for value in graph.results):
        raise AssertionError("A result is never made")
