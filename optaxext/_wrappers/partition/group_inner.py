"""What a group must know about the wrappers inside it, if its rate and its clock are to mean what they say."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from optaxext._tree.boxes import rebox_tree, unbox
from optaxext._tree.states import find, replace
from optaxext._wrappers.accumulate.transformation import AccumulateState
from optaxext._wrappers.skip_spikes import SkipSpikesState

_GATES = (AccumulateState, SkipSpikesState, optax.MultiStepsState)


def has_stepped(old: Any, new: Any) -> Any:
    """Whether a call that turned the state `old` into `new` reached an optimizer. Only such calls move a schedule."""
    passed = [_has_passed(before, after) for before, after in zip(find(old, _GATES), find(new, _GATES), strict=True)]
    return not passed or jnp.any(jnp.stack(passed))


def with_current_hyperparams(state: Any, make_fresh: Callable[[], Any]) -> Any:
    """`optax.inject_hyperparams` reads its rate from its state, where a factory's new rate has to be put."""
    kind = optax.InjectStatefulHyperparamsState
    if not find(state, kind):
        return state
    fresh = iter(find(make_fresh(), kind))
    return replace(
        state, kind, lambda old: old._replace(hyperparams=rebox_tree(old.hyperparams, next(fresh).hyperparams))
    )


def _has_passed(old: Any, new: Any) -> Any:
    if isinstance(old, AccumulateState):
        return (unbox(new.progress.steps) != unbox(old.progress.steps)) & has_stepped(old.inner, new.inner)
    if isinstance(old, SkipSpikesState):
        return (unbox(new.skipped) == unbox(old.skipped)) & has_stepped(old.inner, new.inner)
    return unbox(new.gradient_step) != unbox(old.gradient_step)
