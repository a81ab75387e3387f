"""A clip of the gradients' global norm that stores no clipped copy of them.

The clip is a scalar, so it is handed to the optimizer inside, which multiplies it in as it reads each gradient.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.norms import global_norm, limit_factors
from optaxext._protocol.context import Factors
from optaxext._protocol.descriptions import describes
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import Arrays, as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree.checks import check_positive
from optaxext._tree.dtypes import Scalar, as_float
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import refuse_split
from optaxext._wrappers.partition.membership import Members, active_groups, members_to_keep


@describes(inner=("inner",), mirrors=("members",), readings={"clip/count": jnp.int32})
class ClipGloballyState(NamedTuple):
    """It holds no array of its own, so a checkpoint's keys are the same with and without the clip."""

    members: Members | None  # around a partition
    inner: Any


def clip_globally(tx: optax.GradientTransformation, max_norm: Scalar | None) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` on the gradients times min(1, max_norm / norm), where the norm is that of all gradients together.

    The results are those of `optax.chain(optax.clip_by_global_norm(max_norm), tx)`, but our optimizers need no clipped
    copy of the gradients, and a norm whose square overflows is still right. `tx` sees half-precision leaves as float32,
    so it keeps its moments in float32. Frozen and inactive groups of a `partition` inside do not count in the norm.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx, params = ox.clip_globally(optax.sgd(1.0), 1.0), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    updates, state = tx.update({"a": 3.0, "b": 4.0}, tx.init(params), params)
    assert jnp.isclose(updates["a"], -0.6) and jnp.isclose(updates["b"], -0.8)
    ```

    Args:
        tx: Any transformation.
        max_norm: The largest global norm. None turns the clip off, and `tx` still sees float32.

    Returns:
        A transformation whose updates are those of `tx`.
    """
    inner = as_transformation("tx", tx)
    if max_norm is not None:
        check_positive("max_norm", max_norm, hint="Pass None to turn clipping off.")

    def init(leaves: Leaves) -> ClipGloballyState:
        inner_state = init_inner(inner, leaves, leaves.arrays)
        return ClipGloballyState(members_to_keep(inner, inner_state, leaves), inner_state)

    def update(inputs: Inputs, state: ClipGloballyState, /, **extra: Any) -> tuple[Arrays, ClipGloballyState]:
        grads = dense_gradients(inputs)
        clip: Factors = ()
        if max_norm is not None:
            refuse_split("clip_globally", inputs.grads, inputs.params)
            counted = active_groups(state.inner, state.members, grads, extra.get("active")).counted(grads)
            clip = clip_factors(inputs, global_norm(list(counted.values())), as_float(max_norm))
        steps, new = update_inner(inner, inputs, grads, state.inner, extra, clip=clip)
        return steps, state._replace(inner=new)

    return transformation(init, update)


def clip_factors(inputs: Inputs, norm: jax.Array, max_norm: jax.Array) -> Factors:
    """The scalars that bring `norm` down to `max_norm`. Under `monitor`, this also counts the clipped steps."""
    if inputs.readings:
        count = inputs.readings["clip/count"]
        inputs.readings["clip/count"] = jnp.where(norm > max_norm, optax.safe_increment(count), count)
    return limit_factors(norm, max_norm)
