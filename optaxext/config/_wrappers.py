"""The keys that wrap an optimizer, at the top of a config or in a group."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax

from optaxext.config._calls import Call, Reader
from optaxext.config._nodes import Node, fold_key
from optaxext.config._registry import look_up
from optaxext.config._values import is_off, switch_arguments

ROUNDING = ("kahan_summation", "stochastic_rounding")
_ACCUMULATE_OPTIONS = ("ignore", "on_nonfinite", "axis_name")

Wrap = Callable[[optax.GradientTransformation], optax.GradientTransformationExtraArgs]


def read_wrappers(reader: Reader, settings: Mapping[str, Node]) -> Wrap:
    """Gives accumulate(skip_spikes(chain(fuse(inner), rounding))), less what `settings` leave off."""
    keys = [key for key in ("fuse", *ROUNDING, "skip_spikes", "accumulate") if not is_off(settings.get(key))]
    if all(key in keys for key in ROUNDING):
        raise settings[ROUNDING[1]].error("kahan_summation is on as well, and weights are rounded once. Turn one off.")
    calls = {key: read_wrapper(reader, key, settings[key]) for key in keys}

    def wrap(inner: Any) -> Any:
        for key, call in calls.items():
            inner = optax.chain(inner, call.make()) if key in ROUNDING else make_around(call, inner)
        return inner

    wrap(optax.identity())  # reports a bad value even where the group is frozen
    return wrap


def read_wrapper(reader: Reader, key: str, node: Node) -> Call:
    entry = look_up(node.holding(key), ("transformation",))
    if key == "accumulate":
        return _read_accumulate(reader, node)
    arguments = switch_arguments(node, key)
    arguments.fields([name for name in entry.parameters if name != "inner"], key)
    return reader.call(entry, ("transformation",), arguments)


def make_around(call: Call, inner: Any, **changes: Any) -> Any:
    return dataclasses.replace(call, arguments=call.arguments | {"inner": inner} | changes).make()


def _read_accumulate(reader: Reader, node: Node) -> Call:
    """A rule; or a mapping with the accumulator's options, and the rule either under `rule` or beside them."""
    entry = look_up(node.holding("accumulate"), ("transformation",))
    rule, options = node, node.holding({})
    if isinstance(node.value, dict):
        options = switch_arguments(node, "accumulate")
        if options.get("name") is None:
            options.fields(("name", "rule", *_ACCUMULATE_OPTIONS), "accumulate")
            rule = options.get("rule") or options
        else:
            rule = options.without(*_ACCUMULATE_OPTIONS)
        if rule is options:
            raise node.error("accumulate needs a rule. Write {rule: 8} or {name: angle_threshold}, say.")
        options = options.holding({key: value for key, value in options.value.items() if _is_option(key)})
    call = reader.call(entry, ("transformation",), options)
    call.nodes["rule"], call.arguments["rule"] = rule, reader.rule(rule)
    return call


def _is_option(key: str) -> bool:
    return fold_key(key) in _ACCUMULATE_OPTIONS
