"""What a wrapper tells those of our transformations that lie inside it.

A wrapper hands on float32 views of half-precision leaves, and gradients that it has scaled, since that is what any
Optax optimizer needs. Ours want what lies behind those: the true dtypes, to round a weight, and the original arrays,
so that no view is ever stored. The code in between may map over the state and drop extra arguments, so neither can
carry this. It is a context, as `jax.default_matmul_precision` is, and like that it is part of jit's cache key.

A jit in between that has captured one of the context's arrays must not be reused, so it is traced at every call.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from optaxext._protocol.data_clock import WindowInfo
from optaxext._protocol.descriptions import all_states, description_of, is_ours, outermost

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


class WrapperContext(NamedTuple):
    half_dtypes: frozenset[tuple[str, np.dtype]] = frozenset()  # as stored, by path
    grads: Views = NO_VIEWS
    params: Views = NO_VIEWS
    clip: Factors = ()  # for the first link: those of the gradients' factors that a spike guard must see through
    rescale: Factors = ()  # for the last link: what to multiply its updates by, before it rounds them
    window: WindowInfo | None = None  # the window whose mean the gradients are


NO_CONTEXT = WrapperContext()


@dataclasses.dataclass
class InnerCall:
    """One call of a wrapped transformation."""

    context: WrapperContext
    state: Any
    trace: Any
    is_rescaled: bool = False  # whether the last link has taken `context.rescale`
    captures: ClassVar[int] = 0  # how often an inner trace has captured a context's arrays


_call: contextvars.ContextVar[InnerCall | None] = contextvars.ContextVar("optaxext_inner_call", default=None)
_cache_key = jax.make_user_context()


@contextlib.contextmanager
def provided(context: WrapperContext, state: Any) -> Iterator[InnerCall]:
    """Around a wrapper's call of the transformation whose state is `state`."""
    call = InnerCall(_needed(context, state), state, get_opaque_trace_state())
    with _activated(None if context is NO_CONTEXT else call):
        yield call


@contextlib.contextmanager
def received(state: Any) -> Iterator[WrapperContext]:
    """Around the work of one of our transformations, which hands on only what it provides itself."""
    call = _call.get()
    if call is None:
        yield NO_CONTEXT
        return
    clip = call.context.clip if _is_link(state, call.state, 0) else ()
    rescale = call.context.rescale if _is_link(state, call.state, -1) else ()
    context = _needed(call.context._replace(clip=clip, rescale=rescale), state)
    call.is_rescaled |= bool(context.rescale)
    if any(_held_arrays(context)) and get_opaque_trace_state() != call.trace:
        InnerCall.captures += 1
    with _activated(None):
        yield context


@contextlib.contextmanager
def _activated(call: InnerCall | None) -> Iterator[None]:
    context = call.context if call else NO_CONTEXT
    held = _held_arrays(context)
    key = (context.half_dtypes, held, InnerCall.captures) if any(held) else context.half_dtypes or None
    token = _call.set(call)
    try:
        with _cache_key(key):
            yield
    finally:
        _call.reset(token)


def _held_arrays(context: WrapperContext) -> tuple[bool, ...]:
    """Views do not count: they are used only for the very arrays that they stand for."""
    return bool(context.clip), bool(context.rescale), bool(context.window)


def _needed(context: WrapperContext, state: Any) -> WrapperContext:
    """Without the arrays that nothing in `state` reads."""

    def is_read(tree: Any, fact: str) -> bool:
        return any(getattr(description_of(own).wrappers, fact) for own in all_states(tree))

    first, last = _link(state, 0), _link(state, -1)
    takes_rescale = context.rescale and is_ours(last) and (is_read(last, "rounds") or is_read(last, "may_round"))
    return context._replace(
        clip=context.clip if context.clip and is_ours(first) and is_read(first, "gate") else (),
        rescale=context.rescale if takes_rescale else (),
        window=context.window if context.window and is_read(state, "reads_window") else None,
    )


def ends_with_rounding_link(state: Any) -> bool:
    return description_of(_link(state, -1)).wrappers.rounds


def goes_on_after_optimizer(state: Any) -> bool:
    """Whether something other than a rounding link may change the updates of an optimizer that rounds."""
    last = _link(state, -1)
    ends_with_it = is_ours(last) and rounding_optimizers(last)
    return bool(rounding_optimizers(state)) and not ends_with_it and not ends_with_rounding_link(state)


def rounding_optimizers(state: Any) -> list[Any]:
    return [own for own in all_states(state) if description_of(own).wrappers.may_round]


def _link(state: Any, end: int) -> Any:
    """The first or last link of a chain's state."""
    return _link(state[end], end) if type(state) is tuple and state else state


def _is_link(state: Any, chain: Any, end: int) -> bool:
    """After a jit it is another object, and is known by being the only one of its type."""
    link = _link(chain, end)
    if state is link or type(state) is not type(link):
        return state is link
    return sum(type(own) is type(link) for own in outermost(chain, is_ours)) == 1
