"""What a wrapper tells the transformations inside it, while their `init` or `update` is traced.

An inner transformation may be handed part of the tree, or float32 views of it, through Optax code that forwards
nothing else. It still needs the whole tree to judge a selector, and the true dtypes to round a weight.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

_whole_tree: contextvars.ContextVar[Mapping[str, Any] | None] = contextvars.ContextVar("whole_tree", default=None)
_notes: contextvars.ContextVar[dict[str, dict[str, Any]] | None] = contextvars.ContextVar("notes", default=None)


@contextlib.contextmanager
def whole_tree(leaves: Mapping[str, Any]) -> Iterator[None]:
    """Declares `leaves` to be all the parameters, unless a wrapper further out already has."""
    token = _whole_tree.set(_whole_tree.get() or leaves)
    try:
        yield
    finally:
        _whole_tree.reset(token)


def all_leaves(local: Mapping[str, Any]) -> Mapping[str, Any]:
    """All the parameters, as the outermost wrapper saw them; `local` outside any wrapper."""
    outer = _whole_tree.get()
    return {**local, **outer} if outer else local


def true_leaf(path: str, local: Any) -> Any:
    """The parameter at `path` before any wrapper widened it."""
    return (_whole_tree.get() or {}).get(path, local)


@contextlib.contextmanager
def taking_notes() -> Iterator[dict[str, dict[str, Any]]]:
    """Collects `{topic: {path: value}}` from the `init` functions that run inside."""
    notes: dict[str, dict[str, Any]] = {}
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def note(topic: str, values: Mapping[str, Any]) -> None:
    """Tells `describe` how leaves are treated, which the state alone does not show."""
    notes = _notes.get()
    if notes is not None:
        notes.setdefault(topic, {}).update(values)


def noted(topic: str, path: str) -> Any:
    """What has been noted about `path` so far, or None."""
    return (_notes.get() or {}).get(topic, {}).get(path)
