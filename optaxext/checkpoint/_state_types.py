"""Flax and Orbax restore a state as a dict, and a chain as a list or a dict of numbers. This turns them back.

A dict's keys tell which state it was. Where several types have the same fields, as Adam's and AdaBelief's do, the
states in `like` decide.
"""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import optax

from optaxext._migrations.structures import with_todays_fields
from optaxext._protocol.descriptions import described_types, description_named, description_of, stored_name
from optaxext._protocol.optax_states import NOT_STATES
from optaxext._tree.boxes import is_box
from optaxext._tree.paths import Leaves
from optaxext.checkpoint._keys import children_of, is_inner, is_named_tuple

# Of Optax's states with equal fields, these are the usual ones.
_USUAL = (optax.ScaleByAdamState, optax.ScaleByScheduleState, optax.MaskedState)


def typed_like(stored: Any, like: Any) -> Any:
    """Rebuilds the states in a stored tree that is laid out much as `like` is."""
    return _typed_like(stored, like, _states_in(like))


def typed_optax_state(stored: Any, like: Any) -> Any:
    """Rebuilds a stored state of Optax's, whose layout need have nothing in common with that of `like`."""
    return _typed_optax_state(stored, [state for state in _states_in(like) if description_of(state).foreign])


def _typed_like(stored: Any, like: Any, examples: list[Any] | None) -> Any:
    """`like` is what stands at the same place today, or None. Inside a tree of parameters `examples` is None."""
    if not _is_container(stored):
        return stored
    children = with_todays_fields(_children(stored))
    if is_box(like) and children.keys() == {"value"}:
        return children["value"]
    if description_of(like).is_extension and not _has_fields(like, children):
        like = like.inner
    is_state_here = like is None or isinstance(like, tuple) or hasattr(like, "shape") or is_box(like)
    may_be_state = bool(children) and is_state_here and examples is not None
    if may_be_state and not _has_fields(like, children):
        candidates = [*(examples or ()), *_empty_states([*_USUAL, *described_types(), *vars(optax).values()])]
        like = next((state for state in candidates if _has_fields(state, children)), like)
    if _has_fields(like, children):
        return _typed_fields(children, like, examples)
    beside = dict(children_of(like))
    rebuilt = {name: _typed_like(child, beside.get(name), examples) for name, child in children.items()}
    places = [str(place) for place in range(len(children))]
    is_chain = may_be_state and children.keys() == set(places)
    return tuple(rebuilt[place] for place in places) if is_chain else rebuilt


def _typed_fields(children: Mapping[str, Any], like: Any, examples: list[Any] | None) -> Any:
    if examples:  # each stands for one state, so that a link which is gone is not taken for its neighbour
        examples[:] = [state for state in examples if state is not like]
    facts, beside = description_named(stored_name(like)), dict(children_of(like))
    fields = []
    for name in like._fields:
        holds_no_state = name in facts.mirrors or name in facts.resuming.whole
        fields.append(_typed_like(children[name], beside.get(name), None if holds_no_state else examples))
    return like._make(fields)


def _typed_optax_state(stored: Any, examples: list[Any]) -> Any:
    if not _is_container(stored):
        return stored
    children = _children(stored)
    if all(name.isdigit() for name in children):  # a chain
        return tuple(_typed_optax_state(children[name], examples) for name in sorted(children, key=int))
    kind = _optax_type(children, examples)
    fields = []
    for name in kind._fields:
        value = children[name]
        if name == description_of(kind).groups:
            value = {group: _typed_optax_state(inner, examples) for group, inner in value.items()}
        elif is_inner(name) or name in description_of(kind).inner:
            value = _typed_optax_state(value, examples)
        fields.append(value)
    return kind._make(fields)


def _optax_type(children: Mapping[str, Any], examples: list[Any]) -> Any:
    """The type of the example that shares the most parameters with `children`, or else the first of Optax's to fit."""
    fitting = [place for place, state in enumerate(examples) if _has_fields(state, children)]
    if fitting:
        paths = {path.removesuffix("/value") for path in Leaves.of(children).arrays}
        best = max(fitting, key=lambda place: len(paths & Leaves.of(examples[place]).arrays.keys()))
        examples.append(examples.pop(best))  # so that ties go in order
        return type(examples[-1])
    for state in _empty_states([*_USUAL, *vars(optax).values()]):
        if _has_fields(state, children):
            return type(state)
    if not all(name.isidentifier() for name in children):
        raise ValueError(f"state has a dict of {sorted(children)}, which is no state. Pass Optax's state.")
    return collections.namedtuple("UnknownState", children)


def _is_container(node: Any) -> bool:
    return isinstance(node, Mapping | list | tuple) and not is_named_tuple(node)


def _children(container: Any) -> dict[str, Any]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return {str(name): child for name, child in items}


def _has_fields(state: Any, children: Mapping[str, Any]) -> bool:
    return is_named_tuple(state) and set(state._fields) == children.keys()


def _states_in(tree: Any) -> list[Any]:
    """Every NamedTuple at any depth, each before those inside it."""
    states = []
    for node in jax.tree.leaves(tree, is_leaf=is_named_tuple):
        if is_named_tuple(node):
            states += [node, *_states_in(tuple(node))]
    return states


def _empty_states(kinds: Iterable[Any]) -> list[Any]:
    """An instance, filled with None, of each of `kinds` that is a type of state."""
    states = [kind for kind in kinds if hasattr(kind, "_fields") and kind.__name__ not in NOT_STATES]
    return [kind._make([None] * len(kind._fields)) for kind in states]
