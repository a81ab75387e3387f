"""Reads whatever has a name in a config, such as an optimizer, a schedule or a rule, into a `FactoryCall`."""

import collections.abc
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import optax

from optaxext._wrappers.partition.transformation import partition
from optaxext.config import _values
from optaxext.config._factory_calls import Cycle, FactoryCall, takes_schedule
from optaxext.config._foreign_keys import NESTED_ARGUMENTS
from optaxext.config._hints import hint_for_key, is_schedule_key
from optaxext.config._muon import read_dimension_numbers
from optaxext.config._nodes import Node, fold_key, show
from optaxext.config._registry import Kind, NamedFactory, find, look_up

ROUNDING = ("kahan_summation", "stochastic_rounding")
LOSS_SCALE = "dynamic_loss_scale"

_RATE_NAMES = ("learning_rate", "lr")
_PEAK_NAMES = ("peak", "target", "peak_value", "max_rate", "init_value", "value", *_RATE_NAMES)
_LINK_NAMES = ("transforms", "links", "args")


@dataclasses.dataclass(frozen=True)
class CallReader:
    """Reads the nodes of one group, or of the top level, into calls.

    `nested` makes a partition inside the group, which inherits from it. `axes` go to each call that has none.
    """

    nested: Callable[[Node], optax.GradientTransformation]
    axes: Node | None = None

    def transformation(self, node: Node) -> FactoryCall:
        if isinstance(node.value, list):
            return self._chain(node, node)
        entry, arguments = _split(node, ("transformation",))
        if entry.factory is optax.chain:
            links = list(arguments.fields(_LINK_NAMES, "chain").values())
            if len(links) != 1:
                raise node.error("A chain needs one list of links. Write {name: chain, transforms: [...]}.")
            return self._chain(node, links[0])
        if entry.name.rpartition(".")[2] == LOSS_SCALE and entry.source == "optaxext":
            _argument_nodes(entry, arguments)  # a misspelled tx is the likelier mistake, so it is named first
            raise node.error(f"There is one loss, so its scale goes at the top. Write {LOSS_SCALE}: true there.")
        if entry.factory is partition:
            made = self.nested(arguments)
            return FactoryCall(
                NamedFactory("partition", lambda: made, "transformation", "optaxext"), ("transformation",), node, {}, {}
            )
        return self.call(entry, ("transformation",), arguments)

    def schedule(self, node: Node) -> FactoryCall:
        entry, arguments = _split(node, ("schedule",))
        return self.call(entry, ("schedule",), arguments)

    def rule(self, node: Node) -> Any:
        """Reads what closes a window: a number of micro-batches, a schedule or a `Rule`."""
        if not _names_something(node):
            return _values.read_number(node, whole=True)
        entry, arguments = _split(node, ("rule", "schedule"))
        return self.call(entry, ("rule", "schedule"), arguments).make()

    def number_or_schedule(self, node: Node) -> Any:
        return self.schedule(node).make() if _names_something(node) else _values.read_number(node)

    def switch(self, key: str, node: Node) -> FactoryCall:
        """Reads the wrapper or link that the key `key` turns on. A wrapper still lacks what it wraps."""
        entry = look_up(node.holding(key), ("transformation",))
        names = [name for name in entry.parameters if name != entry.inner_name]
        if "rule" in names:
            return self._accumulator(entry, key, node, [name for name in names if name != "rule"])
        if key == "clip_globally" and not isinstance(node.value, dict):
            call = self.call(entry, ("transformation",), node.holding({}))
            call.nodes["max_norm"], call.arguments["max_norm"] = node, _values.read_number(node)
            return call
        arguments = _values.switch_arguments(node, key)
        arguments.fields(names, key, is_open=entry.takes_any_key)  # refuses any other key
        return self.call(entry, ("transformation",), arguments)

    def _accumulator(self, entry: NamedFactory, key: str, node: Node, option_names: list[str]) -> FactoryCall:
        """The rule stands alone, or under `rule`, or beside the accumulator's own options."""
        options = _values.switch_arguments(node, key) if isinstance(node.value, dict) else node.holding({})
        if isinstance(node.value, dict) and options.get("name") is None:
            if "rule" not in options.fields(("name", "rule", *option_names), key):
                raise node.error(f"{key} needs a rule. Write {{rule: 8}} or {{name: angle_threshold}}, say.")
            return self.call(entry, ("transformation",), options)
        own = {name: value for name, value in options.value.items() if fold_key(name) in option_names}
        rule = options.without(*option_names)
        call = self.call(entry, ("transformation",), options.holding(own))
        call.nodes["rule"], call.arguments["rule"] = node, self.rule(rule if rule.value else node)
        return call

    def call(self, entry: NamedFactory, kinds: tuple[Kind, ...], node: Node) -> FactoryCall:
        """Reads the arguments of `entry` from `node`."""
        nodes = _argument_nodes(entry, node)
        axes = entry.parameters.get("axes")
        if self.axes is not None and axes is not None and _values.reader_by_type(axes) is _values.read_axes:
            nodes.setdefault("axes", self.axes)
        arguments = {}
        if (numbers := _muons_parameter(entry)) is not None:
            arguments[numbers] = self._muons_matrices(nodes.pop(numbers, None), nodes.pop("matrices", None))
        is_schedule = "transformation" not in kinds
        call = FactoryCall(entry, kinds, node, nodes, arguments, _rate_name(entry, nodes, is_schedule))
        for name, child in nodes.items():
            if name == call.rate_name and is_schedule and takes_schedule(call) and _names_something(child):
                call.arguments[name] = self.schedule(child)
            elif name == call.rate_name and not is_schedule:
                call.arguments[name] = None if child.value is None else self.number_or_schedule(child)
            else:
                call.arguments[name] = self.argument(entry, name, child)
        return call

    def _muons_matrices(self, axes: Node | None, matrices: Node | None) -> Any:
        is_own = axes is not None and axes.value is not None
        return read_dimension_numbers(axes if is_own else self.axes, matrices, is_own=is_own)

    def _chain(self, node: Node, links: Node) -> FactoryCall:
        calls = [self.transformation(link) for link in links.elements()]
        if not calls:
            raise links.error("A chain needs at least one link. To freeze a group, write optimizer: frozen.")
        for call in calls[:-1]:
            if call.entry.name.rpartition(".")[2] in ROUNDING:
                raise call.node.error(f"A link after {call.entry.name} would undo its rounding. Move it to the end.")
        return FactoryCall(_CHAIN, ("transformation",), node, {}, {"links": calls})

    def argument(self, entry: NamedFactory, name: str, node: Node) -> Any:
        """Reads the value for one parameter of `entry`, as its name and annotation ask."""
        if (parameter := entry.parameters.get(name)) is None:
            return node.value
        accepted = _values.accepted_types(parameter)
        if node.value is None and (parameter.default is None or type(None) in accepted or name == "weight_decay_mask"):
            return None
        if name == "inner" or accepted & {optax.GradientTransformation, optax.GradientTransformationExtraArgs}:
            return self.transformation(node)
        if _is_muons_axes(parameter):
            return read_dimension_numbers(node)
        if (special := _values.reader_by_type(parameter) or self._reader_by_name(entry, name)) is not None:
            return special(node)
        if collections.abc.Callable in accepted and _names_something(node, strictly=bool(accepted & {str, float})):
            return self.schedule(node).make()
        if accepted == {collections.abc.Callable}:
            raise node.mismatch("a schedule")
        is_new_number = type(node.value) in (int, float) and node.value != parameter.default
        if is_new_number and entry.source in ("optax", "contrib"):
            _values.check_optax_range(entry.name, name, node)
        # Our own factories list their keywords when they refuse one.
        value = node.value if entry.source == "optaxext" and accepted == {str} else _values.read_typed(node, accepted)
        # Any text that a built-in factory takes is a keyword, such as "cosine".
        return value.lower() if isinstance(value, str) and entry.source != "registered" else value

    def _reader_by_name(self, entry: NamedFactory, name: str) -> Callable[[Node], Any] | None:
        """Finds the reader for a parameter that is known by its name. A registered factory may mean anything by it."""
        if entry.source == "registered":
            return None
        if name.endswith("mask"):
            return _values.read_mask if entry.source == "optaxext" else _values.read_optax_mask
        if "dtype" in name:
            return lambda node: _values.read_dtype(node, jnp.number if entry.source == "optaxext" else jnp.floating)
        readers: dict[str, Callable[[Node], Any]] = {
            "axis_name": _values.read_axis_name,
            "boundaries": lambda node: [_values.read_number(each, whole=True) for each in node.elements()],
            "boundaries_and_scales": _values.read_boundaries,
            "cosine_kwargs": lambda node: [self.call(_CYCLE, ("schedule",), each) for each in node.elements()],
            "rule": self.rule,
            "schedules": lambda node: [self.schedule(each) for each in node.elements()],
        }
        return readers.get(name)


def _argument_nodes(entry: NamedFactory, node: Node) -> dict[str, Node]:
    """Maps each parameter of `entry` that `node` gives to its value. Some may be written under another name."""
    keys, aliases = list(entry.parameters), {}
    if entry.inner_name == "tx" and node.get("tx") is None:
        aliases["inner"] = "tx"
    if (numbers := _muons_parameter(entry)) is not None:
        keys.append("matrices")
        if node.get(numbers) is None:
            aliases["axes"] = numbers
    fields = node.fields([*keys, *aliases], entry.name, is_open=entry.takes_any_key)
    return {aliases.get(name, name): child for name, child in fields.items()}


def _muons_parameter(entry: NamedFactory) -> str | None:
    """Finds the parameter through which Optax's Muon takes its dimension numbers."""
    if entry.source != "contrib":
        return None
    return next((name for name, each in entry.parameters.items() if _is_muons_axes(each)), None)


def _is_muons_axes(parameter: inspect.Parameter) -> bool:
    return "MuonDimensionNumbers" in str(parameter.annotation)


def _split(node: Node, kinds: tuple[Kind, ...]) -> tuple[NamedFactory, Node]:
    """Finds the factory that `node` names, and returns it with the node of its arguments."""
    if isinstance(node.value, str):
        return look_up(node, kinds), node.holding({})
    keys = node.entries("a name, or a mapping with a name and arguments")
    if (name := node.get("name")) is None:
        _refuse_misspelled_name(keys)
        raise node.error(f"The key name is missing. {_advice_without_name(keys, kinds)}")
    node.holding(dict.fromkeys(keys)).fields(["name"], "", is_open=True)  # refuses "name" beside "Name"
    return look_up(name, kinds), node.without("name")


def _refuse_misspelled_name(keys: dict[str, Node]) -> None:
    """Raises if one of `keys` stands for `name`, as `type` does in DeepSpeed's {type: AdamW, params: {...}}."""
    nesting = ""
    for key in keys:
        if re.fullmatch(NESTED_ARGUMENTS, fold_key(key)):
            nesting = f" Move the arguments from {key} up, beside name, as in {{name: adamw, b2: 0.95}}."
    for key, child in keys.items():
        if hint_for_key(fold_key(key), ["name"]).startswith("Did you mean 'name'"):
            raise child.error(f"Unknown key {show(key)}, and no name. Did you mean 'name'?{nesting}")


def _advice_without_name(keys: Collection[str], kinds: tuple[Kind, ...]) -> str:
    named = {key: entry.kind for key in keys if (entry := find(key))}
    example = next((key for key, kind in named.items() if kind in (*kinds, None)), "...")
    advice = f"Write {{name: {example}, ...}}, with the arguments beside it."
    misplaced = [key for key in keys if named.get(key) == "schedule" or is_schedule_key(fold_key(key))]
    if misplaced and "schedule" not in kinds:
        advice += f" Move {' and '.join(misplaced)} to schedule, as in schedule: {{name: warmup, steps: 100}}."
    return advice


def _names_something(node: Node, *, strictly: bool = False) -> bool:
    """Whether `node` names a factory, rightly or not. With `strictly`, text must be a known name.

    Text that starts like a number is a mistyped number.
    """
    if isinstance(node.value, str):
        return find(node.value) is not None or (not strictly and node.value[:1].isalpha())
    return isinstance(node.value, dict)


def _rate_name(entry: NamedFactory, given: Collection[str], is_schedule: bool) -> str | None:
    """Finds the argument through which `entry` takes a group's rate."""
    missing = [name for name in entry.required if name not in given]
    if entry.factory is optax.polyak_sgd:
        return "max_learning_rate"
    if is_schedule and missing == ["end_value"]:
        return "end_value"
    name = next((name for name in (_PEAK_NAMES if is_schedule else _RATE_NAMES) if name in entry.parameters), None)
    if name is None and entry.source == "registered":
        # As in a Group, the rate comes first.
        first = next(iter(entry.parameters), "learning_rate" if entry.takes_any_key else None)
        return first if first != "inner" and (first in missing or not entry.parameters) else None
    return name


_CHAIN = NamedFactory("chain", lambda links: optax.chain(*links), "transformation", "optax")
_CYCLE = NamedFactory("a cycle of sgdr_schedule", Cycle, "schedule", "optax")
