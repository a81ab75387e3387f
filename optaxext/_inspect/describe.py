"""What an optimizer does with each parameter, and what that costs, worked out from shapes alone."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from optaxext._inspect.owners import owners
from optaxext._inspect.report import LeafReport, Report
from optaxext._inspect.traced_init import TracedInit, trace_init
from optaxext._tree.axes import Axes, layout_of
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.layout import Layout
from optaxext._tree.paths import Leaves
from optaxext._tree.states import find
from optaxext._wrappers.accumulate.transformation import AccumulateState
from optaxext._wrappers.fuse.state import unfuse

_ADAM_COUNTER_BYTES = 4


def describe(tx: optax.GradientTransformation, params: Any) -> Report:
    """The group, factoring and memory of each parameter under `tx`. It allocates nothing.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    params = {"kernel": jax.ShapeDtypeStruct((8192, 28672), jnp.float32)}
    report = ox.describe(ox.adafactor(1e-2), params)
    print(report)
    assert report.leaves["kernel"].factoring == "8192 x 28672"
    ```

    Args:
        tx: Any Optax transformation.
        params: What `tx.init` takes, real or abstract. Bytes per device follow `state_shardings`.
    """
    traced = trace_init("describe", tx, params)
    state = unfuse(traced.state)
    owned: dict[str | None, list[jax.ShapeDtypeStruct]] = {path: [] for path in traced.arrays}
    for path, array in zip(owners(state, params), jax.tree.leaves(state), strict=True):
        owned.setdefault(path, []).append(array)
    layouts = _optax_layouts(state, traced.arrays) | traced.notes.get("layout", {})
    leaves = {path: _leaf_report(path, traced, layouts.get(path), owned[path]) for path in traced.arrays}
    stored = jax.tree.leaves(traced.state)
    return Report(
        leaves=leaves,
        state_bytes=sum(map(_bytes, stored)),
        state_bytes_per_device=sum(map(_bytes_per_device, stored)),
        adamw_state_bytes=2 * sum(leaf.param_bytes for leaf in leaves.values()) + _ADAM_COUNTER_BYTES,
        buffer_bytes=sum(map(_bytes, jax.tree.leaves([node.buffer for node in find(state, AccumulateState)]))),
    )


def _leaf_report(path: str, traced: TracedInit, layout: Layout | None, state: list[Any]) -> LeafReport:
    param = traced.arrays[path]

    def noted(topic: str) -> Any:
        return traced.notes.get(topic, {}).get(path)

    return LeafReport(
        path=path,
        shape=param.shape,
        dtype=str(param.dtype),
        group=noted("group") if "group" in traced.notes else "default",
        frozen=bool(noted("frozen")) or not is_trainable(param),
        factored=layout is not None and layout.factored,
        factoring=None if layout is None else _factoring(layout, param.shape),
        bucket=noted("bucket"),
        param_bytes=_bytes(param),
        state_bytes=sum(map(_bytes, state)),
        param_bytes_per_device=_bytes_per_device(param),
        state_bytes_per_device=sum(map(_bytes_per_device, state)),
    )


def _factoring(layout: Layout, shape: tuple[int, ...]) -> str:
    def size(axes: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in axes)

    if not layout.factored:
        return "full"
    matrix = f"{size(layout.rows)} x {size(layout.cols)}"
    return f"{size(layout.matrix_axes)} of {matrix}" if layout.matrix_axes else matrix


def _optax_layouts(state: Any, arrays: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Layout]:
    """Optax's Adafactor takes no notes, but keeps a dummy full moment for each leaf that it factors."""
    return {
        path: layout_of(Axes(min_size=0, factored=full.shape != arrays[path].shape), path, arrays[path])
        for factored in find(state, optax.FactoredState)
        for path, full in Leaves.of(factored.v).arrays.items()
        if path in arrays
    }


def _bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _bytes_per_device(array: jax.ShapeDtypeStruct) -> int:
    is_on_mesh = isinstance(array.sharding, NamedSharding)
    return math.prod(array.sharding.shard_shape(array.shape) if is_on_mesh else array.shape) * array.dtype.itemsize
