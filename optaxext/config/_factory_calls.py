"""A factory with its arguments, which can be called once a rate is known.

A group makes its optimizer afresh for each rate, so reading a config and calling its factories are separate steps.
"""

import collections.abc
import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import optax

from optaxext.config._nodes import Node, blaming, show
from optaxext.config._registry import Kind, NamedFactory
from optaxext.config._values import accepted_types


@dataclasses.dataclass(eq=False)
class FactoryCall:
    """A factory and its arguments, some of which may be calls, or lists of them."""

    entry: NamedFactory
    kinds: tuple[Kind, ...]
    node: Node
    nodes: dict[str, Node]
    arguments: dict[str, Any]
    rate_name: str | None = None

    def walk(self) -> Iterator["FactoryCall"]:
        """Yields this call and all those inside it, innermost first."""
        for value in self.arguments.values():
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, FactoryCall):
                    yield from child.walk()
        yield self

    def make(self, rate: Any = None, takers: Collection["FactoryCall"] = (), **changes: Any) -> Any:
        """Calls the factory, and those inside it. The `takers` among them get `rate`. `changes` replace arguments."""
        arguments = {name: _made(value, rate, takers) for name, value in self.arguments.items()} | changes
        rate_name = self.rate_name if self in takers else None
        if rate_name is not None:
            arguments.pop(rate_name, None)
        if rate_name is not None and rate is not None:
            arguments[rate_name] = rate
            if self.entry.source == "optaxext" and "relative_step" in self.entry.parameters:
                arguments.setdefault("relative_step", False)  # With a rate, the default of True can only be an error.
        if missing := [name for name in self.entry.required if name not in arguments]:
            remedy = "Set learning_rate." if missing == [rate_name] else "Write {name: ..., key: value}."
            raise self.node.error(f"{self.entry.name} needs {' and '.join(missing)}. {remedy}")
        with blaming(self.node, self.nodes):
            made = _invoke(self.entry, arguments)
        if not any(_is_of_kind(made, kind) for kind in self.kinds):
            raise self.node.error(f"{self.entry.name} returns {show(made)}, which is no {' or '.join(self.kinds)}.")
        return made


def wrap(inner: Any, calls: list[FactoryCall]) -> Any:
    """Puts `inner` inside each of `calls` that is a wrapper, and chains each that is a link after it."""
    for call in calls:
        if call.entry.inner_name is None:
            inner = optax.chain(inner, call.make())
        else:
            inner = call.make(**{call.entry.inner_name: inner})
    return inner


def takes_schedule(call: FactoryCall) -> bool:
    """Whether the rate of `call` may itself be a schedule."""
    parameter = call.entry.parameters.get(call.rate_name or "")
    accepted = set() if parameter is None else accepted_types(parameter)
    return not accepted or collections.abc.Callable in accepted


def _made(value: Any, rate: Any, takers: Collection[FactoryCall]) -> Any:
    if isinstance(value, list):
        return [_made(item, rate, takers) for item in value]
    return value.make(rate, takers) if isinstance(value, FactoryCall) else value


def _invoke(entry: NamedFactory, arguments: dict[str, Any]) -> Any:
    if entry.factory is optax.join_schedules and len(arguments["schedules"]) != len(arguments["boundaries"]) + 1:
        raise ValueError("boundaries must hold one step fewer than there are schedules. Give each change its step.")
    positional = [each for each in entry.parameters.values() if each.kind is inspect.Parameter.POSITIONAL_ONLY]
    first = [arguments.pop(each.name, each.default) for each in positional]
    return entry.factory(*first, **arguments)


def _is_of_kind(made: Any, kind: Kind) -> bool:
    if kind == "schedule":
        return callable(made) or isinstance(made, Cycle)
    return hasattr(made, "init") and hasattr(made, "update" if kind == "transformation" else "observe")


class Cycle(dict[str, Any]):
    """One item of `optax.sgdr_schedule`'s list: the arguments of a warmup and cosine decay."""

    __signature__ = inspect.signature(optax.warmup_cosine_decay_schedule)
