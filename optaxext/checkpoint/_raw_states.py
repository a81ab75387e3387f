"""`upgrade`: a state that another library stored is taken in as a checkpoint would be."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optaxext._migrations.structures import with_todays_fields
from optaxext._protocol.descriptions import described_types, description_named, description_of, stored_name
from optaxext._protocol.optax_states import NOT_STATES
from optaxext._tree.boxes import is_box
from optaxext.checkpoint._keys import Key, Keyed, children_of, is_named_tuple
from optaxext.checkpoint._options import RestoreOptions
from optaxext.checkpoint._restoring import Source, assemble
from optaxext.checkpoint._unfused import without_stacks
from optaxext.checkpoint._values import Entry, encode, unusable


def upgrade(stored: Any, like: Any, **options: Any) -> Any:
    """A state that any earlier version made, in the form that today's optimizer needs.

    This is for states that you stored without a `Checkpointer`, whose `restore` makes the same conversions.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox
    from flax import serialization

    params = {"bias": jnp.ones(3)}
    data = serialization.to_bytes(ox.average_weights(optax.adam(0.1), debias=False).init(params))
    like = ox.average_weights(optax.adam(0.1)).init(params)
    state = ox.checkpoint.upgrade(serialization.msgpack_restore(data), like)
    ```

    Args:
        stored: An optimizer's state or a whole run, from `pickle`, from `flax.serialization.msgpack_restore`, or from
            Orbax with no target. It is left as it is.
        like: The same tree, as today's code makes it at the start of a run. It may be abstract.
        **options: Those of `Checkpointer.restore`, but for `step`.

    Returns:
        The stored values, in the containers, boxes, dtypes and shardings of `like`.
    """
    checked = RestoreOptions(**options)
    if isinstance(stored, bytes | bytearray | str):
        raise ValueError(
            f"stored must be a tree, got {type(stored).__name__}. Pass what pickle.loads, "
            "flax.serialization.msgpack_restore or Orbax's restore returns."
        )
    typed = _with_types(stored, like, _states_in(like))
    values = without_boxes(Keyed.of(without_stacks(typed)).leaves, Keyed.of(without_stacks(like)).leaves)
    if reasons := [f"{key} {why}" for key, leaf in values.items() if (why := unusable(leaf, needs_value=True))]:
        raise ValueError("The stored state cannot be read:\n  " + "\n  ".join(reasons))

    def read(found: Mapping[Key, Entry], leaves: Mapping[Key, Any]) -> dict[Key, Any]:
        # The copies keep `stored` alive when the result is donated.
        own = {key: values[entry.key] for key, entry in found.items()}
        return {key: copy_of(value) if key in leaves else np.array(value) for key, value in own.items()}

    entries = [entry_of(key, leaf) for key, leaf in values.items()]
    tree, notes = assemble(Source("The stored state", entries, read, may_predate_0_3=True), like, checked)
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    return tree


def _with_types(stored: Any, like: Any, examples: list[Any] | None) -> Any:
    """Flax and Orbax turn a state into a dict, and a chain into a list or a dict of numbers. This turns them back.

    `like` is what stands at the same place today, or None. Where it has other fields, the state is sought among
    `examples` and then among all known types. Inside a tree of parameters there are no `examples`, since no state is.
    """
    if is_named_tuple(stored) or not isinstance(stored, Mapping | list | tuple):
        return stored
    items = stored.items() if isinstance(stored, Mapping) else enumerate(stored)
    children = with_todays_fields({str(name): child for name, child in items})
    if description_of(like).is_extension and not _has_fields(like, children):
        like = like.inner
    if is_box(like) and children.keys() == {"value"}:
        return children["value"]
    may_be_state = like is None or isinstance(like, tuple) or hasattr(like, "shape") or is_box(like)
    if children and may_be_state and not _has_fields(like, children) and examples is not None:
        like = next((own for own in (*examples, *_known_types()) if _has_fields(own, children)), like)
    beside = dict(children_of(like))
    if _has_fields(like, children):
        if examples:  # each stands for one state, so that a link which is gone is not taken for its neighbour
            examples[:] = [own for own in examples if own is not like]
        facts = description_named(stored_name(like))
        plain = {*facts.mirrors, *facts.resuming.whole}
        fields = (_with_types(children[f], beside.get(f), None if f in plain else examples) for f in like._fields)
        return like._make(fields)
    rebuilt = {name: _with_types(child, beside.get(name), examples) for name, child in children.items()}
    places = [str(place) for place in range(len(children))]
    is_chain = children and may_be_state and examples is not None and children.keys() == set(places)
    return tuple(rebuilt[place] for place in places) if is_chain else rebuilt


def _has_fields(state: Any, children: Mapping[str, Any]) -> bool:
    return is_named_tuple(state) and set(state._fields) == children.keys()


def _states_in(tree: Any) -> list[Any]:
    outermost = filter(is_named_tuple, jax.tree.leaves(tree, is_leaf=is_named_tuple))
    return [own for state in outermost for own in (state, *_states_in(tuple(state)))]


def _known_types() -> list[Any]:
    """An empty example of each. Of Optax's states with equal fields, Adam's and the schedule's are the usual ones."""
    usual = [optax.ScaleByAdamState, optax.ScaleByScheduleState, optax.MaskedState]
    kinds: list[Any] = [*usual, *described_types(), *vars(optax).values()]
    states = [kind for kind in kinds if hasattr(kind, "_fields") and kind.__name__ not in NOT_STATES]
    return [kind._make([None] * len(kind._fields)) for kind in states]


def without_boxes(values: Mapping[Key, Any], wanted: Mapping[Key, Any]) -> dict[Key, Any]:
    """A stored box of Flax's is a dict with its array under "value"."""
    paths = {key.path for key in wanted}
    return {
        key if key.path in paths else key._replace(path=f"/{key.path}".removesuffix("/value")[1:]): leaf
        for key, leaf in values.items()
    }


def entry_of(key: Key, leaf: Any) -> Entry:
    """What a manifest would say of the leaf, which stays where it is."""
    if isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.number):
        return Entry(key, "array", leaf.dtype.name, leaf.shape)
    return encode(key, leaf)[0]


def copy_of(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf
