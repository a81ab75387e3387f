"""A moving average of the weights, to evaluate and to publish."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.reads import scale
from optaxext._protocol.descriptions import all_states, bare, describes, description_of, unpack
from optaxext._protocol.inputs import Inputs, check_state_shapes, value_at
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import Arrays, as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree.boxes import box_like, rebox
from optaxext._tree.checks import check_range
from optaxext._tree.dtypes import update_dtype, widen
from optaxext._tree.memory import on_device
from optaxext._tree.paths import Leaves, quote_paths
from optaxext._tree.states import require_state
from optaxext._wrappers.partition.membership import Members, stepped_groups, trained_members


@describes(
    inner=("inner",),
    mirrors=("average", "members"),
    averages=lambda state, params: state.average,
    clocks=("count",),
    restart=("count",),
)
class AverageWeightsState(NamedTuple):
    """`average` is keyed by parameter path, and has no frozen parameter. `count` is the number of real steps."""

    count: jax.Array  # type: ignore[assignment]
    average: Arrays
    members: Members
    inner: Any


def average_weights(
    inner: optax.GradientTransformation, decay: optax.ScalarOrSchedule = 0.999
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps a = decay a + (1 - decay) p in float32, for `averaged_params`.

    The average starts at the parameters, and moves only on calls that step them: not in mid-window, not on a dropped
    step, and not for an inactive group.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx, params = ox.average_weights(optax.sgd(1.0), decay=0.5), {"bias": jnp.zeros(())}
    updates, state = tx.update({"bias": 1.0}, tx.init(params), params)
    assert ox.averaged_params(state, optax.apply_updates(params, updates))["bias"] == -0.5
    ```

    Args:
        inner: The whole optimizer, with its rate.
        decay: A number, or a schedule of the steps so far.
    """
    inner = as_transformation("inner", inner)
    if not callable(decay):
        check_range("decay", decay, 0, 1, hint="Pass a number such as 0.999, or a schedule.")

    def init(leaves: Leaves) -> AverageWeightsState:
        members = trained_members(inner, leaves)
        params = {path: leaves.arrays[path] for paths in members.values() for path in paths}
        average = {
            path: box_like(leaves.nodes[path], jnp.array(param, update_dtype(param), copy=True), range(param.ndim))
            for path, param in params.items()
        }
        return AverageWeightsState(jnp.zeros((), jnp.int32), average, members, init_inner(inner, leaves, leaves.arrays))

    def update(inputs: Inputs, state: AverageWeightsState, /, **extra: Any) -> tuple[Arrays, AverageWeightsState]:
        params = inputs.require_params("average_weights")
        check_state_shapes("average_weights", {path: params[path].shape for path in state.average}, state.average)
        steps, new = update_inner(inner, inputs, dense_gradients(inputs), state.inner, extra)
        stepped, share = stepped_groups(state.members, state.inner, new), 1 - value_at(decay, state.count)
        average = dict(state.average)
        for name, paths in state.members.items():
            for path in paths.keys() & inputs.grads.keys():
                weight = widen((widen(params[path]) + steps[path]).astype(inputs.stored.arrays[path].dtype))
                average[path] += jnp.where(stepped[name], scale(weight - average[path], share), 0)
        moved = jnp.any(jnp.array(list(stepped.values()), bool))
        count = jnp.where(moved, optax.safe_increment(state.count), state.count)
        return steps, AverageWeightsState(count, average, state.members, new)

    return transformation(init, update)


def averaged_params(state: Any, params: Any) -> Any:
    """The weights to evaluate, in the containers and dtypes of `params`.

    They are those of `average_weights`, or of one of Optax's schedule-free optimizers, at any depth of `state`. A
    parameter that has no average, such as a frozen one, is returned as it is. With NNX, pass `optimizer.opt_state`.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx, params = ox.skip_spikes(optax.contrib.schedule_free_adamw(1e-3)), {"bias": jnp.ones(())}
    assert jnp.isclose(ox.averaged_params(tx.init(params), params)["bias"], 1)
    ```
    """
    require_state("averaged_params", state)
    leaves = Leaves.of(params)
    keepers = [(own, read) for own in all_states(unpack(state)) if (read := description_of(own).averages)]
    if not keepers:
        raise ValueError("This state keeps no average of the weights. Build the optimizer as average_weights(tx).")
    averages = {path: value for own, read in keepers[::-1] for path, value in read(bare(own), leaves.arrays).items()}
    shapes = {path: leaf.shape for path, leaf in leaves.arrays.items()}
    if strays := [path for path, average in averages.items() if shapes.get(path) != average.shape]:
        raise ValueError(f"params does not fit the average of {quote_paths(strays)}. Pass the tree that init took.")
    # A copy stays valid after the state is donated to the next step.
    own = {path: jnp.array(on_device(value), leaves.arrays[path].dtype, copy=True) for path, value in averages.items()}
    nodes = [rebox(node, own[path]) if path in own else node for path, node in leaves.nodes.items()]
    return jax.tree.unflatten(leaves.treedef, nodes)
