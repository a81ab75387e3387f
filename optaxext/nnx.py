"""`train_step` for Flax's NNX, on a module and its optimizer as they are."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optaxext._program.graph import Graph
from optaxext._protocol.wrapping import as_transformation
from optaxext._roles.flat import Flat
from optaxext._step import train_step as functional
from optaxext._step.arguments import Adapter, Static, StepCall
from optaxext._step.guards import typed_like
from optaxext._step.nnx_objects import is_object
from optaxext._step.options import Options
from optaxext._step.step import TrainStep
from optaxext._step.tracing import checked_loss
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.paths import quote_paths

__all__ = ["train_step"]

_OTHERS = "optaxext_untrained_variables"  # the keyword that takes them to the loss


def train_step(loss_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A jitted `step(model, optimizer, *args, **extra) -> loss`, which updates both objects in place.

    It does what `nnx.value_and_grad` and `optimizer.update` do under `nnx.jit`, for the variables in `optimizer.wrt`.
    Those and the optimizer's state are donated. What the loss does to other variables is kept, as with BatchNorm's
    statistics and dropout's counters, in the model and in any NNX object among the arguments. Frozen weights are not
    copied, and a bad batch leaves the statistics as they were.
    `describe_step(step, model, optimizer, *args)` reports on it.

    ```python
    import jax.numpy as jnp, optaxext as ox
    from flax import nnx

    def loss_fn(model, x):
        return jnp.mean((model(x) - 1) ** 2)

    rngs, x = nnx.Rngs(0), jnp.ones((8, 4))
    model = nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, ox.normuon(3e-3, axes=ox.infer_axes(loss_fn, model, x)), wrt=nnx.Param)
    step = ox.nnx.train_step(loss_fn)
    loss = step(model, optimizer, x)
    assert optimizer.step[...] == 1
    ```

    Args:
        loss_fn: `loss_fn(model, *args)` returns the loss, or with `has_aux` the pair (loss, aux).
        **options: Those of `train_step`. `out_shardings` are those of the trained variables, of `optimizer.opt_state`
            and of the step's result.

    Returns:
        The step. It returns what `loss_fn` does. Its `lower` and `trace` take the same arguments.
    """
    return _ModuleStep(loss_fn, options)


class _Changes(NamedTuple):
    """What the loss did to the objects: new values by their variables' places, and anything else with its path."""

    values: dict[int, Any]
    additions: list[tuple[Static, Any]]


class _State(NamedTuple):
    """The optimizer's step count, and the state of its transformation."""

    count: Any
    inner: Any


class _ModuleStep(Adapter):
    """Runs a functional step on the objects' arrays, and writes its results back to them.

    The arrays travel in flat containers, which JAX takes apart much faster than it does NNX's.
    """

    def __init__(self, loss_fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._checked = functional.train_step(loss_fn, optax.identity(), **options).options  # type: ignore[attr-defined]
        self._steps: list[tuple[Any, Any]] = []  # a module's settings may be unhashable

    def __call__(self, model: Any, optimizer: Any, /, *args: Any, **extra: Any) -> Any:
        call, own = self._prepared(model, optimizer, args, extra)
        params, (count, state), (_, (output, changes)) = call.step(call.params, call.state, *call.args, **call.keywords)
        for name, at in own.trained.items():
            own.variables[at].set_raw_value(params[name])
        for variable, value in zip([optimizer.step, *own.slots], [count, *state], strict=True):
            variable.set_raw_value(value)
        for at, value in changes.values.items():
            own.variables[at].set_raw_value(value)
        for path, node in changes.additions:
            nnx.update(own.objects[path.value[0]], nnx.from_flat_state([(path.value[1:], node)]))
        return output

    def trace(self, model: Any, optimizer: Any, /, *args: Any, **extra: Any) -> Any:
        call = self.adapted(model, optimizer, *args, **extra)
        return call.step.trace(call.params, call.state, *call.args, **call.keywords)

    def lower(self, model: Any, optimizer: Any, /, *args: Any, **extra: Any) -> Any:
        return self.trace(model, optimizer, *args, **extra).lower()

    def adapted(self, model: Any, optimizer: Any, /, *args: Any, **extra: Any) -> StepCall:
        return self._prepared(model, optimizer, args, extra)[0]

    def _prepared(self, model: Any, optimizer: Any, args: Any, extra: Any) -> tuple[StepCall, "_Objects"]:
        if not isinstance(optimizer, nnx.Optimizer) or not is_object(model):
            raise ValueError(
                f"The step takes (model, optimizer, *args), got a {type(model).__name__} and a "
                f"{type(optimizer).__name__}. Pass an nnx.Module and nnx.Optimizer(model, tx, wrt=nnx.Param)."
            )
        objects, args, extra = _take_out_objects(model, args, extra)
        own = _Objects.of(objects, optimizer)
        values = [_value(node) for node in own.variables]
        params = {name: values[at] for name, at in own.trained.items()}
        trained_places = set(own.trained.values())
        others = {at: value for at, value in enumerate(values) if at not in trained_places}
        state = _value(optimizer.step), [_value(slot) for slot in own.slots]
        return StepCall(self._step_for(own, optimizer), params, state, args, {**extra, _OTHERS: others}), own

    def _step_for(self, own: "_Objects", optimizer: Any) -> Any:
        """Returns the functional step for objects of this structure, and builds it the first time."""
        key = own.graph, own.state_structure, optimizer.tx, tuple(own.trained)
        for known, step in reversed(self._steps):
            if known == key:
                return step
        step = self._built(own, optimizer)
        self._steps.append((key, step))
        return step

    def _built(self, own: "_Objects", optimizer: Any) -> Any:
        if not own.trained:
            raise ValueError(f"The model has no variable that matches wrt={optimizer.wrt}. Pass the optimizer's model.")
        layout = _Layout(own.graph, own.paths, [_emptied(node) for node in own.variables], own.trained)
        shardings, structure = self._checked.out_shardings, own.state_structure
        options = dataclasses.replace(
            self._checked,
            loss_fn=_stateless(self._checked, layout),
            tx=_on_flat(optimizer.tx, layout, structure),
            has_aux=True,
            loss_argnames=(*self._checked.loss_argnames, _OTHERS),
            out_shardings=None if shardings is None else _flat_shardings(shardings, own.trained),
            nested_state=lambda state: _State(state[0], jax.tree.unflatten(structure, state[1])),
            users_state=lambda state: jax.tree.unflatten(structure, state[1]),
        )
        return TrainStep(options)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands among the arguments for one of the objects."""

    index: int


def _take_out_objects(model: Any, args: Any, keywords: Any) -> tuple[list[Any], Any, Any]:
    """Returns the model and the NNX objects among the arguments, and the arguments with a `_Place` for each."""
    objects = [model]

    def take_out(node: Any) -> Any:
        if not is_object(node):
            return node
        objects.append(node)
        return _Place(len(objects) - 1)

    if any(map(is_object, jax.tree.leaves((args, keywords), is_object))):
        args, keywords = jax.tree.map(take_out, (args, keywords), is_leaf=is_object)
    return objects, args, keywords


def _put_back_objects(objects: Sequence[Any], arguments: Any) -> Any:
    def is_place(node: Any) -> bool:
        return isinstance(node, _Place)

    if len(objects) == 1:  # there is only the model
        return arguments
    return jax.tree.map(lambda node: objects[node.index] if is_place(node) else node, arguments, is_leaf=is_place)


class _Objects(NamedTuple):
    """The model and any other NNX objects, taken apart together. `variables` are their own, and may be bare arrays."""

    objects: list[Any]
    graph: Any
    paths: Sequence[tuple[Any, ...]]
    variables: Sequence[Any]
    trained: dict[str, int]  # places in `variables`, by the path that selectors see
    slots: list[Any]
    state_structure: Any

    @classmethod
    def of(cls, objects: list[Any], optimizer: Any) -> "_Objects":
        graph, flat = nnx.graph.flatten(objects, graph=True)
        is_trained = nnx.filterlib.to_predicate(optimizer.wrt)
        trained = {}
        for at, ((index, *path), node) in enumerate(flat):
            is_in_model = index == 0
            if is_in_model and _is_variable(node) and is_trained(tuple(path), node):
                trained["/".join(map(str, path))] = at
        slots, state_structure = jax.tree.flatten(optimizer.opt_state, _is_variable)
        return cls(objects, graph, flat.paths, flat.leaves, trained, slots, state_structure)


class _Layout(NamedTuple):
    """The structure of `_Objects`, without any array. `boxes` has an empty variable, or None, at each place."""

    graph: Any
    paths: Sequence[tuple[Any, ...]]
    boxes: Sequence[Any]
    trained: Mapping[str, int]

    def boxed(self, at: int, value: Any) -> Any:
        return value if self.boxes[at] is None else self.boxes[at].replace(value)

    def state(self, params: Mapping[str, Any], is_boxed: bool = False) -> Any:
        """Nests `params` as `nnx.Optimizer` does. It shows them in their variables to `init`, and bare to `update`."""
        nodes = []
        for name, at in self.trained.items():
            node = self.boxed(at, params[name]) if is_boxed else params[name]
            nodes.append((self.paths[at][1:], node))
        return nnx.from_flat_state(nodes)


def _stateless(options: Options, layout: _Layout) -> Callable[..., Any]:
    """Turns the user's loss into a pure function of flat parameters, whose auxiliary result has its `_Changes`."""
    loss_fn = options.loss_fn
    places = {path: at for at, path in enumerate(layout.paths)}

    @functools.wraps(loss_fn)
    def stateless(params: Any, /, *args: Any, **keywords: Any) -> Any:
        others = keywords.pop(_OTHERS)
        before = {at: params[name] for name, at in layout.trained.items()} | others

        def run(values: Mapping[int, Any]) -> tuple[Any, _Changes]:
            nodes = [(path, layout.boxed(at, values[at])) for path, at in places.items()]
            objects = nnx.merge(layout.graph, nnx.from_flat_state(nodes))
            own_args, own_keywords = _put_back_objects(objects, (args, keywords))
            output, changes = loss_fn(objects[0], *own_args, **own_keywords), _Changes({}, [])
            for path, node in nnx.graph.flatten(objects, graph=True)[1]:
                if path in places and _is_variable(node):
                    changes.values[places[path]] = _value(node)
                elif path not in places or node is not values[places[path]]:
                    changes.additions.append((Static(path, tuple), node))
            return output, changes

        closed, shapes = jax.make_jaxpr(run, return_shape=True)(before)
        graph, structure = Graph.of(closed), jax.tree.structure(shapes)
        changed = _changed(graph, jax.tree.structure(before), structure)
        if assigned := [name for name, at in layout.trained.items() if at in changed]:
            raise ValueError(
                f"{quote_paths(assigned)}: loss_fn assigns to a variable that the optimizer trains too. Compute with a "
                "changed copy of its value, or call nnx.clone(model) in loss_fn and let the assignment go."
            )
        output, changes = jax.tree.unflatten(structure, graph.run(*jax.tree.leaves(before)))
        loss, values = checked_loss(output, options.has_aux), {at: changes.values[at] for at in changed}
        if options.on_nonfinite == "skip":
            values = {at: _unspoiled(layout.boxes[at], before[at], new, loss) for at, new in values.items()}
        return loss, (output, changes._replace(values=values))

    return stateless


def _unspoiled(box: Any, old: Any, new: Any, loss: jax.Array) -> Any:
    """Returns a variable's new value, or the old one after a bad batch, which would leave a running mean NaN for ever.

    Metrics must show a NaN, and integers are counters, which go on.
    """
    is_alike = is_trainable(old) and is_trainable(new) and (old.shape, old.dtype) == (new.shape, new.dtype)
    if not is_alike or isinstance(box, nnx.metrics.MetricState):
        return new
    is_bad = ~jnp.isfinite(new) if isinstance(box, nnx.BatchStat) else jnp.isnan(new)
    return jnp.where(is_bad | ~jnp.isfinite(loss), typed_like(new, old), new)


def _changed(graph: Graph, arguments: Any, results: Any) -> list[int]:
    """Returns the places of the variables with new values. NNX's transforms write all back, changed or not."""
    flat = Flat.of(graph)
    before, (_, after) = jax.tree.unflatten(arguments, graph.inputs), jax.tree.unflatten(results, flat.graph.results)

    def is_same(old: Any, new: Any) -> bool:
        olds, news = jax.tree.leaves(old), jax.tree.leaves(new)
        return len(olds) == len(news) and all(map(flat.is_copy, news, olds))

    return [at for at, new in after.values.items() if not is_same(before[at], new)]


def _on_flat(tx: Any, layout: _Layout, structure: Any) -> optax.GradientTransformationExtraArgs:
    """Adapts `tx` to a flat dict of parameters. Its state, nested or as a list of arrays, gains the step count."""
    inner = as_transformation("The optimizer's tx", tx)

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        count, slots = state
        whole = jax.tree.unflatten(structure, jax.tree.leaves(slots))
        updates, new = inner.update(layout.state(grads), whole, layout.state(params), **extra)
        by_path = {}
        for name, at in layout.trained.items():
            by_path[name] = functools.reduce(operator.getitem, layout.paths[at][1:], updates)
        new_slots = jax.tree.unflatten(jax.tree.structure(slots), jax.tree.leaves(new))
        return by_path, _State(count + 1, new_slots)

    return optax.GradientTransformationExtraArgs(
        lambda params: _State(0, inner.init(layout.state(params, is_boxed=True))), update
    )


def _flat_shardings(shardings: Any, trained: Mapping[str, int]) -> Any:
    """Lays the user's `out_shardings` out as the functional step's results are."""

    def is_single(node: Any) -> bool:
        return node is None or isinstance(node, jax.sharding.Sharding | jax.P)

    params, state, output = [shardings] * 3 if is_single(shardings) else shardings
    if not is_single(params):
        params = dict(zip(trained, jax.tree.leaves(params), strict=True))
    if not is_single(state):
        state = jax.tree.leaves(state)
    count = loss = changes = None  # JAX chooses these
    return params, (count, state), (loss, (output, changes))


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _value(node: Any) -> Any:
    return node.get_raw_value() if _is_variable(node) else node


def _emptied(node: Any) -> Any:
    return node.replace(None) if _is_variable(node) else None
