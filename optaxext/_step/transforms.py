"""The function transformations that save memory and time, for any loss and any trainer."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from optaxext._advice.mistakes import SetupWarning
from optaxext._attention.choice import Target
from optaxext._attention.fusion import fuse_graph
from optaxext._program.graph import Graph
from optaxext._rewrite.remat import remat_graph
from optaxext._rewrite.tiled_call import call_tiled, can_be_tiled
from optaxext._step.nnx_objects import Run, call_on_objects, is_object
from optaxext._tree.sizes import as_bytes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def tile(fn: Callable[Arguments, Result], max_bytes: int | str = 2**26) -> Callable[Arguments, Result]:
    """`fn`, computing each intermediate larger than `max_bytes` a block at a time, in the forward and backward pass.

    Logits, attention scores and wide hidden layers then never exist whole. The backward pass computes their blocks
    again. Values and gradients stay the same up to rounding, and random bits exactly. If an op needs a large array
    whole, as a Fourier transform of all its entries does, a `SetupWarning` names the op and its line when the function
    is compiled. Tangents of forward-mode differentiation are not tiled.

    ```python
    import jax, jax.numpy as jnp, optax, optaxext as ox

    def loss_fn(head, hidden, labels):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ head, labels).mean()

    head, hidden, labels = jnp.ones((16, 4096)), jnp.ones((512, 16)), jnp.zeros(512, int)
    grads = jax.jit(jax.grad(ox.tile(loss_fn, "256KiB")))(head, hidden, labels)  # the logits would take 8 MiB
    ```

    Args:
        fn: `fn(params, *args)`. Its arrays are traced, and its other arguments are passed as they are. What it does
            to the variables of an NNX object among them is kept.
        max_bytes: The size of a block on one device, as a number or a text such as "64MiB". Very small blocks are slow.

    Returns:
        A function with the arguments and results of `fn`.
    """
    size = as_bytes("max_bytes", max_bytes)

    def run(graph: Graph, _: int, arrays: list[Any]) -> Sequence[Any]:
        if not can_be_tiled(graph):
            warnings.warn(
                "A function with an io_callback, a mutable array or a checkify.check is not tiled. Tile a part without "
                "it.",
                SetupWarning,
                stacklevel=4,
            )
        return call_tiled(graph, size, *arrays)

    return transformed(fn, run)


def remat_layers(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, keeping for the backward pass only what passes between its layers, as if each were under `jax.checkpoint`.

    A scan's body is a layer. Unrolled layers are found at the points that little passes. The head, after the last
    layer, is not recomputed. Values and gradients stay the same up to rounding, and random bits exactly.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    def loss_fn(layers, x):
        for up, down in layers:
            x = x + jax.nn.gelu(x @ up) @ down
        return jnp.mean(x**2)

    layers = [(jnp.ones((8, 32)), jnp.ones((32, 8)))] * 4
    grads = jax.jit(jax.grad(ox.remat_layers(loss_fn)))(layers, jnp.ones((128, 8)))
    ```

    Args:
        fn: `fn(params, *args)`. Its arrays are traced, and its other arguments are passed as they are. What it does
            to the variables of an NNX object among them is kept.

    Returns:
        A function with the arguments and results of `fn`.
    """
    return transformed(fn, lambda graph, count, arrays: remat_graph(graph, set(graph.inputs[:count])).run(*arrays))


def fuse_attention(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, running its attention fused, so that the scores never exist whole and masked blocks cost nothing.

    `train_step` does this by itself. Use this function for evaluation, and where a trainer owns the step. Values and
    gradients stay the same up to rounding, and dropout's bits exactly. What is not proved to be attention stays as it
    is, and so do short sequences. Like `jax.custom_vjp`, the result cannot be differentiated in forward mode.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    def attend(queries, keys, values):
        scores = jnp.where(jnp.tri(len(keys), dtype=bool), queries @ keys.T / 4, -jnp.inf)
        return jax.nn.softmax(scores) @ values

    x = jnp.ones((1024, 16))
    mixed = jax.jit(ox.fuse_attention(attend))(x, x, x)  # the scores would take 4 MiB
    ```

    Args:
        fn: Any function. Its arrays are traced, and its other arguments are passed as they are. What it does to the
            variables of an NNX object among them is kept.

    Returns:
        A function with the arguments and results of `fn`.
    """

    def run(graph: Graph, _: int, arrays: list[Any]) -> Sequence[Any] | None:
        # Under a trace the device is not known, so the kernel is that of the default one, with blocks for any other.
        fused, _sites = fuse_graph(graph, Target(jax.local_devices()[0], is_certain=False))
        return None if fused is graph else fused.run(*arrays)

    return transformed(fn, run)


def transformed(fn: Callable[Arguments, Result], run: Run) -> Callable[Arguments, Result]:
    """`fn`, whose results `run` computes from its graph, how many inputs are parameters, and the arrays for them.

    If `run` returns None, `fn` is called as it is, since JAX differentiates some functions but not their traces.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of (params, *args), got {fn!r}. Pass the function itself.")

    @functools.wraps(fn)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if any(map(is_object, jax.tree.leaves((args, kwargs), is_object))):
            return call_on_objects(_call, run, fn, args, kwargs)
        return _call(run, fn, args, kwargs)

    return wrapper


def _call(run: Run, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    (leaves, structure), outputs = jax.tree.flatten((args, kwargs)), []

    def flat(*arrays: Any) -> list[Any]:
        own_args, own_kwargs = _filled(structure, leaves, arrays)
        results, tree = jax.tree.flatten(fn(*own_args, **own_kwargs))
        outputs.append((tree, [_ARRAY if _is_array(result) else result for result in results]))
        return list(filter(_is_array, results))

    arrays = list(filter(_is_array, leaves))
    graph = Graph.of(jax.make_jaxpr(flat)(*arrays))
    results = run(graph, sum(map(_is_array, jax.tree.leaves(args[:1]))), arrays)
    return fn(*args, **kwargs) if results is None else _filled(*outputs[0], results)


_ARRAY = np.zeros(())  # stands for a result that is an array


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _filled(structure: Any, leaves: Sequence[Any], arrays: Sequence[Any]) -> Any:
    own = iter(arrays)
    return jax.tree.unflatten(structure, [next(own) if _is_array(leaf) else leaf for leaf in leaves])
