"""What `init` tells `describe` about how it treats each leaf, where the state alone does not show it.

A note is an equation of the traced program that computes nothing. So it passes through any code around `init`, and
through jit's cache. No result depends on a note: what a wrapper needs to know is in `declarations`.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from optaxext._program.versions import equations_in

# Named scopes, by which a traced update shows whose work each equation is. A state's stored name follows the first.
STATE_SCOPE, STEP_SCOPE, RESCALE_SCOPE = "optaxext.", "optaxext_leaf_step", "optaxext_multiplier"
ROUNDING_SCOPE = "optaxext_own_rounding"
_MUTED = "optaxext_repeated_init"

Notes = dict[str, dict[str, Any]]  # by topic, then by path


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    topic: str
    values: Mapping[str, Any] = dataclasses.field(repr=False)  # by parameter path


def note(topic: str, values: Mapping[str, Any]) -> None:
    _note_p.bind(note=Note(topic, values))


def muted() -> Any:
    """A context whose notes are not read."""
    return jax.named_scope(_MUTED)


def notes_in(jaxpr: Any) -> Iterator[Note]:
    """In the order in which they were taken."""
    equations = equations_in(jaxpr, skipped_scope=_MUTED)
    return (equation.params["note"] for equation in equations if equation.primitive is _note_p)


def by_topic(notes: Iterable[Note]) -> Notes:
    collected: Notes = {}
    for own in notes:
        known = collected.setdefault(own.topic, {})
        for path, value in own.values.items():
            # A partition inside a group adds its own names to that group's.
            known[path] = f"{known[path]}/{value}" if own.topic == "group" and path in known else value
    return collected


_note_p = Primitive("optaxext_note")
_note_p.multiple_results = True
_note_p.def_impl(lambda *, note: [])
_note_p.def_abstract_eval(lambda *, note: [])
mlir.register_lowering(_note_p, lambda ctx, *, note: [])
