"""Measures of a run's health, kept in the state so that `metrics` reports them."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxext._math import safe
from optaxext._math.norms import global_norm, rms
from optaxext._math.reads import Reader, abs_square, read_apart, total_square
from optaxext._protocol.descriptions import describes
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.transformation import transformation, watched
from optaxext._protocol.wrapping import Arrays, as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree import selectors
from optaxext._tree.axes import Axes, AxesRules, check_axes, layout_of, require_rules_match
from optaxext._tree.dtypes import as_float
from optaxext._tree.layout import Layout
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import Selector
from optaxext._tree.sharding import refuse_split
from optaxext._wrappers.loss_scale import current_loss_scale
from optaxext._wrappers.partition.membership import Members, stepped_groups, trained_members


class _Subject(NamedTuple):
    """A group or a single leaf, as what is reported on."""

    group: str
    paths: list[str]


def _health_metrics(state: Any) -> dict[str, jax.Array]:
    """An array becomes one metric for each layer, named by its index."""
    metrics = {}
    for name, value in state.health.items():
        for layer in np.ndindex(np.shape(value)):
            metrics["/".join(["health", name, *map(str, layer)])] = value[layer] if layer else value
    return metrics


@describes(
    inner=("inner",),
    mirrors=("members",),
    metrics=_health_metrics,
    optional=True,
    first={"*": 0},
    whole=("health",),
    records=("health",),
)
class MonitorState(NamedTuple):
    """`health` is keyed by the metrics' names. An array there has an entry for each layer."""

    health: dict[str, jax.Array]
    members: Members
    inner: Any


@accepting_filters
def monitor(
    inner: optax.GradientTransformation, *, select: "Selector | None" = None, per_layer: AxesRules | None = None
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and adds these to `metrics` for each group, or for each leaf that `select` picks.

    - `health/grad_norm/<name>`: the norm of the latest gradient, before any clip and without any loss scale.
    - `health/update_ratio/<name>`: the RMS of the latest real update, over that of the weights. 0 while those are 0.
    - `health/nonfinite/<name>`: how many gradients so far were not finite.

    Pass `per_layer` the optimizer's `axes`, and each layer of a stack has a `health/layer_grad_norm/<path>/<i>`.

    It also reports `health/global_norm`, and has what lies inside report `clip/count` and `spikes/threshold`. Frozen
    parameters count nowhere. Put it outermost: inside a guard it would forget the steps that the guard drops.

    ```python
    import jax.numpy as jnp, optaxext as ox

    tx, params = ox.monitor(ox.skip_spikes(ox.adafactor(1e-2)), select="**"), {"a": jnp.ones(2), "b": jnp.ones(2)}
    _, state = tx.update({"a": jnp.ones(2), "b": jnp.full(2, jnp.nan)}, tx.init(params), params)
    assert ox.metrics(state)["health/nonfinite/b"] == 1
    ```

    Args:
        inner: The whole optimizer.
        select: A selector of the leaves to report one by one. None reports each group.
        per_layer: The optimizer's `axes`, to report each layer of a stack too.

    Returns:
        A transformation whose updates are those of `inner`.
    """
    inner = as_transformation("inner", inner)
    if select is not None:
        selectors.check_selector("select", select)
    if per_layer is not None:
        check_axes(per_layer, "per_layer")
        if per_layer == Axes():
            raise ValueError("per_layer names no stack. Pass the optimizer's axes, or Axes(stack=0), say.")

    def init(leaves: Leaves) -> MonitorState:
        if per_layer is not None:
            require_rules_match(per_layer, leaves.selectable)
        if select is not None:
            selectors.require_match("select", select, leaves.selectable)
        members = trained_members(inner, leaves)
        subjects = _subjects(members, leaves.arrays, select)
        health = {"global_norm": jnp.zeros((), float)}
        for name in subjects:
            health[f"grad_norm/{name}"] = jnp.zeros((), float)
            health[f"update_ratio/{name}"] = jnp.zeros((), float)
            health[f"nonfinite/{name}"] = jnp.zeros((), jnp.int32)
        for path, layout in _stacks(subjects, leaves.arrays, per_layer).items():
            health[f"layer_grad_norm/{path}"] = jnp.zeros(_stack_shape(leaves.arrays[path], layout), float)
        state = watched(init_inner(inner, leaves, leaves.arrays))
        return MonitorState(0 if leaves.is_placeholder else health, members, state)  # type: ignore[arg-type]

    def update(inputs: Inputs, state: MonitorState, /, **extra: Any) -> tuple[Arrays, MonitorState]:
        params, grads = inputs.require_params("monitor"), dense_gradients(inputs)
        refuse_split("monitor", inputs.grads, params)
        steps, new = update_inner(inner, inputs, grads, state.inner, extra)
        stepped, health = stepped_groups(state.members, state.inner, new), dict(state.health)
        loss_scale = current_loss_scale(state.inner)

        def unscaled(norm: jax.Array) -> jax.Array:
            return norm if loss_scale is None else norm / loss_scale

        def grad_norm(paths: Iterable[str]) -> jax.Array:
            return unscaled(global_norm([lax.stop_gradient(grads[path]) for path in paths]))

        health["global_norm"] = grad_norm(sorted(itertools.chain(*state.members.values())))
        subjects = _subjects(state.members, inputs.stored.arrays, select)
        for name, (group, paths) in subjects.items():
            norm = health[f"grad_norm/{name}"] = grad_norm(paths)
            bad = health[f"nonfinite/{name}"]
            health[f"nonfinite/{name}"] = jnp.where(jnp.isfinite(norm), bad, optax.safe_increment(bad))
            ratio = lax.stop_gradient(_ratio([steps[path] for path in paths], [params[path] for path in paths]))
            health[f"update_ratio/{name}"] = jnp.where(stepped[group], ratio, as_float(health[f"update_ratio/{name}"]))
        for path, layout in _stacks(subjects, inputs.stored.arrays, per_layer).items():
            health[f"layer_grad_norm/{path}"] = unscaled(_layer_norms(lax.stop_gradient(grads[path]), layout))
        return steps, MonitorState(health, state.members, new)

    return transformation(init, update)


def _subjects(members: Members, leaves: Mapping[str, Any], select: "Selector | None") -> dict[str, _Subject]:
    """What is reported on, by its name in the metrics."""
    if select is None:
        return {group: _Subject(group, list(paths)) for group, paths in members.items()}
    chosen = selectors.select(select, leaves)
    subjects: dict[str, _Subject] = {}
    for group, paths in members.items():
        subjects |= {path: _Subject(group, [path]) for path in paths if path in chosen}
    return subjects


def _stacks(subjects: Mapping[str, _Subject], leaves: Mapping[str, Any], axes: AxesRules | None) -> dict[str, Layout]:
    """The layouts of those reported leaves that are stacks of layers."""
    if axes is None:
        return {}
    layouts = {}
    for subject in subjects.values():
        for path in subject.paths:
            layout = layout_of(axes, path, leaves[path], was_factored=False)
            if layout.stack and leaves[path].size:
                layouts[path] = layout
    return layouts


def _stack_shape(leaf: jax.Array, layout: Layout) -> list[int]:
    return [leaf.shape[axis] for axis in layout.stack]


def _layer_norms(grad: jax.Array, layout: Layout) -> jax.Array:
    layer_size = math.prod(grad.shape[axis] for axis in layout.within_layer)
    norms = as_float(rms(grad, layout.within_layer)) * math.sqrt(layer_size)
    return norms.reshape(_stack_shape(grad, layout))


def _ratio(updates: list[jax.Array], weights: list[jax.Array]) -> jax.Array:
    # Read as Adafactor reads a matrix, so that XLA shares the sum with its parameter scale.
    size = sum(as_float(jnp.sum(abs_square(*read_apart(Reader.ROWS, weight)))) for weight in weights)
    moved = sum(as_float(total_square(update)) for update in updates)
    return jnp.where(size > 0, jnp.sqrt(moved) / safe.sqrt(as_float(size)), 0)
