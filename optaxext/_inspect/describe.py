"""What an optimizer does with each parameter, and what that costs, worked out from shapes alone."""

import math
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from optaxext._advice.mistakes import review
from optaxext._inspect.owners import owners
from optaxext._inspect.report import LeafReport, Report
from optaxext._inspect.traced_init import trace_init
from optaxext._kernels.choice import Choice, choose
from optaxext._protocol.descriptions import all_states, description_of, unpack
from optaxext._protocol.notes import Notes, by_topic
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.layout import Layout

_ADAM_COUNTER_BYTES = 4


def describe(tx: optax.GradientTransformation, params: Any) -> Report:
    """The group, factoring and memory of each parameter under `tx`, and likely mistakes. It only traces.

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

    Returns:
        A `Report`, which prints as tables.
    """
    traced = trace_init("describe", tx, params)
    state = unpack(traced.state)
    owned: dict[str | None, list[jax.ShapeDtypeStruct]] = {path: [] for path in traced.arrays}
    for path, array in zip(owners(state, params), jax.tree.leaves(state), strict=True):
        owned.setdefault(path, []).append(array)
    found = review(tx, params)
    notes = found.notes
    # Only this trace had the parameters' shardings, which decide on the buckets.
    notes["bucket"] = by_topic(traced.notes).get("bucket", {})
    is_partitioned = any(mesh.size > 1 for mesh in traced.meshes)
    leaves = {
        path: _leaf_report(path, param, notes, owned[path], is_partitioned) for path, param in traced.arrays.items()
    }
    buffers = [getattr(own, field) for own in all_states(state) for field in description_of(own).buffers]
    stored = jax.tree.leaves(traced.state)
    return Report(
        leaves=leaves,
        state_bytes=sum(map(_bytes, stored)),
        state_bytes_per_device=sum(map(_bytes_per_device, stored)),
        adamw_state_bytes=2 * sum(leaf.param_bytes for leaf in leaves.values()) + _ADAM_COUNTER_BYTES,
        warnings=found.mistakes + found.warnings + found.unrounded,
        host_bytes=sum(_bytes(leaf) for leaf, on_host in zip(stored, traced.on_host, strict=True) if on_host),
        buffer_bytes=sum(map(_bytes, jax.tree.leaves(buffers))),
    )


def _leaf_report(
    path: str, param: jax.ShapeDtypeStruct, notes: Notes, state: list[Any], is_partitioned: bool
) -> LeafReport:
    def noted(topic: str) -> Any:
        return notes.get(topic, {}).get(path)

    layout, parts, first_part = noted("layout"), noted("parts"), param
    if parts:  # each is a shape and its layout
        first_part = jax.ShapeDtypeStruct(parts[0][0], param.dtype)
    else:
        parts = [] if layout is None else [(param.shape, layout)]
    choice = choose(first_part, layout, is_partitioned=is_partitioned) if noted("backend") == "pallas" else Choice()
    return LeafReport(
        path=path,
        shape=param.shape,
        dtype=str(param.dtype),
        group=noted("group") if "group" in notes else "default",
        frozen=bool(noted("frozen")) or not is_trainable(param),
        factored=any(own.factored for _, own in parts),
        factoring=" + ".join(_factoring(own, shape) for shape, own in parts) or None,
        bucket=noted("bucket"),
        param_bytes=_bytes(param),
        state_bytes=sum(map(_bytes, state)),
        param_bytes_per_device=_bytes_per_device(param),
        state_bytes_per_device=sum(map(_bytes_per_device, state)),
        decays=bool(noted("decays")),
        kernel=choice.kernel,
        fallback=choice.reason,
        matrix=noted("matrix"),
    )


def _factoring(layout: Layout, shape: tuple[int, ...]) -> str:
    def size(axes: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in axes)

    if not layout.factored:
        return "full"
    matrix = f"{size(layout.rows)} x {size(layout.cols)}"
    return f"{size(layout.matrix_axes)} of {matrix}" if layout.matrix_axes else matrix


def _bytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _bytes_per_device(array: jax.ShapeDtypeStruct) -> int:
    is_on_mesh = isinstance(array.sharding, NamedSharding)
    return math.prod(array.sharding.shard_shape(array.shape) if is_on_mesh else array.shape) * array.dtype.itemsize
