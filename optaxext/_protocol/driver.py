"""Turns a `LeafRule` into a transformation: it walks the tree, splits leaves into parts, and keeps their slots."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._math.blocks import block_corners
from optaxext._math.reads import Gradient
from optaxext._protocol.annotations import Event, annotate, annotating
from optaxext._protocol.clocks import RestartedRate, rate_of
from optaxext._protocol.descriptions import description_of, is_optaxext_state
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.notes import note
from optaxext._protocol.own_rounding import is_left_to_later, rescaled, rounded, weight_key
from optaxext._protocol.pacing import Pacer
from optaxext._protocol.rate_sources import RateSource, remember_source
from optaxext._protocol.rule import DECAY_MASK, MATRICES, Leaf, LeafRule, Slots, Stepped, StoredArray
from optaxext._protocol.transformation import transformation
from optaxext._tree.axes import (
    Parts,
    check_axes,
    layout_of,
    parts_of,
    require_rules_match,
    role_of,
    rule_for,
)
from optaxext._tree.boxes import box_like, rebox, unbox
from optaxext._tree.dtypes import is_half, statistics_dtype
from optaxext._tree.masks import check_mask, mask_flags, require_mask_fits, spread_flags
from optaxext._tree.parts import join, part_shapes, split
from optaxext._tree.paths import Leaves, quote_paths
from optaxext._tree.sharding import refuse_split, zeros_for

Selected = Mapping[str, Mapping[str, Any]]  # for each of a rule's masks, the flags of the paths that it selects


class _Parameter(NamedTuple):
    parts: Parts | None
    leaves: dict[str, Leaf]  # itself or its parts, by their keys in the state


@accepting_filters
def from_rule(rule: LeafRule) -> optax.GradientTransformationExtraArgs:
    """The transformation that applies `rule` to every trainable leaf."""
    check_axes(rule.axes)
    for name, mask in rule.masks.items():
        check_mask(name, mask)
    return transformation(functools.partial(_init, rule), functools.partial(_update_since_restart, rule))


def _init(rule: LeafRule, params: Leaves) -> Any:
    require_rules_match(rule.axes, params.selectable)
    for name, mask in rule.masks.items():
        require_mask_fits(name, mask, params)
    slots: dict[str, Slots] = collections.defaultdict(dict)
    notes: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    selected = _selected(rule, params)
    for path, param in params.arrays.items():
        parameter = _parameter(rule, params, path, selected, None)
        for topic, value in _notes(rule, path, param, parameter).items():
            notes[topic][path] = value
        for (key, leaf), part in zip(parameter.leaves.items(), split(param, parameter.parts), strict=True):
            if 0 in leaf.shape:
                continue
            for name, slot in rule.slots(leaf).items():
                zeros = _zeros(rebox(params.nodes[path], part), slot, slot.dtype or statistics_dtype(leaf))
                slots[name][key] = jax.tree.map(slot.first, zeros)
    for topic, values in notes.items():
        note(topic, values)
    count = jnp.zeros((), jnp.int32)
    state = _assemble(rule.state, slots, count, rule.scalars(count))
    remember_source(state, RateSource(rule, _rate_at))
    return state


def _notes(rule: LeafRule, path: str, param: jax.Array, parameter: _Parameter) -> dict[str, Any]:
    """What `init` notes about one parameter, by topic."""
    leaves = list(parameter.leaves.values())
    notes = dict(rule.notes(leaves[0]))
    if "layout" in notes:
        notes["axes"] = rule_for(rule.axes, path, param)
        notes[MATRICES] = rule.masks.get(MATRICES)
        if parameter.parts:
            notes["split"] = parameter.parts
            notes["parts"] = [(leaf.shape, leaf.layout) for leaf in leaves]
    return notes


def _rate_at(rule: LeafRule, count: jax.Array) -> Any:
    return getattr(rule.scalars(count), str(description_of(rule.state).rate))


def _update_since_restart(rule: LeafRule, inputs: Inputs, state: Any, /, **_: Any) -> tuple[Slots, Any]:
    """After `restart_schedules`, the rate and the weight decay are read at the steps taken since."""
    restart = rate_of(state)
    if not isinstance(restart, RestartedRate):
        return _update(rule, inputs, state)
    field = str(description_of(state).rate)

    def scalars(count: jax.Array) -> Any:
        since = rule.scalars(count - restart.restarted_at)._asdict()
        restarted = {name: since[name] for name in (field, "weight_decay") if name in since}
        return rule.scalars(count)._replace(**restarted)

    plain = state._replace(**{field: restart.latest_rate})
    updates, new = _update(dataclasses.replace(rule, scalars=scalars), inputs, plain)
    return updates, new._replace(**{field: restart._replace(latest_rate=getattr(new, field))})


def _update(rule: LeafRule, inputs: Inputs, state: Any) -> tuple[Slots, Any]:
    if rule.needs_params:
        inputs.require_params(rule.name)
    fields = _fields(state)
    count = fields.get("count")
    slots = {name: dict(field) for name, field in fields.items() if isinstance(field, Mapping)}
    selected = _selected(rule, inputs.stored)
    paths = [path for path, grad in inputs.grads.items() if grad.size]
    parameters = {path: _parameter(rule, inputs.stored, path, selected, slots) for path in paths}
    _check_fit(rule, inputs, parameters, slots)

    stepper = _Stepper(rule, inputs, slots, count, selected.get(DECAY_MASK))
    updates = {path: stepper.step(path, parameter) for path, parameter in parameters.items()}
    if not fields:
        return updates, state
    new_count = None if count is None else rule.next_count(count)
    return updates, _assemble(rule.state, slots, new_count, stepper.scalars)


def _check_fit(
    rule: LeafRule, inputs: Inputs, parameters: Mapping[str, _Parameter], slots: Mapping[str, Slots]
) -> None:
    """Refuses a shard of a leaf that the rule needs whole, and a state that was made for other parameters."""
    needed_whole = {}
    shapes: dict[str, dict[str, tuple[int, ...]]] = collections.defaultdict(dict)
    for path, parameter in parameters.items():
        for key, leaf in parameter.leaves.items():
            if rule.needs_whole(leaf):
                needed_whole[path] = inputs.grads[path]
            for name, slot in rule.slots(leaf).items():
                shapes[name][key] = _shape(leaf, slot)
    refuse_split(rule.name, needed_whole, inputs.params)
    for name, expected in shapes.items():
        check_state_shapes(rule.name, expected, slots.get(name, {}))


class _Stepper:
    """What the parameters share in one update. `step` writes their new slots into `slots`."""

    def __init__(
        self, rule: LeafRule, inputs: Inputs, slots: dict[str, Slots], count: Any, decay_flags: Mapping[str, Any] | None
    ) -> None:
        self.rule, self.slots, self.decay_flags = rule, slots, decay_flags
        self.scalars = rule.scalars(count)
        self.params = inputs.params or {}
        self.pacer = Pacer()
        self.grads, self.factors = inputs.unscaled(inputs.grads)
        # A group's multiplier must precede any rounding: on the input of a link, and on the output of an optimizer.
        self.rescale = inputs.context.rescale
        if not description_of(rule.state).wrappers.may_round:
            self.factors, self.rescale = (*self.factors, *self.rescale), ()
        self.to_round = _paths_to_round(rule, inputs)
        inputs.is_rounded.update(dict.fromkeys(self.to_round, True))
        self.noise_key: Any = weight_key(count) if self.to_round else None

    def step(self, path: str, parameter: _Parameter) -> jax.Array:
        """The update of one parameter, joined from those of its parts."""
        parts, leaves = parameter
        grad, param = self.grads[path], self.params.get(path)
        decay = self._weight_decay(path, next(iter(leaves.values())))
        if parts:  # XLA:CPU stores the parts, so such leaves step a few at a time
            grad, param = self.pacer.held_back(grad, param)
        updates = []
        pieces = zip(leaves.items(), split(grad, parts), split(param, parts), split(decay, parts), strict=True)
        for (key, leaf), own_grad, own_param, own_decay in pieces:
            update, new_slots = self._step_leaf(key, leaf, own_grad, own_param, own_decay)
            if path in self.to_round:
                unrounded = Gradient(update, self.rescale)
                updates.append(rounded(unrounded, own_param, self.noise_key, leaf.dtype, leaf.layout.stack))
            else:
                updates.append(rescaled(update, self.rescale))
        if parts and new_slots:
            self.pacer.results.append(min(new_slots.values(), key=jnp.size))
        return join(updates, parts, self.grads[path])

    def _step_leaf(self, key: str, leaf: Leaf, grad: jax.Array, param: Any, decay: Any) -> Stepped:
        needed = self.rule.slots(leaf)
        scalars = self.rule.for_path(self.scalars, key, leaf)
        if self.decay_flags is not None:
            scalars = scalars._replace(weight_decay=decay)
        awaited = [name for name, slot in needed.items() if slot.is_awaited]
        factors = (*self.factors, *self.pacer.factors(grad)) if awaited else self.factors
        old = {name: self.slots[name][key] for name in needed}
        update, new = _run_rule(self.rule, Gradient(grad, factors), param, old, leaf, scalars)
        self.pacer.results += [new[name] for name in awaited]
        for name in needed:
            self.slots[name][key] = new[name]
        return update, new

    def _weight_decay(self, path: str, leaf: Leaf) -> jax.Array | None:
        """None for a parameter that does not decay, and an array for one of which only some layers do."""
        flags = None if self.decay_flags is None else self.decay_flags.get(path)
        if flags is None or self.scalars.weight_decay is None:
            return None
        if flags is True:
            return self.scalars.weight_decay
        flags = spread_flags(DECAY_MASK, path, flags, self.grads[path].shape, leaf.layout.stack)
        return jnp.where(flags, self.scalars.weight_decay, 0)


def _run_rule(rule: LeafRule, grad: Gradient, param: Any, slots: Slots, leaf: Leaf, scalars: Any) -> Stepped:
    """Calls `rule.step`, and labels what it does. A user's rule gets no labels, and is judged by its arithmetic."""
    if rule.notes_its_decay:
        param = annotate(param, Event.READ_BY_RULE)
    with annotating(False):  # so that one trace of the rule serves with labels and without
        update, new = _jitted(rule.step)(grad, param, slots, leaf, scalars)
    description = description_of(rule.state)
    if description.wrappers.rounds:
        update = annotate(update, Event.ROUNDED_BY_LINK, grad.array)
    elif description.reports.ramps:
        update = annotate(update, Event.RAMPED)
    elif description.rate is not None and rule.notes_its_decay:  # all our optimizers normalise, some with no moments
        update = annotate(update, Event.NORMALISED, grad.array)
    return update, new


def _paths_to_round(rule: LeafRule, inputs: Inputs) -> set[str]:
    if not rule.rounds:
        return set()
    paths = [path for path in inputs.grads if is_half(inputs.stored.arrays[path]) and not is_left_to_later(path)]
    if paths and inputs.params is None:
        raise ValueError(
            f"{rule.name} needs the parameters to round {quote_paths(paths)}, or small updates would be lost. "
            "Call update(grads, state, params). If only the gradients are in half precision, rounding=None does too."
        )
    return set() if inputs.context.hand_over_rounding(paths) else set(paths)


@functools.lru_cache(maxsize=256)
def _jitted(step: Callable[..., Stepped]) -> Callable[..., Stepped]:
    """Leaves of one kind are then traced and lowered once. XLA inlines the call."""
    return jax.jit(step, static_argnums=3)


def _selected(rule: LeafRule, params: Leaves) -> dict[str, dict[str, Any]]:
    return {name: mask_flags(name, mask, params) for name, mask in rule.masks.items()}


def _parameter(
    rule: LeafRule, params: Leaves, path: str, selected: Selected, slots: Mapping[str, Slots] | None
) -> _Parameter:
    """Describes one parameter to the rule. In an update, its `slots` tell whether `init` factored it."""
    param = params.arrays[path]
    axes = rule_for(rule.axes, path, param)
    parts = parts_of(axes, path, param)
    masks = frozenset(name for name, paths in selected.items() if path in paths)
    is_vector = role_of(rule.axes, path, param) == "vector"
    leaves = {}
    for key, shape in part_shapes(path, param.shape, parts).items():
        if key != path and key in params.arrays:
            raise ValueError(f'A part of "{path}" would share its state with the leaf "{key}". Rename that leaf.')
        was_factored = None
        if slots is not None:
            was_factored = any(key in field and field[key].ndim < len(shape) for field in slots.values())
        layout = layout_of(
            axes,
            path,
            jax.ShapeDtypeStruct(shape, param.dtype),
            was_factored=was_factored,
            as_matrix=MATRICES in masks,
            factors_small=rule.factors_small,
        )
        leaves[key] = Leaf(shape, jnp.dtype(param.dtype), layout, masks, is_vector)
    return _Parameter(parts, leaves)


def _zeros(param: Any, slot: StoredArray, dtype: Any) -> Any:
    if slot.block is None:
        return zeros_for(param, dtype, slot.axes)
    # Not a reduction, which XLA would compute while it compiles, one entry at a time.
    zeros = block_corners(unbox(zeros_for(param, jnp.int8)), slot.block).astype(dtype)
    # An axis of blocks may be too short for its devices, so it takes the Flax metadata of no axis.
    return box_like(param, zeros, [axis if length == 1 else zeros.ndim for axis, length in enumerate(slot.block)])


def _shape(leaf: Leaf, slot: StoredArray) -> tuple[int, ...]:
    if slot.block is not None:
        return tuple(size // length for size, length in zip(leaf.shape, slot.block, strict=True))
    return leaf.shape if slot.axes is None else tuple(leaf.shape[axis] for axis in slot.axes)


def _fields(state: Any) -> dict[str, Any]:
    """The fields of a state and of the states nested in it, in one flat dict."""
    fields: dict[str, Any] = {}
    if is_optaxext_state(state):
        for name, value in state._asdict().items():
            fields |= _fields(value) if is_optaxext_state(value) else {name: value}
    return fields


def _assemble(kind: Any, slots: Mapping[str, Slots], count: Any, scalars: Any) -> Any:
    """The inverse of `_fields`. A field that is neither a slot nor the count records the scalar of its name."""

    def field(name: str) -> Any:
        nested = kind.__annotations__[name]
        if not description_of(nested).foreign:
            return _assemble(nested, slots, count, scalars)
        if name in description_of(kind).mirrors:
            return slots.get(name, {})
        return count if name == "count" else jnp.copy(getattr(scalars, name))

    return kind._make(map(field, kind._fields))
