"""Dynamic loss scaling, which keeps float16 gradients from underflowing.

The loss is multiplied by a scale before the backward pass, and this wrapper divides the gradients by it in float32. An
overflow halves the scale, and a run of finite steps doubles it. The method is that of Micikevicius et al., "Mixed
Precision Training", and the scale moves exactly as that of Flax's `DynamicScale` does.

Whatever reads the gradients before this wrapper sees them scaled, so `find_loss_scale` refuses such a set-up.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.norms import all_finite
from optaxext._program.barriers import varying_axes
from optaxext._protocol.descriptions import all_states, describes, stored_name
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import Arrays, as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree.boxes import unbox
from optaxext._tree.checks import check_choice, check_count, check_positive
from optaxext._tree.dtypes import Scalar
from optaxext._tree.memory import on_device
from optaxext._tree.paths import Leaves
from optaxext._wrappers.dropped_steps import new_state_if, old_where_nan
from optaxext._wrappers.joined_devices import joined_axes
from optaxext._wrappers.partition.membership import Members, active_groups, members_to_keep

# The states of the wrappers that hand on every gradient, and whose results do not depend on its scale.
_MAY_SURROUND = ("Accumulate", "Average", "Monitor", "Watched", "Filtered", "InjectHyperparams", "InjectStateful")
_REMEDY = "Write ox.dynamic_loss_scale(tx) once, around the whole optimizer, with its clip, guards and groups inside."


@describes(
    inner=("inner",),
    mirrors=("members",),
    metrics=lambda state: {"loss_scale/scale": state.scale, "loss_scale/overflows": state.overflows},
    did_step=lambda old, new: new.overflows == old.overflows,
    optional=True,
    scales_gradients=True,
    first={"finite_steps": 0, "overflows": 0},
)
class LossScaleState(NamedTuple):
    """`scale` is for the next loss. `finite_steps` counts from the latest overflow or doubling."""

    scale: jax.Array
    finite_steps: jax.Array
    overflows: jax.Array
    members: Members | None  # around a partition
    inner: Any


def dynamic_loss_scale(
    tx: optax.GradientTransformation,
    initial_scale: Scalar = 2.0**15,
    growth_interval: int = 2000,
    *,
    skip: Literal["step", "layer"] = "step",
) -> optax.GradientTransformationExtraArgs:
    """Trains in float16: runs `tx` on the gradients of a scaled loss, divided by that scale, and adapts the scale.

    `train_step` scales the loss by itself, and returns it unscaled. In a loop of your own, multiply the loss by
    `metrics(state)["loss_scale/scale"]`. A gradient that is not finite halves the scale, gives zero updates, and leaves
    the state of `tx` as it was. The finite step that follows `growth_interval` others doubles the scale.

    Put any clip, guard and groups inside, so that they see the true gradients. `accumulate` may be inside, where an
    overflow costs one micro-batch, or outside, where it costs the window.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    def loss_fn(kernel, x):
        return 1e-8 * jnp.sum(x @ kernel.astype(jnp.float16), dtype=jnp.float32)  # 1e-8 is 0 in float16

    kernel, tx = jnp.zeros((4, 4)), ox.dynamic_loss_scale(optax.sgd(1.0))
    step = ox.train_step(loss_fn, tx, in_backward=False)
    kernel, state, loss = step(kernel, tx.init(kernel), jnp.ones(4, jnp.float16))
    assert jnp.allclose(kernel, -1e-8, rtol=1e-3, atol=0)
    ```

    Args:
        tx: The whole optimizer. It sees half-precision leaves as float32.
        initial_scale: The first scale. A power of two adds no rounding.
        growth_interval: How many finite steps in a row come before a doubling.
        skip: What an overflow drops. "step" needs all gradients before any update, as a global clip does, so
            `train_step` holds them or runs a second backward pass. With "layer" it needs neither, and only the layers
            that overflowed stand still: the others step on their right gradients, and counters advance. Outside
            `train_step`, the entries that the overflow reaches stand still.

    Returns:
        A transformation that takes the gradients of the scaled loss.
    """
    inner = as_transformation("tx", tx)
    check_positive("initial_scale", initial_scale, hint="Pass a power of two, such as 2.0**15.")
    check_count("growth_interval", growth_interval, 1, hint="Pass a number of steps, such as 2000.")
    check_choice("skip", skip, ("step", "layer"))

    def init(leaves: Leaves) -> LossScaleState:
        finite_steps, overflows = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        inner_state = init_inner(inner, leaves, leaves.arrays)
        members = members_to_keep(inner, inner_state, leaves)
        return LossScaleState(jnp.array(initial_scale, jnp.float32), finite_steps, overflows, members, inner_state)

    def update(inputs: Inputs, state: LossScaleState, /, **extra: Any) -> tuple[Arrays, LossScaleState]:
        groups = active_groups(state.inner, state.members, inputs.subjects, extra.get("active"))
        grads = groups.counted(dense_gradients(inputs))
        is_finite = _on_all_devices(all_finite(list(grads.values())), joined_axes(inner, inputs, state.inner, extra))
        if skip == "layer":  # an infinite entry could become a finite update, but a NaN shows in all that it reaches
            grads = {path: jnp.where(jnp.isfinite(grad), grad, jnp.nan) for path, grad in grads.items()}
        steps, stepped = update_inner(inner, inputs, grads, state.inner, extra, (1 / state.scale,))
        if skip == "layer":
            steps = {path: jnp.where(jnp.isnan(step), 0, step) for path, step in steps.items()}
            kept = old_where_nan(stepped, state.inner)
        else:
            steps = {path: jnp.where(is_finite, step, 0) for path, step in steps.items()}
            kept = new_state_if(is_finite, stepped, state.inner)
        return steps, _adapted(state, is_finite, growth_interval)._replace(inner=kept)

    return transformation(init, update)


def find_loss_scale(state: Any) -> jax.Array | None:
    """Returns the factor for the next loss, or None if `state` has no loss scale. Raises if that is misplaced."""
    found = _loss_scale_states(state)
    if not found:
        return None
    if len(found) > 1:
        raise ValueError(f"The optimizer has {len(found)} loss scales, but there is only one loss. {_REMEDY}")
    _refuse_earlier_readers(state)
    return current_loss_scale(state)


def current_loss_scale(state: Any) -> jax.Array | None:
    """Returns the factor by which the gradients that reach `state` are scaled, or None if it has no loss scale."""
    found = _loss_scale_states(state)
    return jnp.asarray(on_device(unbox(found[0].scale))) if found else None


def has_loss_scale(state: Any) -> bool:
    return bool(_loss_scale_states(state))


def _loss_scale_states(state: Any) -> list[LossScaleState]:
    return [own for own in all_states(state) if isinstance(own, LossScaleState)]


def _refuse_earlier_readers(state: Any) -> None:
    """Walks from the outermost state in to the loss scale's."""
    while not isinstance(state, LossScaleState):
        children = list(jax.tree_util.flatten_one_level(state)[0])
        place = next(at for at, child in enumerate(children) if has_loss_scale(child))
        if type(state) in (tuple, dict, collections.OrderedDict):  # a chain
            if place > 0:
                raise ValueError(f"A link comes before dynamic_loss_scale, and would see scaled gradients. {_REMEDY}")
        elif not any(name in stored_name(state) for name in _MAY_SURROUND):
            raise ValueError(
                f"dynamic_loss_scale lies inside a transformation ({type(state).__name__}) that would see scaled "
                f"gradients, or keep some from it. {_REMEDY}"
            )
        state = children[place]


def _adapted(state: LossScaleState, is_finite: jax.Array, growth_interval: int) -> LossScaleState:
    limits = jnp.finfo(jnp.float32)
    is_due = state.finite_steps >= growth_interval  # a resumed run may have a shorter interval than it was saved with
    grown = jnp.where(is_due, jnp.minimum(2 * state.scale, limits.max), state.scale)
    return state._replace(
        scale=jnp.where(is_finite, grown, jnp.maximum(state.scale / 2, limits.tiny)),
        finite_steps=jnp.where(is_finite & ~is_due, state.finite_steps + 1, 0),
        overflows=jnp.where(is_finite, state.overflows, optax.safe_increment(state.overflows)),
    )


def _on_all_devices(is_finite: jax.Array, joined: Sequence[Hashable]) -> jax.Array:
    """Devices that share their weights must keep one scale, and skip the same steps."""
    axes = tuple(sorted(varying_axes(is_finite).union(joined), key=str))
    return lax.pmin(is_finite.astype(jnp.int32), axes) == 1 if axes else is_finite
