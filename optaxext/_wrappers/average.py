"""A moving average of the weights, to evaluate and to publish."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.reads import scale
from optaxext._math.rounding import even_noise
from optaxext._protocol.descriptions import all_states, bare, describes, description_of, unpack
from optaxext._protocol.extensions import as_inner, extension_of
from optaxext._protocol.inputs import Inputs, check_state_shapes, value_at
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import Arrays, as_transformation, dense_gradients, init_inner, update_inner
from optaxext._tree.boxes import box_like, rebox
from optaxext._tree.checks import check_flag, check_range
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
    first={"total_share": 0},
)
class AverageWeightsState(NamedTuple):
    """`average` is keyed by parameter path, and has no frozen parameter. `count` is the number of real steps."""

    count: jax.Array  # type: ignore[assignment]
    average: Arrays
    members: Members
    inner: Any  # or an `AverageExtension` around it


@describes(inner=("inner",), mirrors=("total_share",), is_extension=True)
class AverageExtension(NamedTuple):
    """With `debias`, `total_share` is 1 - decay^steps for each parameter, since groups step at different times."""

    inner: Any
    total_share: Arrays | None = None


def average_weights(
    inner: optax.GradientTransformation, decay: optax.ScalarOrSchedule = 0.999, *, debias: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps a = decay a + (1 - decay) p in float32, for `averaged_params`.

    The initial weights get no share, so the average is a weighted mean of the steps taken. It moves only on calls that
    step the parameters: not in mid-window, not on a dropped step, and not for an inactive group. It is rounded without
    bias, so it follows however slow the decay.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx, params = ox.average_weights(optax.sgd(1.0), decay=0.5), {"bias": jnp.zeros(())}
    updates, state = tx.update({"bias": 1.0}, tx.init(params), params)
    assert ox.averaged_params(state, optax.apply_updates(params, updates))["bias"] == -1
    ```

    Args:
        inner: The whole optimizer, with its rate.
        decay: A number, or a schedule of the steps so far.
        debias: False starts the average at the initial weights, which then keep a share of `decay ** steps`.

    Returns:
        A transformation whose updates are those of `inner`.
    """
    inner = as_transformation("inner", inner)
    if not callable(decay):
        check_range("decay", decay, 0, 1, hint="Pass a number such as 0.999, or a schedule.")
    check_flag("debias", debias)

    def newest_share(count: jax.Array) -> jax.Array:
        # float32 holds 1 - decay far better than it holds a decay near 1.
        return value_at(lambda step: 1 - (decay(step) if callable(decay) else decay), count)

    def init(leaves: Leaves) -> AverageWeightsState:
        members = trained_members(inner, leaves)
        average = {}
        for path in itertools.chain(*members.values()):
            param = leaves.arrays[path]
            copy = jnp.array(param, update_dtype(param), copy=True)
            average[path] = box_like(leaves.nodes[path], copy, range(param.ndim))
        totals = {path: jnp.zeros((), jnp.float32) for path in average} if debias else None
        extension = AverageExtension(init_inner(inner, leaves, leaves.arrays), totals)
        return AverageWeightsState(jnp.zeros((), jnp.int32), average, members, as_inner(extension))

    def update(inputs: Inputs, state: AverageWeightsState, /, **extra: Any) -> tuple[Arrays, AverageWeightsState]:
        params = inputs.require_params("average_weights")
        check_state_shapes("average_weights", {path: params[path].shape for path in state.average}, state.average)
        old_inner, totals = extension_of(state, AverageExtension)
        steps, new_inner = update_inner(inner, inputs, dense_gradients(inputs), old_inner, extra)
        stepped = stepped_groups(state.members, old_inner, new_inner)
        share, uniform = newest_share(state.count), even_noise(state.count, ())
        average, totals = dict(state.average), None if totals is None else dict(totals)
        for name, paths in state.members.items():
            for path in sorted(paths.keys() & inputs.grads.keys()):
                weight = widen((widen(params[path]) + steps[path]).astype(inputs.stored.arrays[path].dtype))
                if totals is None:
                    mixed = _mix(average[path], weight, share, uniform)
                else:
                    mixed, total = _debiased_mix(average[path], totals[path], weight, share, uniform)
                    totals[path] = jnp.where(stepped[name], total, totals[path])
                average[path] = jnp.where(stepped[name], mixed, average[path])
        any_stepped = jnp.any(jnp.array(list(stepped.values()), bool))
        count = jnp.where(any_stepped, optax.safe_increment(state.count), state.count)
        return steps, state._replace(count=count, average=average, inner=as_inner(AverageExtension(new_inner, totals)))

    return transformation(init, update)


def _debiased_mix(
    average: jax.Array, total: jax.Array, weight: jax.Array, share: jax.Array, uniform: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The weighted mean with one more step in it, and the new sum of its shares."""
    share = share.astype(total.dtype)
    new_total = _mix(total, jnp.ones_like(total), share, uniform)
    mixed = _mix(average, weight, share / jnp.where(new_total > 0, new_total, 1), uniform)
    return jnp.where(total > 0, mixed, weight.astype(average.dtype)), new_total


def _mix(average: jax.Array, value: jax.Array, share: jax.Array, uniform: jax.Array) -> jax.Array:
    """(1 - share) average + share value, rounded up or down by `uniform` so that it is right in the long run.

    Rounding to the nearest would drop every move under half of the last place, and a slow average would stop.
    """
    if jnp.iscomplexobj(average):
        return lax.complex(*(_mix(part(average), part(value), share, uniform) for part in (jnp.real, jnp.imag)))
    move = scale(value - average, share)
    nearest = average + move
    rounded, missed = lax.stop_gradient((nearest, move - (nearest - average)))
    bits = lax.bitcast_convert_type(rounded, f"int{8 * rounded.dtype.itemsize}")
    neighbour = lax.bitcast_convert_type(jnp.where((missed > 0) == (rounded > 0), bits + 1, bits - 1), rounded.dtype)
    gap = neighbour - rounded
    return nearest + jnp.where(scale(jnp.abs(gap), uniform) < jnp.abs(missed), gap, 0)


def averaged_params(state: Any, params: Any) -> Any:
    """The weights to evaluate, in the containers and dtypes of `params`.

    They are those of `average_weights`, or of one of Optax's schedule-free optimizers, at any depth of `state`. A
    parameter that has no average, such as a frozen one, is returned as it is. With NNX, pass `optimizer.opt_state`.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    tx, params = ox.skip_spikes(optax.contrib.schedule_free_adamw(1e-3)), {"bias": jnp.ones(())}
    assert jnp.isclose(ox.averaged_params(tx.init(params), params)["bias"], 1)
    ```

    Args:
        state: An optimizer's state that holds an average.
        params: The live parameters.

    Returns:
        A tree like `params`.
    """
    require_state("averaged_params", state)
    leaves = Leaves.of(params)
    keepers = [own for own in all_states(unpack(state)) if description_of(own).reports.averages]
    if not keepers:
        raise ValueError("This state keeps no average of the weights. Build the optimizer as average_weights(tx).")
    averages: dict[str, jax.Array] = {}
    for keeper in reversed(keepers):  # so that the outermost average wins
        read: Any = description_of(keeper).reports.averages
        averages |= read(bare(keeper), leaves.arrays)
    shapes = {path: leaf.shape for path, leaf in leaves.arrays.items()}
    if strays := [path for path, average in averages.items() if shapes.get(path) != average.shape]:
        raise ValueError(f"params does not fit the average of {quote_paths(strays)}. Pass the tree that init took.")
    nodes = dict(leaves.nodes)
    for path, average in averages.items():
        # A copy stays valid after the state is donated to the next step.
        nodes[path] = rebox(nodes[path], jnp.array(on_device(average), leaves.arrays[path].dtype, copy=True))
    return jax.tree.unflatten(leaves.treedef, nodes.values())
