"""What a wrapper tells those of our transformations that lie inside it.

A wrapper hands on float32 views of half-precision leaves, and gradients that it has scaled, since that is what any
Optax optimizer needs. Our transformations want what lies behind those: the true dtypes, to round a weight, and the
original arrays, so that no view is ever stored. Inside an accumulator, a second accumulator or a schedule that counts
data also needs the weight of the window that has just closed, such as its number of tokens.

A user's wrapper in between may drop extra arguments and map over the state, so neither can carry this. It is therefore
a context, as `jax.default_matmul_precision` is. A wrapper calls what it wraps inside `provided`, and each of our
transformations starts with `received`. From there on it is an ordinary argument, `Inputs.context`.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from optaxext._protocol.data_clock import WindowInfo
from optaxext._protocol.descriptions import all_states, description_of, is_optaxext_state, outermost
from optaxext._tree.checks import is_traced

Arrays = Mapping[str, jax.Array]
Factors = tuple[jax.Array, ...]

_FIRST, _LAST = 0, -1


class Views(NamedTuple):
    """`views[path]` is `originals[path]`, widened and multiplied by each of `factors`.

    Reading the original in place of its view saves memory, and changes no result.
    """

    views: Arrays
    originals: Arrays
    factors: Factors = ()

    def are(self, arrays: Arrays) -> bool:
        """Whether `arrays` are these views, untouched. After a link that changed them, or a jit, they are not."""
        return all(self.views.get(path) is array for path, array in arrays.items())


NO_VIEWS = Views({}, {})


class RoundingRequests:
    """The paths that a wrapper must round at the end of a chain which goes on after its optimizer."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self._trace = get_opaque_trace_state()

    def take(self, paths: Iterable[str]) -> bool:
        """Notes `paths`, and returns whether the wrapper will round them.

        It will not if a jit lies in between, since a call that hits the jit's cache would never come here.
        """
        if self._trace != get_opaque_trace_state():
            return False
        self.paths.update(paths)
        return True


class WrapperContext(NamedTuple):
    half_dtypes: frozenset[tuple[str, np.dtype]] = frozenset()  # as stored, by path
    grads: Views = NO_VIEWS
    params: Views = NO_VIEWS
    clip: Factors = ()  # for the first link: what a clip has multiplied by, since a spike guard needs the norm before
    rescale: Factors = ()  # for the last link: what to multiply its updates by, before it rounds them
    window: WindowInfo | None = None  # the window whose mean the gradients are
    rounding: RoundingRequests | None = None

    def hand_over_rounding(self, paths: Iterable[str]) -> bool:
        """Leaves the rounding of `paths` to a wrapper, and returns whether there is one to take it."""
        return self.rounding is not None and self.rounding.take(paths)


NO_CONTEXT = WrapperContext()


@dataclasses.dataclass
class InnerCall:
    """One call of a wrapped transformation."""

    context: WrapperContext
    state: Any
    is_rescaled: bool = False  # whether the last link has taken `context.rescale`


# Two variables, since jit's cache keeps its keys alive, and so must not be given the arrays.
_call: contextvars.ContextVar[InnerCall | None] = contextvars.ContextVar("optaxext_inner_call", default=None)
_cache_key = jax.make_user_context()


@contextlib.contextmanager
def provided(context: WrapperContext, state: Any) -> Iterator[InnerCall]:
    """Goes around a wrapper's call of the transformation whose state is `state`."""
    call = InnerCall(_without_unread_arrays(context, state), state)
    with _activated(None if context is NO_CONTEXT else call):
        yield call


@contextlib.contextmanager
def received(state: Any) -> Iterator[WrapperContext]:
    """Goes around the work of one of our transformations, which hands on only what it provides itself."""
    call = _call.get()
    if call is None:
        yield NO_CONTEXT
        return
    clip = call.context.clip if _is_end_of(call.state, _FIRST, state) else ()
    rescale = call.context.rescale if _is_end_of(call.state, _LAST, state) else ()
    context = _without_unread_arrays(call.context._replace(clip=clip, rescale=rescale), state)
    if context.rescale:
        call.is_rescaled = True
    with _activated(None):
        yield context


@contextlib.contextmanager
def _activated(call: InnerCall | None) -> Iterator[None]:
    token = _call.set(call)
    try:
        with _cache_key(_key_of(call.context) if call else None):
            yield
    finally:
        _call.reset(token)


def _key_of(context: WrapperContext) -> Hashable:
    """A jit in between may be reused only under an equal context, since it has captured the context's scalars.

    Views do not count: they are used only for the very arrays that they stand for.
    """
    scalars, structure = jax.tree.flatten((context.clip, context.rescale, context.window))
    if not scalars:
        return context.half_dtypes or None
    # The wrapper learns from `is_rescaled` what became of a multiplier, so for that the last link must really run.
    if context.rescale or any(map(is_traced, scalars)):
        return object()  # equal to no other key
    return context.half_dtypes, structure, tuple(np.asarray(scalar).tobytes() for scalar in scalars)


def _without_unread_arrays(context: WrapperContext, state: Any) -> WrapperContext:
    """Drops the scalars that nothing in `state` reads, so that they cost no jit its cache."""
    first, last = _end_of(state, _FIRST), _end_of(state, _LAST)
    starts_with_guard = is_optaxext_state(first) and _has_any(first, "did_step")
    if context.clip and not starts_with_guard:
        context = context._replace(clip=())
    if context.rescale and not (is_optaxext_state(last) and _has_any(last, "rounds", "may_round")):
        context = context._replace(rescale=())
    if all(not is_traced(factor) and np.asarray(factor) == 1 for factor in context.rescale):
        context = context._replace(rescale=())
    if context.window and not _has_any(state, "reads_window"):
        context = context._replace(window=None)
    return context


def _has_any(tree: Any, *facts: str) -> bool:
    """Whether a state in `tree` has one of these fields of `descriptions.ForWrappers` set."""
    return any(getattr(description_of(state).wrappers, fact) for state in all_states(tree) for fact in facts)


def ends_with_rounding_link(state: Any) -> bool:
    return description_of(_end_of(state, _LAST)).wrappers.rounds


def goes_on_after_optimizer(state: Any) -> bool:
    """Whether something other than a rounding link may change the updates of an optimizer that rounds."""
    last = _end_of(state, _LAST)
    ends_with_optimizer = is_optaxext_state(last) and _has_any(last, "may_round")
    return _has_any(state, "may_round") and not ends_with_optimizer and not ends_with_rounding_link(state)


def rounding_optimizers(state: Any) -> list[Any]:
    return [own for own in all_states(state) if description_of(own).wrappers.may_round]


def _end_of(chain: Any, end: int) -> Any:
    """Returns the state of a chain's first or last link. A state that is no chain's is returned as it is."""
    while type(chain) is tuple and chain:
        chain = chain[end]
    return chain


def _is_end_of(chain: Any, end: int, state: Any) -> bool:
    """Whether `state` is that link's. After a jit it is another object, and is known as the only one of its type."""
    link = _end_of(chain, end)
    if state is link:
        return True
    if type(state) is not type(link):
        return False
    same_type = [own for own in outermost(chain, is_optaxext_state) if type(own) is type(link)]
    return len(same_type) == 1
