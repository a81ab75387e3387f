"""The programs inside calls, branches and loops: reading them, inlining them, and running the op on other ones."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding

from optaxext._program import versions
from optaxext._program.graph import Function, Graph, Op, Value, fence

TILES = "tiles"  # the op that runs some others a block at a time
KERNEL = "optaxext_kernel"  # fused attention, whose loops no pass sees
CUDNN = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
ATTENTION = frozenset({KERNEL, *CUDNN})
PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general", TILES, *ATTENTION})

_graphs: weakref.WeakKeyDictionary[Any, Graph] = weakref.WeakKeyDictionary()


def graph_of(jaxpr: Any) -> Graph:
    """`Graph.of`, remembered, since layers share their inner jaxprs."""
    if jaxpr not in _graphs:
        _graphs[jaxpr] = Graph.of(jaxpr)
    return _graphs[jaxpr]


def programs(op: Op) -> tuple[Graph, ...]:
    return tuple(map(graph_of, versions.program_jaxprs(op.name, op.params)))


def is_call(op: Op) -> bool:
    return versions.is_call(op.name, op.params)


def remat_of(op: Op) -> versions.Remat | None:
    return versions.remat_of(op.name, op.params, len(op.inputs))


def operand_places(op: Op, index: int) -> Sequence[int]:
    """For each input of the op's program number `index`, its position among the op's own."""
    places = range(len(op.inputs))
    if op.name == "while":
        tested = op.params["cond_nconsts"]
        return places[tested:] if index else [*places[:tested], *places[len(places) - len(op.outputs) :]]
    return places[1:] if op.name == "cond" else places


def nested_ops(op: Op) -> Iterator[Op]:
    """`op`, and all that lie inside its programs."""
    yield op
    for program in programs(op):
        for inner in program.ops:
            yield from nested_ops(inner)


def has_product(op: Op) -> bool:
    return any(each.name in PRODUCTS for each in nested_ops(op))


def scan_parts(op: Op) -> tuple[int, int]:
    """How many constants and carries a scan has. Types say so in every version of JAX, and its parameters do not."""
    (body,) = programs(op)

    def unstacked(outer: Sequence[Value], inner: Sequence[Value]) -> int:
        return sum(len(first.shape) == len(second.shape) for first, second in zip(outer, inner, strict=True))

    carries = unstacked(op.outputs, body.results)
    return unstacked(op.inputs, body.inputs) - carries, carries


def scanned_inputs(op: Op) -> tuple[Value, ...]:
    return op.inputs[sum(scan_parts(op)) :]


def stacked_outputs(op: Op) -> tuple[Value, ...]:
    return op.outputs[scan_parts(op)[1] :]


def scan_settings(op: Op) -> dict[str, Any]:
    return {name: op.params[name] for name in ("length", "reverse", "unroll")}


def runs_at_most_once(op: Op) -> bool:
    """Whether `op` is a `while` that tests its first carry, which its body then clears, as `overwrite_if` does."""
    if op.name != "while" or op.params["cond_nconsts"]:
        return False
    test, body = programs(op)
    clear = body.producers.get(body.results[0])
    if test.results != test.inputs[:1] or clear is None or clear.name != "and":
        return False
    return any(value.constant is not None and not value.constant for value in clear.inputs)


def is_batched_while(op: Op) -> bool:
    """Whether `vmap` has given a `while` one test for each row. `lax.while_loop` cannot make such a loop again."""
    return op.name == "while" and bool(programs(op)[0].results[0].shape)


def run_programs(op: Op, functions: Sequence[Function], arguments: Sequence[Any]) -> Sequence[Any]:
    """Runs `op` with `functions` in place of its programs. A call loses its custom derivative rule."""
    with op.context():
        if op.name == "cond" and (platforms := op.params.get("branches_platforms")):
            pairs = zip(platforms, functions, strict=True)
            by_name = {name: function for names, function in pairs for name in names or ["default"]}
            return lax.platform_dependent(*arguments[1:], **by_name)
        if op.name == "cond":
            return lax.switch(arguments[0], functions, *arguments[1:])
        if op.name == "while":
            tested, fixed = op.params["cond_nconsts"], len(op.inputs) - len(op.outputs)
            return lax.while_loop(
                lambda carry: functions[0](*arguments[:tested], *carry)[0],
                lambda carry: list(functions[1](*arguments[tested:fixed], *carry)),
                list(arguments[fixed:]),
            )
        if op.name == "scan":
            return run_scan(functions[0], arguments, *scan_parts(op), **scan_settings(op))
        if op.name == "shard_map":
            settings = versions.shard_map_settings(op.params)
            return jax.shard_map(lambda *same: tuple(functions[0](*same)), **settings)(*arguments)
        if (remat := remat_of(op)) and not remat.is_differentiated:
            return jax.checkpoint(functions[0], policy=remat.policy)(*arguments)
        # A jit stays one, since XLA may have been told not to inline it.
        return (jax.jit(functions[0]) if op.name == "jit" else functions[0])(*arguments)


def run_scan(body: Function, arguments: Sequence[Any], constants: int, carries: int, **settings: Any) -> list[Any]:
    """`lax.scan` with the flat operands and results of its primitive."""

    def iteration(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = list(body(*arguments[:constants], *carry, *rows))
        return results[:carries], results[carries:]

    first, rows = list(arguments[constants : constants + carries]), list(arguments[constants + carries :])
    last, stacks = lax.scan(iteration, first, rows, **settings)
    return [*last, *stacks]


def retraced(op: Op, function: Function, inputs: Sequence[Value] | None = None) -> list[Op]:
    """The ops of a trace of `function`, which take the place of `op` and make its very outputs."""
    with op.context():
        graph = Graph.traced(function, op.inputs if inputs is None else inputs)
    new: dict[Value, Value] = {}
    copies = []
    for result, output in zip(graph.results, op.outputs, strict=True):
        if result in graph.producers and result not in new:
            new[result] = output
        else:
            copies.append(Op("copy", (new.get(result, result),), (output,), lambda same: [same]))
    renamed = [each.on(*([new.get(v, v) for v in own] for own in (each.inputs, each.outputs))) for each in graph.ops]
    return renamed + copies


def with_programs(op: Op, change: Callable[[Graph], Function]) -> list[Op]:
    """Returns `op` with each program changed. That happens inside the new op's trace, where its mesh axes are known."""
    functions = [lambda *same, program=program: change(program)(*same) for program in programs(op)]
    return retraced(op, lambda *arguments: run_programs(op, functions, arguments))


def inlined(op: Op) -> Graph | None:
    """The inside of a call, without its custom derivative rule. None if the call says more than a graph can."""
    if not is_call(op):
        return None
    before: list[Op] = []
    after: list[Op] = []
    inputs = list(op.inputs)
    if (remat := remat_of(op)) and any(remat.fenced):
        new = {value: value.fresh() for value, flag in zip(inputs, remat.fenced, strict=True) if flag}
        before.append(fence(list(new), list(new.values())))
        inputs = [new.get(value, value) for value in inputs]
    if op.name == "jit":
        shardings = [each for each in op.params["in_shardings"] + op.params["out_shardings"] if _is_given(each)]
        is_auto = all(isinstance(each, NamedSharding) and each.mesh.are_all_axes_auto for each in shardings)
        if not is_auto or any(op.params["in_layouts"] + op.params["out_layouts"]):
            return None
        inputs = _constrained(inputs, op.params["in_shardings"], before)
    inside = programs(op)[0].applied(inputs)
    results = _constrained(inside.results, op.params["out_shardings"], after) if op.name == "jit" else inside.results
    return Graph([], [*before, *inside.ops, *after], results)


def inline_jits(graph: Graph) -> Graph:
    """Inlines each jit. No other call may be inlined before differentiation, which needs its rule."""
    return graph.expanded(lambda op: inlined(op) if op.name == "jit" else None)


def _constrained(values: Sequence[Value], shardings: Sequence[Any], ops: list[Op]) -> list[Value]:
    def constrain(value: Value, sharding: Any) -> Value:
        traced = Graph.traced(functools.partial(lax.with_sharding_constraint, shardings=sharding), [value])
        ops.extend(traced.ops)
        return traced.results[0]

    return [constrain(value, each) if _is_given(each) else value for value, each in zip(values, shardings, strict=True)]


def _is_given(sharding: Any) -> bool:
    return isinstance(sharding, jax.sharding.Sharding)
