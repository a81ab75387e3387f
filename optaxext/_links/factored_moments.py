"""Factored second moments: their state, their decay, and the stage that divides by their root."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.moments import Moments
from optaxext._math.safe import above_zero
from optaxext._math.step import Numbers, Variant, adafactor_step
from optaxext._protocol.inputs import Inputs, Widening, check_state_shapes, read_inputs
from optaxext._tree import scope
from optaxext._tree.axes import Axes, AxesRules, check_axes, layout_of, require_rules_match
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.checks import check_count, check_range, is_traced
from optaxext._tree.dtypes import Scalar, as_float, statistics_dtype
from optaxext._tree.layout import Layout
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import refuse_split, zeros_for


class FactoredMomentsState(NamedTuple):
    """Second moments by parameter path. A leaf is in `rows` and `cols`, or in `full`."""

    count: jax.Array  # type: ignore[assignment]
    rows: dict[str, jax.Array]
    cols: dict[str, jax.Array]
    full: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Decay:
    """How fast the second moments forget: b = min(max_decay, 1 - max(t - offset, 1) ** -rate)."""

    rate: Scalar = 0.8
    offset: int = 0
    max_decay: Scalar = 1.0

    def mix(self, step: jax.Array) -> jax.Array:
        """1 - b, the new gradient's share."""
        offset = jnp.asarray(self.offset, step.dtype)
        # Integers tell late steps apart, but subtracting a negative offset from one could overflow.
        since = as_float(step - jnp.maximum(offset, 0)) - as_float(jnp.minimum(offset, 0))
        return jnp.maximum(1 - as_float(self.max_decay), jnp.maximum(since + 1, 1) ** -as_float(self.rate))

    def first_moment(self, zeros: jax.Array) -> jax.Array:
        """A moment of exactly 0 takes its first gradient whole. After a negative offset, it must not."""
        if not is_traced(self.offset) and int(self.offset) >= 0:
            return zeros
        return jnp.where(self.offset < 0, above_zero(zeros), zeros)


def checked_decay(decay_rate: Scalar, decay_offset: int, max_decay: Scalar) -> Decay:
    hint = "PyTorch-style recipes write it negative: pass 0.8, or use presets.transformers."
    check_range("decay_rate", decay_rate, 0, 1, ends="(]", hint=hint)
    check_count("decay_offset", decay_offset, hint="Pass the step at which the decay starts again, or 0.")
    check_range("max_decay", max_decay, 0, 1, ends="(]")
    return Decay(decay_rate, decay_offset, max_decay)


def init_moments(params: Leaves, axes: AxesRules, decay: Decay) -> FactoredMomentsState:
    """Zero moments, each sharded as the axes that it keeps are."""
    require_rules_match(axes, params.arrays)
    layouts = {path: layout_of(axes, path, param) for path, param in params.arrays.items()}
    scope.note("layout", layouts)
    fields: dict[str, dict[str, jax.Array]] = {"rows": {}, "cols": {}, "full": {}}
    for path, param in params.arrays.items():
        if param.size:
            for field, kept in _kept_axes(layouts[path]).items():
                fields[field][path] = zeros_for(params.nodes[path], statistics_dtype(param), kept)
    return FactoredMomentsState(jnp.zeros((), jnp.int32), **jax.tree.map(decay.first_moment, fields))


def read_moments(
    owner: str, state: FactoredMomentsState, inputs: Inputs, axes: AxesRules
) -> dict[str, tuple[Layout, Moments]]:
    """The layout and the bare moments of each leaf that has a gradient. Raises if the state does not fit."""
    refuse_split(owner, inputs.grads, inputs.params)
    layouts = {
        path: layout_of(axes, path, inputs.subjects[path], was_factored=path in state.rows)
        for path, grad in inputs.grads.items()
        if grad.size
    }
    shapes: dict[str, dict[str, tuple[int, ...]]] = {"rows": {}, "cols": {}, "full": {}}
    for path, layout in layouts.items():
        for field, kept in _kept_axes(layout).items():
            shapes[field][path] = tuple(inputs.grads[path].shape[axis] for axis in kept)
    for field, expected in shapes.items():
        check_state_shapes(owner, expected, getattr(state, field))
    return {
        path: (layout, tuple(unbox(getattr(state, field)[path]) for field in _kept_axes(layout)))
        for path, layout in layouts.items()
    }


def write_moments(state: FactoredMomentsState, moments: Mapping[str, Moments]) -> FactoredMomentsState:
    """The state one step on, with `moments` in the boxes that their paths had."""

    def replaced(field: Mapping[str, Any], index: int) -> dict[str, jax.Array]:
        return {path: rebox(old, moments[path][index]) if path in moments else old for path, old in field.items()}

    count = rebox(state.count, optax.safe_increment(unbox(state.count)))
    return FactoredMomentsState(count, replaced(state.rows, 0), replaced(state.cols, 1), replaced(state.full, 0))


def scale_by_factored_moments(
    *,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    max_decay: Scalar = 1.0,
    eps: Scalar = 1e-30,
    axes: AxesRules = Axes(),
) -> optax.GradientTransformationExtraArgs:
    """Divides each gradient by the root of its factored second moment: g / sqrt(R C / mean(R)).

    This is the first stage of `adafactor` (Shazeer and Stern, 2018), which describes the arguments.

    ```python
    import optax, optaxext as ox

    tx = optax.chain(ox.scale_by_factored_moments(), ox.clip_by_rms(), optax.scale_by_learning_rate(1e-3))
    ```
    """
    decay = checked_decay(decay_rate, decay_offset, max_decay)
    check_range("eps", eps, 0)
    check_axes(axes)

    def init(params: optax.Params) -> FactoredMomentsState:
        return init_moments(Leaves.of(params), axes, decay)

    def update(
        updates: optax.Updates, state: FactoredMomentsState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, FactoredMomentsState]:
        inputs = read_inputs(updates, params)
        # A rate of -1 undoes the step's descent: a stage leaves the sign to the last link of its chain.
        numbers = Numbers(decay.mix(unbox(state.count)), eps, rate=-1.0)
        scaled, moments = {}, {}
        for path, (layout, old) in read_moments("scale_by_factored_moments", state, inputs, axes).items():
            scaled[path], moments[path], _velocity = adafactor_step(
                inputs.grads[path], None, old, None, numbers, layout=layout, variant=Variant()
            )
        return inputs.updates(scaled), write_moments(state, moments)

    return Widening(init, update)


def _kept_axes(layout: Layout) -> dict[str, tuple[int, ...]]:
    if layout.factored:
        return {"rows": layout.row_axes, "cols": layout.col_axes}
    return {"full": layout.axes}
