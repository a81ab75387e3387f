"""The pass that replaces each attention in a program, and in those of its loops and calls, by a kernel.

It comes before differentiation, since a kernel has its own derivative.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from optaxext._advice.mistakes import SetupWarning
from optaxext._attention.blocks import sharded_like
from optaxext._attention.choice import Choice, Target, choose_kernel
from optaxext._attention.layouts import Unsupported, runs_along
from optaxext._attention.matching import USED_ELSEWHERE, Match, match_region
from optaxext._attention.reading import Scope
from optaxext._attention.tracking import Region, find_regions, sums_exponentials, with_softmaxes_opened
from optaxext._program import calls, versions
from optaxext._program.blocks import on_mesh_of
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.sources import source_line

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_CLOSURE = "The model has a custom derivative that closes over a value. Pass that value to its function instead."


@dataclasses.dataclass(frozen=True)
class AttentionSite:
    """A place in the source that computes attention.

    Attributes:
        where: Its file and line.
        kernel: "cudnn", "splash", "blocks", or None if it runs as it is written.
        reason: Why.
    """

    where: str
    kernel: str | None
    reason: str

    def __str__(self) -> str:
        return f"Attention at {self.where}: {self.kernel or 'as written'}. {self.reason}"


def fuse_graph(graph: Graph, target: Target) -> tuple[Graph, tuple[AttentionSite, ...]]:
    """The graph with its attention fused, which is `graph` itself if there is none to fuse, and what was found."""
    sites: list[AttentionSite] = []
    try:
        fused = _Fusion(target, sites).fused(graph, Scope({}, set()))
        if any(site.reason == USED_ELSEWHERE for site in sites):
            # A loop or a call may return weights that nobody reads.
            sites.clear()
            live = Graph.of(versions.without_dead_code(graph.jaxpr()), graph.inputs)
            fused = _Fusion(target, sites).fused(live, Scope({}, set()))
        if fused is not None and any(map(_has_rule_with_closure, graph.ops)):
            return graph, _as_written(sites, _CLOSURE)
        graph = graph if fused is None else Graph.traced(fused.run, graph.inputs)
    except Exception as error:  # JAX keeps adding types and primitives, and the model as it was written is right
        reason = f"It could not be fused ({type(error).__name__}: {error})."
        warnings.warn(f"Attention runs as it is written. {reason} Please report this.", SetupWarning, stacklevel=2)
        return graph, _as_written(sites, reason)
    return graph, tuple(dict.fromkeys(sites))


def _as_written(sites: Sequence[AttentionSite], reason: str) -> tuple[AttentionSite, ...]:
    return tuple(dict.fromkeys(AttentionSite(site.where, None, reason) for site in sites))


def _has_rule_with_closure(op: Op) -> bool:
    """Such a rule only works while its function is being traced, so a rewritten trace cannot be differentiated."""
    if op.name not in _CUSTOM_RULES:
        return False

    def cotangents(*arguments: Any) -> Any:
        results, backward = jax.vjp(lambda *same: op.run(same), *arguments)
        return backward(jax.tree.map(lambda own: ad.zeros_like_aval(jax.typeof(own).to_tangent_aval()), results))

    try:
        closed = jax.make_jaxpr(cotangents)(*(value.aval for value in op.inputs))
    except Exception as error:  # any other error is the rule's own, and only matters if the model reaches it
        return isinstance(error, jax.errors.UnexpectedTracerError)
    return any(isinstance(constant, jax.core.Tracer) for constant in closed.consts)


@dataclasses.dataclass(frozen=True)
class _Fusion:
    """Its new ops are functions, which are traced at the end, inside the loops and meshes that they belong to."""

    target: Target
    sites: list[AttentionSite]

    def fused(self, graph: Graph, outer: Scope) -> Graph | None:
        """None if nothing changes. The result may read values of the `outer` programs."""
        if not _may_attend(graph.ops):
            return None
        graph = calls.inline_jits(graph).expanded(_as_multiplication)
        graph = graph.rebuilt(graph.ops)
        opened = with_softmaxes_opened(graph)
        arguments = [value for value in graph.inputs if value not in outer.producers and value.constant is None]
        scope = Scope({**outer.producers, **opened.producers}, opened.descendants([*outer.varying, *arguments]))

        replaced: dict[Op, Op] = {}
        for op in opened.ops:
            if sums_exponentials(opened, op) and (new := self._attention(opened, op, scope)):
                replaced[graph.producers[new.outputs[0]]] = new
            elif calls.programs(op) and (new := self._with_fused_programs(op, scope)):
                replaced[op] = new
        # Any other softmax keeps its derivative rule. An opened op stays only if a kernel reads its result.
        inner = [op for op in opened.ops if op not in graph.positions and op.outputs[0] not in graph.producers]
        return graph.rebuilt([*(replaced.get(op, op) for op in graph.ops), *inner]) if replaced else None

    def _attention(self, graph: Graph, total: Op, scope: Scope) -> Op | None:
        refusals = []
        for region in find_regions(graph, total):
            try:
                match = match_region(region, graph, scope)
                _check_sharding(region, match, graph)
            except Unsupported as reason:
                refusals.append(AttentionSite(_where(region), None, str(reason)))
                continue
            values = [*(operand.value for operand in match.operands), *region.layouts]
            choice = choose_kernel(match, self.target, any(device_bytes(value) < value.nbytes for value in values))
            self.sites.append(AttentionSite(_where(region), choice.kernel, choice.reason))
            inputs = tuple(operand.value for operand in match.operands)
            return Op("attention", inputs, (match.result,), functools.partial(_attend, match, choice, region.product))
        self.sites.extend(refusals[:1])
        return None

    def _with_fused_programs(self, op: Op, scope: Scope) -> Op | None:
        if op.name in _CUSTOM_RULES or not _may_attend([op]):
            return None  # to rebuild such a call would lose its derivative
        programs, changed = [], False
        for at, program in enumerate(calls.programs(op)):
            # A mask is often made outside the loop over the layers. So a program reads such operands where they are.
            program = program.applied(_visible_inputs(op, at, program))
            fused = self.fused(program, scope)
            programs.append(fused or program)
            changed |= fused is not None
        if not changed:
            return None
        read = [value for program in programs for value in Graph.around(program.ops, program.results).inputs]
        own = {value for program in programs for value in program.inputs}
        inputs = (*op.inputs, *(value for value in dict.fromkeys(read) if value not in own))
        return Op(op.name, inputs, op.outputs, functools.partial(_run_programs, op, programs, inputs), {}, op.effects)


def _may_attend(ops: Sequence[Op]) -> bool:
    return {"dot_general", "exp", "reduce_sum"} <= {each.name for op in ops for each in calls.nested_ops(op)}


def _as_multiplication(op: Op) -> Graph | None:
    """An einsum that sums over nothing and only scales an array, as BERT's mask of the heads does, is elementwise."""
    if op.name != "dot_general" or len({value.aval.dtype for value in op.values}) > 1:
        return None
    (summed, _), batched = op.params["dimension_numbers"]
    if summed or op.params["out_sharding"] is not None or all(len(own.shape) > len(batched[0]) for own in op.inputs):
        return None

    def multiplied(*operands: jax.Array) -> list[jax.Array]:
        aligned = []
        for operand, axes in zip(operands, batched, strict=True):
            in_front = jnp.moveaxis(operand, axes, range(len(axes)))
            aligned.append(jnp.expand_dims(in_front, range(operand.ndim, len(op.outputs[0].shape))))
        return [lax.mul(*aligned)]

    with op.source(), op.context():
        return Graph.traced(multiplied, op.inputs)


def _visible_inputs(op: Op, index: int, program: Graph) -> list[Value]:
    """For each input of a program, the op's own operand if it is the same array in every iteration."""
    if op.name == "scan":
        count = calls.scan_parts(op)[0]
    else:
        count = len(program.inputs) if op.name == "cond" or calls.remat_of(op) else 0
    operands = [op.inputs[place] for place in calls.operand_places(op, index)]
    return [*operands[:count], *(value.fresh() for value in program.inputs[count:])]


def _run_programs(op: Op, programs: Sequence[Graph], inputs: Sequence[Value], *arguments: Any) -> Sequence[Any]:
    count = len(op.inputs)

    def run(program: Graph, *own: Any) -> list[Any]:
        return Graph([*program.inputs, *inputs[count:]], program.ops, program.results).run(*own, *arguments[count:])

    functions = [functools.partial(run, program) for program in programs]
    if op.name == versions.TILED_CALL:
        return op.run(arguments, jaxpr=jax.make_jaxpr(functions[0])(*arguments))
    return calls.run_programs(op, functions, arguments[:count])


def _attend(match: Match, choice: Choice, product: Op, *arrays: Any) -> list[jax.Array]:
    aval = match.result.aval
    with product.source(), on_mesh_of(aval), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        result = sharded_like(aval, match.restored(choice.attend(match.kernel_operands(arrays))))
        missing = tuple(sorted(aval.manual_axis_type.varying - jax.typeof(result).manual_axis_type.varying))
        return [lax.pcast(result, missing, to="varying") if missing else result]


def _check_sharding(region: Region, match: Match, graph: Graph) -> None:
    """A block of a sharded sequence would have to be fetched from another device."""
    sequences = [*match.operands[0].axes[-2], *match.operands[1].axes[-2]]
    for value, layout in region.layouts.items():
        op = graph.producers[value]
        sharding = op.params["sharding"] if op.name == "sharding_constraint" else value.aval.sharding
        for names, axis in zip(getattr(sharding, "spec", ()), layout, strict=False):
            if isinstance(names, str | tuple) and runs_along(((axis or ())[:1],), sequences):
                raise Unsupported("Its queries or keys are split between devices along the sequence.")


def _where(region: Region) -> str:
    return source_line(region.product) or "an unknown line"
