"""`upgrade`: a state that another library stored is taken in as a checkpoint would be."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._options import RestoreOptions
from optaxext.checkpoint._restoring import Source, assemble
from optaxext.checkpoint._state_types import typed_like
from optaxext.checkpoint._unfused import without_stacks
from optaxext.checkpoint._values import Entry, encode, unusable


def upgrade(stored: Any, like: Any, **options: Any) -> Any:
    """A state that any earlier version made, in the form that today's optimizer needs.

    This is for states that you stored without a `Checkpointer`, whose `restore` makes the same conversions.
    A state from before 0.3.0 changes as follows:

    - An average without `debias` goes on as it would have.
    - Under `normuon`, `sinkgd` or a config's `muon`, a parameter whose role differs from the one that its name
      suggested starts its state afresh, and the log names it. The old `matrices=` avoids that.
    - `came` on a matrix with a side under 128 gets factored moments, and its steps go on at their old size.
    - Moments under default axes that are now inferred are factored anew. A fused kernel's state is cut into its parts,
      or starts afresh if it cannot be. The old `axes=` avoid that.
    - For an `accumulate` inside another, from the first 0.1.0, the open window's weight is estimated from the outer's.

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
    typed = typed_like(stored, like)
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
