"""Fields that only some users of a wrapper need.

Flax and Orbax restore a state only into one with the same fields, so a new field would make every user of a wrapper
convert what they have stored. Such fields go in an *extension*: a NamedTuple that stands in the state's `inner` field.
Its first field, `inner`, is the wrapped state, and the others default to None. Where all those are None it is left out.
Checkpoints key its fields as those of the state that it extends.
"""

from typing import Any, TypeVar

Extension = TypeVar("Extension")


def extension_of(state: Any, kind: type[Extension]) -> Extension:
    """The extension of `state`, or an empty one around its inner state."""
    return state.inner if isinstance(state.inner, kind) else kind(state.inner)  # type: ignore[call-arg]


def as_inner(extension: Any) -> Any:
    """What goes in the `inner` field of the extended state."""
    is_needed = any(field is not None for field in extension[1:])
    return extension if is_needed else extension.inner
