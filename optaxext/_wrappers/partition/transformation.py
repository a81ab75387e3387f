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
from optaxext._protocol.context import Factors
from optaxext._protocol.data_clock import DATA_CLOCKS, DataClockState, Span, add, as_weight, length_of, origin, tick
from optaxext._protocol.descriptions import all_states, description_of, has_stepped, outermost
from optaxext._protocol.extensions import as_inner, extension_of
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, value_at
from optaxext._protocol.notes import note
from optaxext._protocol.rate_sources import RateSource, remember_source
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import dense_gradients, init_inner, update_inner, zero_updates
from optaxext._tree.boxes import rebox_tree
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
from optaxext._wrappers.partition.plateau import init_plateau

# Pickles find `GroupState` and `PartitionState` in this module.
from optaxext._wrappers.partition.state import GroupExtension, GroupState, PartitionState, next_multiplier

Arrays = dict[str, jax.Array]

ALL_FROZEN = "Every parameter is frozen, so nothing will learn. Give some to a Group that has an optimizer."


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
        group_of = {path: name for name, paths in members.items() for path in paths}
        note("group", group_of)
        note("frozen", {path: True for path, name in group_of.items() if name not in trained})
        is_whole_model = leaves.arrays and all(leaf is not None for leaf in leaves.selectable.values())
        if is_whole_model and not any(members[name] for name in trained):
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
        grads = {name: {path: dense[path] for path in members[name]} for name in trained}
        clip: Factors = ()
        if clip_norm is not None:
            refuse_split("clip_norm", inputs.grads, inputs.params)
            norms = [_norm(group, grads[name], flags[name], states[name]) for name, group in trained.items()]
            clip = clip_factors(inputs, global_norm(norms), as_float(clip_norm))
        steps: Arrays = {}
        for name, group in trained.items():
            passed = {**extra, "active": nested_flags[name]} if name in nested_flags else extra
            clocks, old = _read_clocks(group, states[name], inputs, extra)
            step = functools.partial(_step_group, group, inputs, grads[name], old, passed, clip, clocks)
            own, states[name] = branch(flags[name], step, functools.partial(_rest, inputs, grads[name], old))
            steps |= own
        return steps, PartitionState({name: states.get(name) for name in state.groups})

    return transformation(init, update)


class _Clocks(NamedTuple):
    time: jax.Array  # at which the schedule is read
    window_factor: Scalar  # on the rate, from `window_power`


def _rate_at(group: Any, clock: jax.Array) -> jax.Array:
    return value_at(group.learning_rate, clock)


def _init_group(group: Group, params: Leaves, paths: list[str]) -> GroupState:
    count, epoch = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    time = as_float(0) if group.clock in DATA_CLOCKS else count
    rate = None if group.learning_rate is None else value_at(group.learning_rate, time)
    inner = init_inner(optimizer_at(group, rate), params, paths)
    plateau = None if group.plateau is None else init_plateau(group.plateau)
    has_power = is_traced(group.window_power) or group.window_power != 0
    if has_power and any(description_of(own).resuming.filled for own in all_states(inner)):
        raise ValueError(
            "window_power follows the window of an accumulate around the partition, but this group has one inside. "
            "Move it out: accumulate(partition(...), rule), or to the top level of a config."
        )
    if has_power or group.clock in DATA_CLOCKS:
        inner = GroupExtension(inner, DataClockState(origin(), origin()))
    return GroupState(count, epoch, as_float(1), plateau, jax.tree.map(jnp.copy, rate), as_float(1), inner)


def _read_clocks(
    group: Group, state: GroupState, inputs: Inputs, extra: Mapping[str, Any]
) -> tuple[_Clocks, GroupState]:
    """Reads the group's clocks, and returns its state once this update's data has passed, even if it is inactive."""
    time = state.epoch if group.clock == "epoch" else state.count
    inner, data = extension_of(state, GroupExtension)
    if data is None:
        return _Clocks(time, 1), state
    span = inputs.context.window.span if inputs.context.window else None
    if span is None:
        weight = extra.get("weight", 1)
        end = add(data.seen, length_of(as_weight(weight) != 0, weight))
        span = Span(data.seen, end, jnp.ones((), jnp.int32))
    middle, data = tick(data, span, "token" if group.clock == "token" else "batch")
    window_factor = as_float(span.size) ** as_float(group.window_power)
    clocks = _Clocks(middle if group.clock in DATA_CLOCKS else time, window_factor)
    return clocks, state._replace(inner=GroupExtension(inner, data))


def _step_group(
    group: Group,
    inputs: Inputs,
    grads: Arrays,
    state: GroupState,
    extra: Mapping[str, Any],
    clip: Factors,
    clocks: _Clocks,
) -> tuple[Arrays, GroupState]:
    old_inner, data = extension_of(state, GroupExtension)
    multiplier = next_multiplier(state) * clocks.window_factor
    rescale: Factors = ()
    if group.learning_rate is None:
        rate, optimizer, inner, rescale = None, optimizer_at(group, None), old_inner, (multiplier,)
    else:
        rate = value_at(group.learning_rate, clocks.time)
        # With x64 enabled, a float64 rate would promote float32 leaves.
        dtype = np.result_type(np.float32, *{statistics_dtype(inputs.subjects[path]) for path in grads})
        optimizer = optimizer_at(group, (rate * multiplier).astype(dtype))
        make_fresh = functools.partial(init_inner, optimizer, inputs.param_leaves or inputs.grad_leaves, grads)
        inner = cast_like(old_inner, _with_current_hyperparams(old_inner, make_fresh))
    factors = _weight_factors(group)
    updates, inner = update_inner(optimizer, inputs, grads, inner, extra, factors, clip=clip, rescale=rescale)
    before = state._replace(inner=None)
    after = before._replace(count=optax.safe_increment(state.count), learning_rate=rate, multiplier=multiplier)
    scalars = choose(has_stepped(old_inner, inner), after, before)
    return updates, scalars._replace(inner=as_inner(GroupExtension(inner, data)))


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


def _norm(group: Group, grads: Arrays, is_active: Any, state: GroupState) -> jax.Array:
    """A group's part of the global norm. One that can drop its own step keeps a NaN from the other groups."""
    norm = branch(is_active, lambda: global_norm(list(grads.values()), _weight_factors(group)), lambda: as_float(0))
    can_drop_steps = outermost(state.inner, lambda node: description_of(node).wrappers.did_step)
    return jnp.where(jnp.isfinite(norm), norm, 0) if can_drop_steps else norm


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
