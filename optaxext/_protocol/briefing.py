"""What a wrapper tells those of our transformations that lie inside it.

A wrapper hands on float32 views of half-precision leaves, and gradients that it has scaled, since that is what any
Optax optimizer needs. Ours want what lies behind those: the true dtypes, to round a weight, and the original arrays,
so that no view is ever stored. Only its own state reaches a transformation whatever Optax code or jit lies between. So
for the length of one call, the wrapper puts a `Briefed` in the place of each of our states.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optaxext._protocol.descriptions import all_states, description_of, is_ours
from optaxext._protocol.intake import Intake
from optaxext._tree.states import replace

Arrays = Mapping[str, jax.Array]
Factors = tuple[jax.Array, ...]


class Views(NamedTuple):
    """`views[path]` is `originals[path]`, widened and multiplied by each of `factors`."""

    views: Arrays
    originals: Arrays
    factors: Factors = ()

    def are(self, arrays: Arrays) -> bool:
        """Whether `arrays` are the very views. After a link that changed them, or a jit, they are not."""
        return all(self.views.get(path) is array for path, array in arrays.items())


NO_VIEWS = Views({}, {})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Briefed:
    state: Any
    grads: Views
    params: Views
    narrow: tuple[tuple[str, np.dtype], ...] = dataclasses.field(metadata={"static": True})  # stored dtypes by path
    clip: Factors = ()  # those of the gradients' factors that are a clip's, which a spike guard must see through
    rescale: Factors = ()  # what it is to multiply its updates by, before it rounds them
    intake: Intake | None = None  # the window whose mean the gradients are

    def holding(self, state: Any) -> "Briefed":
        return dataclasses.replace(self, state=state)

    def __getattr__(self, name: str) -> Any:
        # A user's own wrapper may read a field of the state that it holds.
        return getattr(object.__getattribute__(self, "state"), name)


def brief(state: Any, briefing: Briefed) -> Any:
    """`state` with our outermost states briefed. Views go down chains only: other wrappers would carry them along."""
    if type(state) is tuple:
        clips, rescales = {0: briefing.clip}, {len(state) - 1: briefing.rescale}
        return tuple(
            brief(link, dataclasses.replace(briefing, clip=clips.get(place, ()), rescale=rescales.get(place, ())))
            for place, link in enumerate(state)
        )
    if is_ours(state):
        return briefing.holding(state)
    if not briefing.narrow and briefing.intake is None:
        return state
    light = Briefed(None, NO_VIEWS, NO_VIEWS, briefing.narrow, intake=briefing.intake)
    return jax.tree.map(lambda node: light.holding(node) if is_ours(node) else node, state, is_leaf=is_ours)


def ends_in_rounding(state: Any) -> bool:
    """Whether the last link is one of ours that rounds, or that wraps one and so passes `rescale` on."""
    if type(state) is tuple:
        return bool(state) and ends_in_rounding(state[-1])
    return is_ours(state) and any(description_of(own).rounds for own in all_states(state))


def debrief(state: Any) -> Any:
    return replace(state, Briefed, lambda briefed: briefed.state)
