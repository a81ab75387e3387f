"""Who gets each of a step's keyword arguments: the loss, the optimizer or both.

A loss names its keywords in its signature. A chain takes any keyword and drops those that no link wants, so what an
optimizer names is found by tracing it, and seeing which values it reads.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from optaxext._program import versions
from optaxext._step.options import Options

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

# Traces the optimizer with these keywords. They are the last arguments of the jaxpr that it returns.
Trace = Callable[[dict[str, Any]], Any]


class Recipients(NamedTuple):
    """The names of the keywords that the loss gets, and of those that the optimizer gets."""

    loss: frozenset[str] = frozenset()
    optimizer: frozenset[str] = frozenset()


def find_recipients(options: Options, positional: int, keywords: Mapping[str, Any], trace: Trace) -> Recipients:
    """Decides who gets each keyword, and raises for one that nobody takes.

    `positional` is the number of positional arguments that the loss gets.
    """
    only_for_loss = frozenset(keywords.keys() & set(options.loss_argnames))
    others = {name: value for name, value in keywords.items() if name not in only_for_loss}
    if not others:
        return Recipients(only_for_loss)
    loss_names, loss_takes_any = _keyword_names(options.loss_fn, positional)
    for_loss = others.keys() & loss_names
    for_optimizer = _read_by_optimizer(trace, others, for_loss, loss_takes_any)
    for_optimizer |= others.keys() & _keyword_names(options.tx.update, 3)[0]
    unclaimed = others.keys() - for_loss - for_optimizer
    if loss_takes_any:
        return Recipients(only_for_loss | for_loss | unclaimed, frozenset(for_optimizer))

    # A value such as None has no array by which to tell whether the optimizer read it, and cannot be missed either.
    for name in sorted(unclaimed):
        if jax.tree.leaves(others[name]):
            meant = difflib.get_close_matches(name, sorted(loss_names), n=1)
            raise TypeError(
                f"The step got {name}=, but loss_fn has no such parameter and the optimizer does not read it. "
                + (f"Did you mean {meant[0]}=?" if meant else f"Add {name} to loss_fn's parameters, or leave it out.")
            )
    return Recipients(only_for_loss | for_loss, frozenset(for_optimizer | unclaimed))


def _keyword_names(function: Callable[..., Any], positional: int) -> tuple[set[str], bool]:
    """Returns the parameters left for keywords after so many positional arguments, and whether there is `**kwargs`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # not every callable has a signature
        return set(), True
    names = set()
    for at, parameter in enumerate(parameters):
        if parameter.kind in _BY_KEYWORD and (at >= positional or parameter.kind is parameter.KEYWORD_ONLY):
            names.add(parameter.name)
    return names, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _read_by_optimizer(
    trace: Trace, keywords: dict[str, Any], for_loss: Collection[str], loss_takes_any: bool
) -> set[str]:
    """Returns the keywords whose values the optimizer reads.

    If it refuses them all together, those that the loss will take anyway are tried one at a time.
    """
    optional = sorted(keywords if loss_takes_any else for_loss)
    try:
        return _read(trace, keywords)
    except (TypeError, ValueError):
        if not optional:
            raise
    accepted = {name: value for name, value in keywords.items() if name not in optional}
    for name in optional:
        try:
            trace(accepted | {name: keywords[name]})
        except (TypeError, ValueError) as error:
            # `**kwargs` must not swallow what the optimizer takes for a slip, or for a bad value of its own.
            if name not in for_loss and not isinstance(error, TypeError):
                raise
        else:
            accepted[name] = keywords[name]
    return _read(trace, accepted)


def _read(trace: Trace, keywords: dict[str, Any]) -> set[str]:
    """Traces the optimizer, and returns the keywords that have an array on which one of its results depends."""
    closed = trace(keywords)
    _, is_input_read = versions.pruned(closed, [True] * len(closed.out_avals))
    arrays, structure = jax.tree.flatten(keywords)
    is_read = jax.tree.unflatten(structure, is_input_read[len(is_input_read) - len(arrays) :])
    return {name for name, flags in is_read.items() if any(jax.tree.leaves(flags))}
