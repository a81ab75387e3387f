"""The two halves of the plain step, as functions and as graphs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._plan.measures import Measures
from optaxext._program import versions
from optaxext._program.gradients import PASS_START
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import GradientOf, Label, mark
from optaxext._step.arguments import (
    is_trained,
    trainable,
    with_static_modules,
    with_statics,
    with_trained,
    without_static_modules,
    without_statics,
)
from optaxext._step.keywords import Recipients, find_recipients
from optaxext._step.options import Options
from optaxext._step.passes import prepare_loss
from optaxext._step.update import traced_optimizer, updated
from optaxext._tree.boxes import unbox
from optaxext._tree.paths import Leaves


@dataclasses.dataclass(frozen=True)
class Call:
    """One call's arguments, which may be abstract, and one of the devices that it runs on."""

    options: Options
    params: Any
    state: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any]
    device: Any = None
    recipients: Recipients = dataclasses.field(default_factory=Recipients)  # which `routed` fills in

    @classmethod
    def of(cls, options: Options, params: Any, state: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> "Call":
        """From the user's arguments, which may hold what `jit` does not take."""
        if options.static_argnums and max(options.static_argnums) > len(args):
            _check_static_argnums(options, len(args))
        return cls(options, with_statics(params), state, *with_static_modules((args, keywords)))

    def routed(self) -> "Call":
        """This call, knowing who gets each keyword. That may take a trace of the optimizer."""
        trace = functools.partial(traced_optimizer, self.options, self.params, self.state)
        recipients = find_recipients(self.options, 1 + len(self.args), self.keywords, trace)
        return dataclasses.replace(self, recipients=recipients)

    @property
    def loss_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in self.recipients.loss}

    @property
    def optimizer_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.keywords.items() if name in self.recipients.optimizer}

    @property
    def traced(self) -> tuple[Any, ...]:
        """All but the static arguments."""
        static = self.options.static_argnums
        return (
            self.params,
            self.state,
            [arg for at, arg in enumerate(self.args, 1) if at not in static],
            dict(self.keywords),
        )

    @property
    def attention_device(self) -> Any:
        """The device for which attention is fused, or None if it runs as written."""
        return (self.device or jax.local_devices()[0]) if self.options.fuse_attention else None

    @property
    def leaf_positions(self) -> dict[str, int]:
        """Where each trainable leaf is among the flat arguments, in their order."""
        places = [at for at, leaf in enumerate(jax.tree.leaves(self.params)) if is_trained(leaf)]
        nodes = Leaves.of(jax.tree.unflatten(jax.tree.structure(trainable(self.params)), places)).nodes
        return {path: unbox(node) for path, node in nodes.items() if unbox(node) is not None}

    def on(self, flat: Sequence[Any]) -> "Call":
        params, state, args, keywords = jax.tree.unflatten(jax.tree.structure(self.traced), flat)
        own, static = iter(args), self.options.static_argnums
        args = [arg if at in static else next(own) for at, arg in enumerate(self.args, 1)]
        return dataclasses.replace(self, params=params, state=state, args=args, keywords=keywords)

    def output(self, params: Any) -> Any:
        """What `loss_fn` returns for `params`."""
        args, keywords = without_static_modules(self.args), without_static_modules(self.loss_keywords)
        return self.options.loss_fn(without_statics(params), *args, **keywords)

    def gradients(self, measures: Measures, seed: Any = None) -> tuple[Any, tuple[Any, Any]]:
        """The gradients, the loss and what `loss_fn` returns. The backward pass starts at `seed`, which is 1."""

        leaves, structure = jax.tree.flatten(trainable(self.params))

        def loss(trained: list[Any]) -> tuple[Any, Any]:
            output = self.output(with_trained(self.params, jax.tree.unflatten(structure, trained)))
            return checked_loss(output, self.options.has_aux), output

        function = prepare_loss(loss, measures, self.attention_device)
        scale = self.options.loss_scale(self.state)

        def seeded(trained: Any) -> tuple[Any, Any]:
            value, output = function(trained)
            scaled = value if scale is None else value.astype(scale.dtype) * scale
            return scaled if seed is None else scaled * seed.astype(scaled.dtype), (value, output)

        grads, results = jax.grad(seeded, has_aux=True)(leaves)
        return jax.tree.unflatten(structure, grads), results

    def updated(self, grads: Any, loss: Any) -> tuple[Any, Any, jax.Array | None]:
        """The new parameters and state, and the flags that say what was not finite."""
        return updated(self.options, self.params, self.state, grads, loss, self.optimizer_keywords)


def _check_static_argnums(options: Options, given: int) -> None:
    """A static argument may be left out only if `loss_fn` has a default for it."""
    most = given
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(options.loss_fn).parameters.values()
        kinds = [parameter.kind for parameter in parameters]
        most = max(given, sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1)
    if max(options.static_argnums) > most:
        raise ValueError(
            f"static_argnums has {max(options.static_argnums)}, but loss_fn takes {most} arguments after params. "
            "Pass their positions, counting from 1."
        )


@dataclasses.dataclass(frozen=True)
class Halves:
    """Both graphs read the call's flat arguments, then what they captured from outer traces.

    Attributes:
        model: Gives the loss, `loss_fn`'s flat output, and the gradients of `leaves`. Its last input is the seed.
        optimizer: Gives the new parameters and state, and the flags of `guarded_update`. Its last inputs are the loss
            and those gradients.
        leaves: The leaves whose gradients the optimizer reads.
        captured: The values of outer traces.
        structure: That of the results: the parameters, the state, the flags and `loss_fn`'s output.
    """

    model: Graph
    optimizer: Graph
    leaves: Sequence[str]
    captured: Sequence[Any]
    structure: Any

    @property
    def output_count(self) -> int:
        return len(self.model.results) - len(self.leaves)

    def joined(self, model: Graph) -> Graph:
        """The whole step, with `model` for its first half. A gradient that is always zero loses its mark."""
        *inputs, seed = model.inputs
        one = Value(seed.aval, np.float32(1))
        start = Op(PASS_START, (one,), (seed,), lambda same: [same], {"index": 0})
        optimizer = self.optimizer.applied([*inputs, model.results[0], *model.results[self.output_count :]])
        backward = model.descendants([seed])
        graph = Graph(
            inputs, (start, *model.ops, *optimizer.ops), optimizer.results + model.results[1 : self.output_count]
        )
        graph = graph.expanded(
            lambda op: Graph([], [], op.inputs) if op.leaf is not None and op.inputs[0] not in backward else None
        )
        return graph.rebuilt(graph.ops[1:] + graph.ops[:1])


def trace_halves(call: Call, measures: Measures) -> Halves:
    avals = [jax.typeof(leaf) for leaf in jax.tree.leaves(call.traced)]
    closed, (_, output, grads) = _trace_model(call, measures, avals)
    paths, count = list(call.leaf_positions), 1 + len(jax.tree.leaves(output))

    def update(flat: Sequence[Any], loss: Any, arrays: Sequence[Any]) -> Any:
        marked = [mark(array, GradientOf(path)) for path, array in zip(paths, arrays, strict=True)]
        return call.on(flat).updated(jax.tree.unflatten(jax.tree.structure(grads), marked), mark(loss, Label.LOSS))

    stepped, new = jax.make_jaxpr(update, return_shape=True)(avals, closed.out_avals[0], closed.out_avals[count:])
    optimizer, late = Graph.of(versions.without_dead_code(stepped)).closed_over()
    given = dict(zip(paths, optimizer.inputs[len(avals) + 1 :], strict=False))
    given = {path: value for path, value in given.items() if value in optimizer.users}
    model, early = _model_graph(closed, [True] * count + [path in given for path in paths])

    *own, seed = model.inputs
    theirs = optimizer.inputs[len(optimizer.inputs) - len(late) :]
    unread = [value.fresh() for value in own[len(avals) :]]
    inputs = [*optimizer.inputs[: len(avals)], *unread, *theirs, optimizer.inputs[len(avals)], *given.values()]
    return Halves(
        Graph([*own, *(value.fresh() for value in theirs), seed], model.ops, model.results),
        Graph(inputs, optimizer.ops, optimizer.results),
        list(given),
        [*early, *late],
        jax.tree.structure((*new, output)),
    )


def trace_model(call: Call, measures: Measures, leaves: Collection[str]) -> Graph:
    """`Halves.model` alone, for those `leaves`."""
    closed, (_, output, _) = _trace_model(call, measures, [jax.typeof(leaf) for leaf in jax.tree.leaves(call.traced)])
    return _model_graph(
        closed, [True] * (1 + len(jax.tree.leaves(output))) + [path in leaves for path in call.leaf_positions]
    )[0]


def _trace_model(call: Call, measures: Measures, avals: Sequence[Any]) -> Any:
    def model(flat: Sequence[Any], seed: Any) -> Any:
        grads, (loss, output) = call.on(flat).gradients(measures, seed)
        return loss, output, grads

    return jax.make_jaxpr(model, return_shape=True)(avals, jax.typeof(jnp.ones((), jnp.float32)))


def _model_graph(closed: Any, used: Sequence[bool]) -> tuple[Graph, list[Any]]:
    graph = Graph.of(versions.without_dead_code(closed, used))
    seed, (graph, captured) = graph.inputs[-1], graph.closed_over()
    return Graph([*(value for value in graph.inputs if value is not seed), seed], graph.ops, graph.results), captured


def checked_loss(output: Any, has_aux: bool) -> jax.Array:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if is_pair != has_aux:
        got, remedy = ("a pair", "Pass has_aux=True.") if is_pair else ("no pair", "Return (loss, aux).")
        raise TypeError(f"has_aux is {has_aux}, but loss_fn returns {got}. {remedy}")
    value = output[0] if has_aux else output
    if not jax.tree_util.all_leaves([value]) or jnp.ndim(value):
        raise TypeError(f"loss_fn must return one number, got {jax.tree.map(jnp.shape, value)}. Return its mean, say.")
    return jnp.asarray(value)
