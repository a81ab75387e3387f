"""Traces a loss, and reads the model from it."""

import collections
import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._advice.mistakes import SetupWarning
from optaxext._program.graph import Graph
from optaxext._roles.reading import Reading, read_graph
from optaxext._tree.axes import InferredAxes, with_role
from optaxext._tree.boxes import unbox
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.paths import Leaves, quote_paths

_STEP_OPTIONS = (
    "donate",
    "fuse_attention",
    "has_aux",
    "in_backward",
    "loss_argnames",
    "memory_limit",
    "on_nonfinite",
    "out_shardings",
    "pass_value",
    "static_argnums",
)


def infer_axes(loss_fn: Callable[..., Any], params: Any, /, *args: Any, **kwargs: Any) -> InferredAxes:
    """The `Axes` and the role of every parameter, read from what `loss_fn(params, *args, **kwargs)` does with it.

    It traces the loss and runs nothing, so the arrays may be abstract. `params` may be an NNX or Equinox module.
    Arguments that are no arrays are passed as they are, and the loss may come in a pair with an auxiliary result. Where
    the program does not settle a leaf's rows and columns, that gets the default `Axes` and a `SetupWarning`.

    ```python
    import jax.numpy as jnp, optaxext as ox

    def loss_fn(params, tokens):
        hidden = jnp.tanh(jnp.einsum("td,dhw->thw", params["a"][tokens], params["b"]))
        return jnp.mean(jnp.einsum("thw,vhw->tv", hidden, params["c"]) ** 2)

    params = {"a": jnp.ones((256, 32)), "b": jnp.ones((32, 4, 8)), "c": jnp.ones((256, 4, 8))}
    axes = ox.infer_axes(loss_fn, params, jnp.arange(16))
    assert axes.roles == {"a": "embedding", "b": "matrix", "c": "head"} and axes["b"] == ox.Axes(rows=0, cols=(1, 2))
    tx = ox.normuon(3e-3, axes=axes, weight_decay=0.1, weight_decay_mask=axes.select("matrix", "head"))
    ```

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)` returns the loss, or the pair (loss, aux).
        params: The parameters, in the tree that the optimizer will get.
        *args: The loss's other arguments, such as a batch.
        **kwargs: Its keyword arguments. The options of `train_step`, such as `has_aux`, may be among them.

    Returns:
        A dict from path to `Axes`, for any `axes=`, which prints as a table. Its `roles` has "matrix", "embedding",
        "head", "vector" or "unused" for each path, or "unknown" for a leaf that only a custom kernel reads.
        `select(*roles)` gives a selector.
    """
    if not callable(loss_fn):
        raise ValueError(f"loss_fn must be a function of (params, *args), got {loss_fn!r}. Pass the function itself.")
    kwargs = _for_loss(loss_fn, kwargs)
    if isinstance(params, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        loss_fn, params, args = _on_variables(loss_fn, params, args)
    readings, shapes = read_model(loss_fn, params, args, kwargs)
    if not readings:
        raise ValueError("params has no floating-point arrays. Pass the parameters second, and the batch after them.")
    doubts = collections.defaultdict(list)
    for path, reading in readings.items():
        doubts[reading.doubt].append(path)
    doubts.pop(None, None)
    for doubt, paths in doubts.items():
        warnings.warn(
            f"{quote_paths(paths)}: {doubt}. So it gets the default Axes. To choose, set "
            f'axes["{paths[0]}"] = Axes(rows=..., cols=...).',
            SetupWarning,
            stacklevel=2,
        )
    return InferredAxes({path: with_role(own.axes, own.role) for path, own in readings.items()}, shapes)


def read_model(
    loss_fn: Callable[..., Any], params: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Reading], dict[str, tuple[int, ...]]]:
    """The reading and the shape of each trainable leaf."""
    leaves, structure = jax.tree.flatten((params, args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if _is_array(leaf)]

    def loss(*arrays: Any) -> Any:
        traced = dict(zip(places, arrays, strict=True))
        own, positional, named = jax.tree.unflatten(structure, [traced.get(*pair) for pair in enumerate(leaves)])
        output = loss_fn(own, *positional, **named)
        return _checked_loss(output[0] if isinstance(output, tuple | list) and len(output) == 2 else output)

    graph = Graph.of(jax.make_jaxpr(loss)(*(leaves[at] for at in places)))
    inputs, tree = dict(zip(places, graph.inputs, strict=True)), jax.tree.structure(params)
    nodes = Leaves.of(jax.tree.unflatten(tree, range(len(jax.tree.leaves(params))))).nodes
    values = {path: inputs[at] for path, node in nodes.items() if (at := unbox(node)) in inputs}
    values = {path: value for path, value in values.items() if is_trainable(value.aval)}
    return read_graph(graph, values), {path: value.shape for path, value in values.items()}


def _on_variables(loss_fn: Callable[..., Any], module: Any, args: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """The same call on an NNX module's state, where a variable that two layers share has one path."""
    nnx = sys.modules["flax.nnx"]
    graph, others, params = nnx.split(module, nnx.BatchStat, ...)

    def loss(params: Any, others: Any, /, *args: Any, **kwargs: Any) -> Any:
        return loss_fn(nnx.merge(graph, params, others), *args, **kwargs)

    return loss, params, (others, *args)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _for_loss(loss_fn: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the options of `train_step`, which are not needed, and the keywords that they leave to the optimizer."""
    own: Any = ()
    with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
        own = inspect.signature(loss_fn).parameters
    kept = {name: value for name, value in kwargs.items() if name in own or name not in _STEP_OPTIONS}
    names = kwargs.get("loss_argnames", kept)
    return {name: value for name, value in kept.items() if name in ([names] if isinstance(names, str) else names)}


def _checked_loss(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(f"loss_fn must return the loss, or the pair (loss, aux), got a {type(value).__name__}.")
    return jnp.asarray(value)
