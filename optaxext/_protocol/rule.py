"""A leaf rule is the maths of one array. One driver walks the tree for every rule."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._math.blocks import BlockShape, block_corners
from optaxext._math.reads import Gradient
from optaxext._protocol.clocks import RateSource, RestartedRate, rate_of, remember_source
from optaxext._protocol.descriptions import description_of, is_ours
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.notes import RESCALE_SCOPE, STEP_SCOPE, note
from optaxext._protocol.own_rounding import handed_to_wrapper, is_left_to_later, rounded, weight_key
from optaxext._protocol.pacing import Pacer
from optaxext._protocol.transformation import transformation
from optaxext._tree.axes import (
    DEFAULT_AXES,
    AxesRules,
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
from optaxext._tree.layout import Layout
from optaxext._tree.masks import check_mask, mask_flags, require_mask_fits, spread_flags
from optaxext._tree.parts import join, part_shapes, split
from optaxext._tree.paths import Leaves, quote_paths
from optaxext._tree.sharding import refuse_split, zeros_for

Slots = dict[str, jax.Array]
Stepped = tuple[jax.Array, Slots]

# Two masks that the driver acts on. One sets the scalar `weight_decay` to None for the leaves that it does not select,
# and multiplies it by an array of flags. The leaves of the other get rows and columns, whatever their size.
DECAY_MASK, MATRICES = "weight_decay_mask", "matrices"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What a rule knows of a parameter, or of one of its `Axes.parts`. Leaves that agree in all of it are traced once.

    ```python
    from optaxext import extend

    def slots(leaf: extend.Leaf):
        return {"momentum": extend.Slot(dtype="int8" if leaf.is_matrix else None)}
    ```

    Attributes:
        shape: Its shape.
        dtype: As it is stored, whatever a wrapper hands over.
        layout: The roles of its axes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    layout: Layout
    _masks: frozenset[str]  # those of the rule's masks that select it
    _is_vector: bool = False  # the model uses it as one, whatever its shape

    @property
    def is_matrix(self) -> bool:
        """Whether the optimizer's `matrices` selects it, and it has rows and columns."""
        return MATRICES in self._masks and self.layout.factored


def is_decayed(leaf: Leaf) -> bool:
    return DECAY_MASK in leaf._masks


def smaller_side(leaf: Leaf) -> int:
    """The number of a layer's entries over the length of its longest axis: 1 for a vector."""
    sizes = sorted(leaf.shape[axis] for axis in leaf.layout.within_layer)
    return 1 if leaf._is_vector else math.prod(sizes[:-1])


class _Parameter(NamedTuple):
    parts: Parts | None
    leaves: dict[str, Leaf]  # itself or its parts, by their keys in the state


class StoredArray(NamedTuple):
    """One array of a leaf's state. It is sharded as the axes that it keeps are."""

    axes: tuple[int, ...] | None = None  # None keeps all
    dtype: Any = None  # None is that of the leaf's statistics
    first: Callable[[jax.Array], jax.Array] = lambda zeros: zeros
    block: BlockShape | None = None  # keeps one value for each block of this shape, in place of `axes`
    is_awaited: bool = False  # it is small and comes after full-size temporaries, so later leaves wait for it


@dataclasses.dataclass(frozen=True)
class LeafRule:
    """An optimizer or a link that treats each leaf on its own.

    Attributes:
        name: For errors.
        step: `(grad, param, slots, leaf, scalars) -> (update, slots)`, a function of its arguments alone. `grad` is a
            `Gradient`, which may carry a clip's factor. It must keep the slices along `leaf.layout.stack` apart, so
            that `train_step` can step one at a time.
        scalars: From the count, what all leaves share in one step.
        state: A described NamedTuple, which may hold others. Its `mirrors` hold the slots of that name by path, its
            `count` counts steps, and any other field records the scalar of that name.
        slots: What a leaf needs.
        masks: By the name of their argument: selectors or trees of booleans. None selects every leaf.
        needs_params: Without it, `param` may be None.
        needs_whole: Whether the step of this leaf would be wrong for one shard of it.
        for_path: The scalars of one leaf, where they depend on its path.
        notes: What `describe` is told about a leaf, by topic.
        notes_its_decay: If not, `describe` follows the parameter through `step` to see whether it decays.
        rounds: Whether the driver rounds the updates of half-precision leaves, with noise from the state's count.
        factors_small: Whether a matrix of any size has rows and columns, unless the user gave a `min_size`.
    """

    name: str
    step: Callable[..., Stepped]
    scalars: Callable[[Any], Any]
    state: Any = optax.EmptyState
    slots: Callable[[Leaf], Mapping[str, StoredArray]] = lambda leaf: {}
    axes: AxesRules = DEFAULT_AXES
    masks: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    needs_params: bool = False
    needs_whole: Callable[[Leaf], bool] = lambda leaf: True
    for_path: Callable[[Any, str, Leaf], Any] = lambda scalars, path, leaf: scalars
    next_count: Callable[[jax.Array], jax.Array] = optax.safe_increment
    notes: Callable[[Leaf], Mapping[str, Any]] = lambda leaf: {}
    notes_its_decay: bool = True
    rounds: bool = False
    factors_small: bool = False


@accepting_filters
def from_rule(rule: LeafRule) -> optax.GradientTransformationExtraArgs:
    """The transformation that applies `rule` to every trainable leaf."""
    check_axes(rule.axes)
    for name, mask in rule.masks.items():
        check_mask(name, mask)
    return transformation(functools.partial(_init, rule), functools.partial(_update_since_restart, rule))


def _update_since_restart(rule: LeafRule, inputs: Inputs, state: Any, /, **_: Any) -> tuple[Slots, Any]:
    """After `restart_schedules`, the rate and the weight decay are read at the steps taken since."""
    if not isinstance(restart := rate_of(state), RestartedRate):
        return _update(rule, inputs, state)
    field = str(description_of(state).rate)

    def scalars(count: jax.Array) -> Any:
        since = rule.scalars(count - restart.restarted_at)._asdict()
        return rule.scalars(count)._replace(**{name: since[name] for name in (field, "weight_decay") if name in since})

    plain = state._replace(**{field: restart.latest_rate})
    updates, new = _update(dataclasses.replace(rule, scalars=scalars), inputs, plain)
    return updates, new._replace(**{field: restart._replace(latest_rate=getattr(new, field))})


def _rate_at(rule: LeafRule, count: jax.Array) -> Any:
    return getattr(rule.scalars(count), str(description_of(rule.state).rate))


def _init(rule: LeafRule, params: Leaves) -> Any:
    require_rules_match(rule.axes, params.selectable)
    for name, mask in rule.masks.items():
        require_mask_fits(name, mask, params)
    slots: dict[str, Slots] = {}
    notes: dict[str, dict[str, Any]] = {}
    for path, (parts, leaves) in _parameters(rule, params, _selected(rule, params), None).items():
        told = [rule.notes(leaf) for leaf in leaves.values()]
        for topic, value in told[0].items():
            notes.setdefault(topic, {})[path] = value
        if "layout" in told[0]:
            notes.setdefault("axes", {})[path] = rule_for(rule.axes, path, params.arrays[path])
            notes.setdefault(MATRICES, {})[path] = rule.masks.get(MATRICES)
            if parts:
                notes.setdefault("split", {})[path] = parts
                notes.setdefault("parts", {})[path] = [(leaf.shape, leaf.layout) for leaf in leaves.values()]
        for (key, leaf), array in zip(leaves.items(), split(params.arrays[path], parts), strict=True):
            for name, slot in rule.slots(leaf).items() if 0 not in leaf.shape else ():
                zeros = _zeros(rebox(params.nodes[path], array), slot, slot.dtype or statistics_dtype(leaf))
                slots.setdefault(name, {})[key] = jax.tree.map(slot.first, zeros)
    for topic, values in notes.items():
        note(topic, values)
    count = jnp.zeros((), jnp.int32)
    state = _assemble(rule.state, slots, count, rule.scalars(count))
    remember_source(state, RateSource(rule, _rate_at))
    return state


def _update(rule: LeafRule, inputs: Inputs, state: Any, /, **_: Any) -> tuple[Slots, Any]:
    params = inputs.require_params(rule.name) if rule.needs_params else inputs.params or {}
    fields = _fields(state)
    slots = {name: dict(field) for name, field in fields.items() if isinstance(field, Mapping)}
    selected = _selected(rule, inputs.stored)
    parameters = _parameters(rule, inputs.stored, selected, slots)
    parameters = {path: parameters[path] for path, grad in inputs.grads.items() if grad.size}
    leaves = {key: leaf for own in parameters.values() for key, leaf in own.leaves.items()}
    whole = {
        path: inputs.grads[path] for path, own in parameters.items() if any(map(rule.needs_whole, own.leaves.values()))
    }
    refuse_split(rule.name, whole, inputs.params)
    needed = {path: rule.slots(leaf) for path, leaf in leaves.items()}
    for name in dict.fromkeys(name for own in needed.values() for name in own):
        shapes = {path: _shape(leaves[path], own[name]) for path, own in needed.items() if name in own}
        check_state_shapes(rule.name, shapes, slots.get(name, {}))
    count = fields.get("count")
    scalars, step, updates, pacer = rule.scalars(count), _jitted(rule.step), {}, Pacer()
    grads, factors = inputs.unscaled(inputs.grads)
    # A group's multiplier must come before any rounding: on the input of a link, and on the output of an optimizer.
    is_optimizer = description_of(rule.state).wrappers.may_round
    rescale = inputs.context.rescale if is_optimizer else ()
    factors += () if is_optimizer else inputs.context.rescale
    to_round = _paths_to_round(rule, inputs)
    inputs.is_rounded.update(dict.fromkeys(to_round, True))
    noise_key = weight_key(fields["count"]) if to_round else None
    for path, (parts, own_leaves) in parameters.items():
        decay, steps = None, []
        if DECAY_MASK in selected:
            stack = next(iter(own_leaves.values())).layout.stack
            decay = _masked(scalars.weight_decay, selected[DECAY_MASK].get(path), path, grads[path].shape, stack)
        # XLA:CPU stores the parts, so fused leaves are paced.
        arrays = pacer.held_back(grads[path], params.get(path)) if parts else (grads[path], params.get(path))
        pieces = (split(array, parts) for array in (*arrays, decay))
        for (key, leaf), grad, param, own_decay in zip(own_leaves.items(), *pieces, strict=True):
            old, own = {name: slots[name][key] for name in needed[key]}, rule.for_path(scalars, key, leaf)
            own = own._replace(weight_decay=own_decay) if DECAY_MASK in selected else own
            awaited = [name for name, slot in needed[key].items() if slot.is_awaited]
            paced = Gradient(grad, (*factors, *pacer.factors(grad)) if awaited else factors)
            with jax.named_scope(STEP_SCOPE if rule.notes_its_decay else "rule"):
                update, new = step(paced, param, old, leaf, own)
            if noise_key is not None and path in to_round:
                update = rounded(Gradient(update, rescale), param, noise_key, leaf.dtype, leaf.layout.stack)
            elif rescale:
                with jax.named_scope(RESCALE_SCOPE):
                    update = Gradient(update, rescale).value
            steps.append(update)
            pacer.results += [new[name] for name in awaited]
            for name in old:
                slots[name][key] = new[name]
        pacer.results += sorted(new.values(), key=jnp.size)[:1] if parts else ()
        updates[path] = join(steps, parts, grads[path])
    if not fields:
        return updates, state
    return updates, _assemble(rule.state, slots, None if count is None else rule.next_count(count), scalars)


def _paths_to_round(rule: LeafRule, inputs: Inputs) -> set[str]:
    if not rule.rounds:
        return set()
    paths = [path for path in inputs.grads if is_half(inputs.stored.arrays[path]) and not is_left_to_later(path)]
    if paths and inputs.params is None:
        raise ValueError(
            f"{rule.name} needs the parameters to round {quote_paths(paths)}, or small updates would be lost. "
            "Call update(grads, state, params). If only the gradients are in half precision, rounding=None does too."
        )
    return set() if handed_to_wrapper(paths) else set(paths)


@functools.lru_cache(maxsize=256)
def _jitted(step: Callable[..., Stepped]) -> Callable[..., Stepped]:
    """Leaves of one kind are then traced and lowered once. XLA inlines the call."""
    return jax.jit(step, static_argnums=3)


def _selected(rule: LeafRule, params: Leaves) -> dict[str, dict[str, Any]]:
    return {name: mask_flags(name, mask, params) for name, mask in rule.masks.items()}


def _masked(
    value: jax.Array | None, flags: Any, path: str, shape: tuple[int, ...], stack: tuple[int, ...]
) -> jax.Array | None:
    if value is None or flags is None:
        return None
    if flags is True:
        return value
    return jnp.where(spread_flags(DECAY_MASK, path, flags, shape, stack), value, 0)


def _parameters(
    rule: LeafRule, params: Leaves, selected: Mapping[str, Mapping[str, Any]], slots: Mapping[str, Slots] | None
) -> dict[str, _Parameter]:
    def parameter(path: str, param: Any) -> _Parameter:
        axes, leaves = rule_for(rule.axes, path, param), {}
        masks = frozenset(name for name, paths in selected.items() if path in paths)
        for key, shape in part_shapes(path, param.shape, parts := parts_of(axes, path, param)).items():
            if key != path and key in params.arrays:
                raise ValueError(f'A part of "{path}" would share its state with the leaf "{key}". Rename that leaf.')
            kept = [field[key].ndim for field in (slots or {}).values() if key in field]
            was_factored = None if slots is None else any(ndim < len(shape) for ndim in kept)
            part = jax.ShapeDtypeStruct(shape, param.dtype)
            layout = layout_of(
                axes,
                path,
                part,
                was_factored=was_factored,
                as_matrix=MATRICES in masks,
                factors_small=rule.factors_small,
            )
            leaves[key] = Leaf(
                shape, jnp.dtype(param.dtype), layout, masks, role_of(rule.axes, path, param) == "vector"
            )
        return _Parameter(parts, leaves)

    return {path: parameter(path, param) for path, param in params.arrays.items()}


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
    """Of a state and of the states in it."""
    fields: dict[str, Any] = {}
    for name, value in state._asdict().items() if is_ours(state) else ():
        fields |= _fields(value) if is_ours(value) else {name: value}
    return fields


def _assemble(kind: Any, slots: Mapping[str, Slots], count: Any, scalars: Any) -> Any:
    def field(name: str) -> Any:
        if not description_of(kind.__annotations__[name]).foreign:
            return _assemble(kind.__annotations__[name], slots, count, scalars)
        if name in description_of(kind).mirrors:
            return slots.get(name, {})
        return count if name == "count" else jnp.copy(getattr(scalars, name))

    return kind._make(map(field, kind._fields))
