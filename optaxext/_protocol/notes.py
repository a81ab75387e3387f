"""What `init` says about how it treats each leaf, where the state does not show it: groups, layouts and decay.

Optax's `init` returns only a state, and any code may lie between the one who asks and the one who knows. So the asker
traces `init` inside `collecting_notes`. Each collection is a key of its own in jit's cache, so a jit in between cannot
skip a note. Outside a collection, `note` does nothing.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

Notes = dict[str, dict[str, Any]]  # by topic, then by path


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    topic: str
    values: Mapping[str, Any] = dataclasses.field(repr=False)  # by parameter path


@dataclasses.dataclass(eq=False)
class _Collection:
    notes: list[Note]


_collection = jax.make_user_context()


def note(topic: str, values: Mapping[str, Any]) -> None:
    """Tells whoever is collecting a value of this topic for each of some paths."""
    if _collection.value is not None:
        _collection.value.notes.append(Note(topic, values))


@contextlib.contextmanager
def collecting_notes() -> Iterator[list[Note]]:
    """Yields the list that notes are added to, in order. Only trace in here: whatever runs is compiled anew."""
    collection = _Collection([])
    try:
        with _collection(collection):
            yield collection.notes
    finally:
        collection.notes = []  # jit's cache keeps the collection, and a note may hold a tracer


def notes_of(init: Callable[[], Any]) -> Notes:
    """Traces `init`, which runs nothing, and returns what it noted."""
    with collecting_notes() as notes:
        jax.make_jaxpr(lambda: (init(), None)[1])()
    return by_topic(notes)


def without_notes() -> Any:
    """A context for a repeated call of `init`, whose notes have been taken already."""
    return _collection(None)


def by_topic(notes: Iterable[Note]) -> Notes:
    """Merges the notes. A later one replaces an earlier one, but the names of nested groups are joined by slashes."""
    merged: Notes = {}
    for own in notes:
        known = merged.setdefault(own.topic, {})
        for path, value in own.values.items():
            is_nested_group = own.topic == "group" and path in known
            known[path] = f"{known[path]}/{value}" if is_nested_group else value
    return merged
