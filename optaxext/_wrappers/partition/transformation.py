"""Named parameter groups, each with its own optimizer, rate and clock."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._math.control import as_flag, branch, choose
from optaxext._math.norms import global_norm
from optaxext._protocol.clocks import RateSource, remember_source
from optaxext._protocol.context import Factors
from optaxext._protocol.data_clock import DATA_CLOCKS, DataClockState, Span, add, as_weight, length_of, origin, tick
from optaxext._protocol.declarations import declare_groups
from optaxext._protocol.descriptions import all_states, describes, description_of, has_stepped, outermost, scalars_of
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, value_at
from optaxext._protocol.notes import note
from optaxext._protocol.optax_tools import on_set_rate
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import dense_gradients, init_inner, update_inner, zero_updates
from optaxext._tree.boxes import rebox, rebox_tree
from optaxext._tree.checks import check_positive, is_traced
from optaxext._tree.dtypes import Scalar, as_float, cast_like, statistics_dtype
from optaxext._tree.paths import Leaves, quote_paths
from optaxext._tree.sharding import refuse_split
from optaxext._tree.states import find, replace
from optaxext._wrappers.clip_globally import clip_factors
from optaxext._wrappers.partition.groups import (
    Group,
    assign,
    check_groups,
    optimizer_at,
    require_group,
    require_members,
)
from optaxext._wrappers.partition.plateau import PlateauState, init_plateau

Arrays = dict[str, jax.Array]

ALL_FROZEN = "Every parameter is frozen, so nothing will learn. Give some to a Group that has an optimizer."

_settable: Any = on_set_rate(lambda state, rate: _at_rate(state, rate))
_described: Any = describes(
    "GroupState",
    inner=("inner",),
    rate="learning_rate",
    rate_factor=lambda state: jnp.where(state.count == 0, _next_multiplier(state), state.multiplier),
    optional=True,
    first={"rate_scale": 1, "multiplier": 1, "*": 0},
    clocks=("count",),
    restart=("count", "epoch"),
)


@_settable
@_described
class GroupState(NamedTuple):
    """`learning_rate` and `multiplier` are those of the latest update; the rate is None for a ready optimizer."""

    count: jax.Array  # type: ignore[assignment]
    epoch: jax.Array
    rate_scale: jax.Array
    plateau: PlateauState | None
    learning_rate: jax.Array | None  # before the multiplier
    multiplier: jax.Array
    inner: Any


@_settable
@_described
class ClockedGroupState(NamedTuple):
    """That of a group that follows the data, by its clock or its `window_power`."""

    count: jax.Array  # type: ignore[assignment]
    epoch: jax.Array
    rate_scale: jax.Array
    plateau: PlateauState | None
    learning_rate: jax.Array | None
    multiplier: jax.Array
    inner: Any
    data: DataClockState


@describes(groups="groups", readings={"clip/count": jnp.int32})
class PartitionState(NamedTuple):
    """A frozen group's state is None."""

    groups: dict[str, GroupState | None]


@accepting_filters
def partition(
    groups: Mapping[str, Group], *, labels: Any = None, clip_norm: Scalar | None = None
) -> optax.GradientTransformationExtraArgs:
    """Trains each group of parameters with its own optimizer. The first group whose selector matches takes a leaf.

    `update` takes `active={name: flag}`. A group whose flag is false does no work, and neither its parameters, its
    moments nor its schedule move. Flags may be traced; groups that are not named are active.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    params = {"embed": {"embedding": jnp.ones((256, 128))}, "head": {"kernel": jnp.ones((128, 256))}}
    tx = ox.partition({
        "embed": ox.Group(optax.adam, "**/embedding", learning_rate=1e-3),
        "body": ox.Group(ox.adafactor, learning_rate=1e-2),
    })
    updates, state = tx.update(params, tx.init(params), params, active={"embed": False})
    ```

    Args:
        groups: The groups by name.
        labels: In place of selectors: a tree of group names, matched by path, or a function of the parameters that
            returns one.
        clip_norm: The largest global norm of the gradients of the groups that step.

    Returns:
        One transformation for the whole tree.
    """
    check_groups(groups, labels)
    if clip_norm is not None:
        check_positive("clip_norm", clip_norm, hint="Pass None to turn clipping off.")
    groups = dict(groups)
    trained = {name: group for name, group in groups.items() if group.optimizer is not None}

    def init(leaves: Leaves) -> PartitionState:
        require_members(groups, labels, leaves)
        members = assign(groups, labels, leaves)
        declare_groups(members, trained)
        note("group", {path: name for name, paths in members.items() for path in paths})
        note("frozen", {path: True for name, paths in members.items() if name not in trained for path in paths})
        is_whole = leaves.arrays and all(leaf is not None for leaf in leaves.selectable.values())
        if is_whole and not any(members[name] for name in trained):
            warnings.warn(ALL_FROZEN, stacklevel=3)
        states = {name: _init_group(group, leaves, members[name]) for name, group in trained.items()}
        for name, group in trained.items():
            if clock := {"step": "count", "epoch": "epoch"}.get(group.clock):
                remember_source(states[name], RateSource(group, _rate_at, clock), name)
        return PartitionState({name: states.get(name) for name in groups})

    def update(
        inputs: Inputs, state: PartitionState, /, *, active: Mapping[str, Any] | None = None, **extra: Any
    ) -> tuple[Arrays, PartitionState]:
        states = _trained_states(state, trained)
        flags, nested_flags = _read_active({} if active is None else active, state)
        members, dense = assign(groups, labels, inputs.stored), dense_gradients(inputs)
        if active is not None:
            declare_groups(members, trained)
        grads = {name: {path: dense[path] for path in members[name]} for name in trained}
        factors = {name: _weight_factors(group) for name, group in trained.items()}
        clip: Factors = ()
        if clip_norm is not None:
            refuse_split("clip_norm", inputs.grads, inputs.params)
            norm = global_norm([_norm(grads[name], factors[name], flags[name], states[name]) for name in trained])
            clip = clip_factors(inputs, norm, as_float(clip_norm))
        steps: Arrays = {}
        for name, group in trained.items():
            passed = {**extra, "active": nested_flags[name]} if name in nested_flags else extra
            time, boost, old = _read_clocks(group, states[name], inputs, extra)
            step = functools.partial(
                _step_group, group, inputs, grads[name], factors[name], clip, old, passed, time, boost
            )
            own, states[name] = branch(flags[name], step, functools.partial(_rest, inputs, grads[name], old))
            steps |= own
        return steps, PartitionState({name: states.get(name) for name in state.groups})

    return transformation(init, update)


def _rate_at(group: Any, clock: jax.Array) -> jax.Array:
    return value_at(group.learning_rate, clock)


def _next_multiplier(state: GroupState) -> jax.Array:
    """What the group's next update multiplies its rate by."""
    return state.rate_scale * (1 if state.plateau is None else state.plateau.scale)


def _at_rate(state: GroupState, rate: Scalar) -> GroupState:
    """After `optax.tree.set`. A factory's rate is reached through the multiplier; a ready optimizer may inject one."""
    own = scalars_of(state)
    if own.learning_rate is None:
        has_rate = optax.tree.get_all_with_path(state.inner, "learning_rate")
        return state._replace(inner=optax.tree.set(state.inner, learning_rate=rate)) if has_rate else state
    unscaled = own.learning_rate * _next_multiplier(own._replace(rate_scale=1))
    rate_scale = jnp.where(unscaled > 0, jnp.asarray(rate, unscaled.dtype) / unscaled, own.rate_scale)
    return state._replace(rate_scale=rebox(state.rate_scale, rate_scale))


def _init_group(group: Group, params: Leaves, paths: list[str]) -> Any:
    count, epoch = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    time = as_float(0) if group.clock in DATA_CLOCKS else count
    rate = None if group.learning_rate is None else value_at(group.learning_rate, time)
    inner = init_inner(optimizer_at(group, rate), params, paths)
    plateau = None if group.plateau is None else init_plateau(group.plateau)
    state = GroupState(count, epoch, as_float(1), plateau, jax.tree.map(jnp.copy, rate), as_float(1), inner)
    has_power = is_traced(group.window_power) or group.window_power != 0
    if has_power and any(description_of(own).resuming.filled for own in all_states(inner)):
        raise ValueError(
            "window_power follows the window of an accumulate around the partition, but this group has one inside. "
            "Move it out: accumulate(partition(...), rule), or to the top level of a config."
        )
    if has_power or group.clock in DATA_CLOCKS:
        return ClockedGroupState(*state, DataClockState(origin(), origin()))
    return state


def _read_clocks(group: Group, state: Any, inputs: Inputs, extra: Mapping[str, Any]) -> tuple[jax.Array, Any, Any]:
    """When the schedule is read, the window's factor on the rate, and the state once this update's data has passed."""
    time = state.epoch if group.clock == "epoch" else state.count
    if not isinstance(state, ClockedGroupState):
        return time, 1, state
    span = inputs.context.window.span if inputs.context.window else None
    if span is None:
        weight, start = extra.get("weight", 1), state.data.seen
        span = Span(start, add(start, length_of(as_weight(weight) != 0, weight)), jnp.ones((), jnp.int32))
    middle, data = tick(state.data, span, "token" if group.clock == "token" else "batch")
    boost = as_float(span.size) ** as_float(group.window_power)
    return middle if group.clock in DATA_CLOCKS else time, boost, state._replace(data=data)


def _step_group(
    group: Group,
    inputs: Inputs,
    grads: Arrays,
    factors: Factors,
    clip: Factors,
    state: GroupState,
    extra: Mapping[str, Any],
    time: jax.Array,
    boost: Scalar,
) -> tuple[Arrays, GroupState]:
    own = state._replace(inner=None)
    multiplier = _next_multiplier(own) * boost
    if group.learning_rate is None:
        rate = None
        updates, inner = update_inner(
            optimizer_at(group, None), inputs, grads, state.inner, extra, factors, clip=clip, rescale=(multiplier,)
        )
    else:
        rate = value_at(group.learning_rate, time)
        # With x64 enabled, a float64 rate would promote float32 leaves.
        dtype = np.result_type(np.float32, *{statistics_dtype(inputs.subjects[path]) for path in grads})
        optimizer = optimizer_at(group, (rate * multiplier).astype(dtype))
        inner = _with_current_hyperparams(
            state.inner, lambda: init_inner(optimizer, inputs.param_leaves or inputs.grad_leaves, grads)
        )
        updates, inner = update_inner(
            optimizer, inputs, grads, cast_like(state.inner, inner), extra, factors, clip=clip
        )
    moved = own._replace(count=optax.safe_increment(own.count), learning_rate=rate, multiplier=multiplier)
    return updates, choose(has_stepped(state.inner, inner), moved, own)._replace(inner=inner)


def _with_current_hyperparams(state: Any, make_fresh: Callable[[], Any]) -> Any:
    """`optax.inject_hyperparams` reads its rate from its state, where a factory's new rate has to be put."""
    kind = optax.InjectStatefulHyperparamsState
    if not find(state, kind):
        return state
    fresh = iter(find(make_fresh(), kind))
    return replace(
        state, kind, lambda old: old._replace(hyperparams=rebox_tree(old.hyperparams, next(fresh).hyperparams))
    )


def _rest(inputs: Inputs, grads: Arrays, state: GroupState) -> tuple[Arrays, GroupState]:
    return zero_updates(inputs, grads), state


def _weight_factors(group: Group) -> Factors:
    return (as_float(group.grad_weight),) if is_traced(group.grad_weight) or group.grad_weight != 1 else ()


def _norm(grads: Arrays, factors: Factors, is_active: Any, state: GroupState) -> jax.Array:
    """A group's share of the global norm. One with a gate of its own keeps a NaN from the other groups."""
    norm = branch(is_active, lambda: global_norm(list(grads.values()), factors), lambda: as_float(0))
    is_gated = outermost(state.inner, lambda node: description_of(node).wrappers.gate)
    return jnp.where(jnp.isfinite(norm), norm, 0) if is_gated else norm


def _read_active(active: Mapping[str, Any], state: PartitionState) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Each group's flag, and those written "outer/inner" for a partition inside a group."""
    if not isinstance(active, Mapping):
        raise ValueError(f'active must map group names to flags, got {active!r}. Pass, say, {{"critic": False}}.')
    flags: dict[str, Any] = dict.fromkeys(state.groups, True)
    nested: dict[str, dict[str, Any]] = {}
    for name, flag in active.items():
        outer, _, inner = str(name).partition("/")
        if name not in flags and inner and find(state.groups.get(outer), PartitionState):
            nested.setdefault(outer, {})[inner] = flag
        else:
            require_group("active", name, state.groups)
            flags[name] = as_flag(f'active["{name}"]', flag)
    return flags, nested


def _trained_states(state: PartitionState, trained: Mapping[str, Group]) -> dict[str, GroupState]:
    states = {name: own for name, own in state.groups.items() if own is not None}
    if states.keys() != trained.keys():
        raise ValueError(
            f"This partition trains {quote_paths(trained)}, but its state is that of {quote_paths(states)}. "
            'Call init again, or restore the old state into the new with a Checkpointer and missing="init".'
        )
    return states
