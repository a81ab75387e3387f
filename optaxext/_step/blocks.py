"""Running an op on one block of its operands. A block keeps its axis, so the op's axis numbers stay right."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from optaxext._step.cuts import Cut
from optaxext._step.graph import Graph, Op, scan_parts
from optaxext._step.threads import SHAPE_PARAMETERS


@dataclasses.dataclass(frozen=True)
class Block:
    """Number `index` of `count` equal blocks."""

    index: jax.Array
    count: int

    def read(self, array: Any, axis: int) -> jax.Array:
        size = array.shape[axis] // self.count
        with on_mesh_of(array):
            return lax.dynamic_slice_in_dim(array, self._start(size), size, axis, allow_negative_indices=False)

    def write(self, array: jax.Array, block: jax.Array, axis: int) -> jax.Array:
        with on_mesh_of(array):
            start = self._start(block.shape[axis])
            return lax.dynamic_update_slice_in_dim(array, block, start, axis, allow_negative_indices=False)

    def run(self, op: Op, cut: Cut, arguments: Sequence[Any]) -> Sequence[Any]:
        """This block of the results of `op`, from this block of its operands."""
        if cut.programs:
            with op.equation.ctx.manager:
                return self._run_programs(op, cut, arguments)
        if (axis := cut.axes.get(len(op.inputs))) is None:
            return op.run(arguments)
        shape = tuple(size // self.count if at == axis else size for at, size in enumerate(op.outputs[0].shape))
        if op.name == "sharding_constraint" and any((sharding := op.params["sharding"]).spec[axis : axis + 1]):
            # A block is too short to split.
            spec = jax.P(*sharding.spec[:axis], None, *sharding.spec[axis + 1 :])
            return op.run(arguments, sharding=sharding.update(spec=spec))
        if op.name == "slice":
            limits = op.params["limit_indices"]
            return op.run(arguments, limit_indices=(*limits[:axis], shape[axis], *limits[axis + 1 :]))
        results = op.run(arguments, **({SHAPE_PARAMETERS[op.name]: shape} if op.name in SHAPE_PARAMETERS else {}))
        if op.name == "iota" and op.params["dimension"] == axis:
            return [results[0] + self._start(shape[axis]).astype(results[0].dtype)]
        return results

    def _start(self, size: int) -> jax.Array:
        return self.index if size == 1 else self.index * size

    def _run_graph(self, graph: Graph, cut: Cut, *arguments: Any) -> list[Any]:
        known = dict(zip(graph.inputs, arguments, strict=True))
        for value, axis in cut.inner_axes.items():
            if not isinstance(value, int) and value.constant is not None:
                known[value] = self.read(value.constant, axis)
        for op in graph.ops:
            operands = [known.get(value, value.constant) for value in op.inputs]
            results = self.run(op, cut.inner[op], operands) if op in cut.inner else op.run(operands)
            known.update(zip(op.outputs, results, strict=True))
        return [known.get(value, value.constant) for value in graph.results]

    def _run_programs(self, op: Op, cut: Cut, arguments: Sequence[Any]) -> Sequence[Any]:
        functions = [functools.partial(self._run_graph, program, cut) for program in cut.programs]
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
                lambda carry: functions[1](*arguments[tested:fixed], *carry),
                list(arguments[fixed:]),
            )
        if op.name == "scan":
            constants, carries = scan_parts(op)

            def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
                results = functions[0](*arguments[:constants], *carry, *rows)
                return results[:carries], results[carries:]

            first, rows = list(arguments[constants : constants + carries]), list(arguments[constants + carries :])
            last, stacks = lax.scan(body, first, rows, **scan_settings(op))
            return [*last, *stacks]
        # A jit stays one, since XLA may have been told not to inline it.
        return (jax.jit(functions[0]) if op.name == "jit" else functions[0])(*arguments)


def scan_settings(op: Op) -> dict[str, Any]:
    return {name: op.params[name] for name in ("length", "reverse", "unroll")}


def on_mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """An array may have a mesh although none was set."""
    mesh = jax.typeof(array).sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)
