"""The groups of a config, each with what it inherits and the keys that wrap its optimizer."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import optax

from optaxext._wrappers.partition.groups import Group, require_group
from optaxext._wrappers.partition.transformation import partition
from optaxext.config import _rates
from optaxext.config._calls import LOSS_SCALE, ROUNDING, CallReader
from optaxext.config._data import Budget, plain_value
from optaxext.config._factory_calls import FactoryCall, wrap
from optaxext.config._nodes import Node, blaming
from optaxext.config._registry import NamedFactory, is_name, wrapper_names
from optaxext.config._values import is_off

Settings = Mapping[str, Node]

_GROUP = NamedFactory("Group", Group, None, "optaxext")
_PARTITION = NamedFactory("partition", partition, "transformation", "optaxext")
_NOT_INHERITED = ("select", "grad_weight")
INHERITED = (*(key for key in _GROUP.parameters if key not in _NOT_INHERITED), "schedule", "fuse", *ROUNDING)
PARTITION_KEYS = tuple(_PARTITION.parameters)


class Partition(NamedTuple):
    tx: optax.GradientTransformationExtraArgs
    groups: dict[str, Group]
    labels: Any


def wrapper_keys() -> list[str]:
    """Lists the keys that wrap the level where they stand, innermost first."""
    innermost = ["clip_globally", "skip_spikes"]
    placed = (*INHERITED, *_NOT_INHERITED, *PARTITION_KEYS, *innermost, "accumulate", LOSS_SCALE)
    others = [name for name in wrapper_names() if not any(is_name(name, key) for key in placed)]
    return [*innermost, *others, "accumulate"]


def read_partition(node: Node, settings: Settings, budget: Budget) -> Partition:
    """Makes the partition that the keys of one level describe. Without `groups`, it has one group."""
    given = _given(settings, PARTITION_KEYS)
    groups = _read_groups(node, settings, given.get("groups", node.holding({})), budget)
    labels = None
    if "labels" in given:
        _check_labels(given["labels"], groups)
        labels = given["labels"].value
    reader = reader_for(settings, budget)
    options = {key: reader.argument(_PARTITION, key, given[key]) for key in given if key not in ("groups", "labels")}
    with blaming(settings.get("groups", node), given):
        return Partition(partition(groups, labels=labels, **options), groups, labels)


def _read_groups(node: Node, settings: Settings, listed: Node, budget: Budget) -> dict[str, Group]:
    nodes = listed.entries("a mapping from each group's name to its settings", deeper=1)
    if not nodes:
        nodes = {"default": node.holding({})}
    inherited = {key: settings[key] for key in INHERITED if key in settings}
    keys = (*_NOT_INHERITED, *INHERITED, *wrapper_keys())
    own = {name: group.fields(keys, "a group") for name, group in nodes.items()}
    for fields in own.values():  # what each group inherits counts towards the limit on a config's size
        plain_value([inherited[key].value for key in inherited.keys() - fields.keys()], (), budget)
    _check_alone(node, inherited, budget)
    inherited |= _given(settings, ["axes"])  # from the caller of build, so no file can multiply them
    return {name: _read_group(group, inherited | own[name], budget) for name, group in nodes.items()}


def reader_for(settings: Settings, budget: Budget) -> CallReader:
    def nested(node: Node) -> optax.GradientTransformation:
        shared = {key: settings[key] for key in ("learning_rate", "schedule", "axes") if key in settings}
        return read_partition(node, shared | node.fields(PARTITION_KEYS, "partition"), budget).tx

    return CallReader(nested, settings.get("axes"))


def _read_group(node: Node, settings: Settings, budget: Budget) -> Group:
    optimizer = settings.get("optimizer", Node("adafactor", ("optimizer",)))
    if _is_frozen(optimizer):
        return _check_alone(node, settings, budget)
    reader = reader_for(settings, budget)
    call, wrappers = reader.transformation(optimizer), read_wrappers(reader, settings)
    taker = _rates.rate_taker(call)
    rate = _rates.group_rate(reader, call, settings.get("learning_rate"), settings.get("schedule"))

    def make(rate: Any) -> Any:
        return wrap(call.make(rate, [taker] if taker else []), wrappers)

    if taker is None or rate is None or _rates.shapes_its_own_rate(taker):
        rounding = [key for key in ROUNDING if not is_off(settings.get(key))]
        if rounding and not is_off(settings.get("plateau")):
            raise settings["plateau"].error(
                f"This optimizer keeps its own rate, so the cut would scale what {rounding[0]} has already rounded. "
                "Let the group's learning_rate and schedule set the rate."
            )
        return _make_group(reader, node, settings, make(rate), None)
    if callable(rate) and taker.entry.source == "optaxext":
        make(rate)  # The group passes on only the schedule's values, but some presets must refuse a schedule.
    return _make_group(reader, node, settings, make, rate)


def _make_group(reader: CallReader, node: Node, settings: Settings, optimizer: Any, rate: Any) -> Group:
    nodes = _given(settings, [key for key in _GROUP.parameters if key not in ("optimizer", "learning_rate")])
    options = {key: reader.argument(_GROUP, key, child) for key, child in nodes.items()}
    with blaming(node, nodes):
        return Group(optimizer, learning_rate=rate, **options)


def read_wrappers(reader: CallReader, settings: Settings) -> list[FactoryCall]:
    """Reads the calls of accumulate(skip_spikes(chain(fuse(inner), rounding))) and the like, innermost first."""
    keys = [key for key in ("fuse", *ROUNDING, *wrapper_keys()) if not is_off(settings.get(key))]
    if all(key in keys for key in ROUNDING):
        raise settings[ROUNDING[1]].error("kahan_summation is on as well, and weights are rounded once. Turn one off.")
    return [reader.switch(key, settings[key]) for key in keys]


def _check_alone(node: Node, settings: Settings, budget: Budget) -> Group:
    """Makes a frozen group, and raises for mistakes in settings that nothing uses, as when each group has its own."""
    reader, given = reader_for(settings, budget), _given(settings, ("learning_rate", "schedule"))
    wrap(optax.identity(), read_wrappers(reader, settings))
    if "optimizer" in settings and not _is_frozen(settings["optimizer"]):
        _rates.try_out(reader.transformation(settings["optimizer"]))
    if "learning_rate" in given:
        _rates.read_rate(reader, given["learning_rate"])
    if "schedule" in given:
        _rates.try_out(reader.schedule(given["schedule"]))
    return _make_group(reader, node, settings, None, None)


def _is_frozen(optimizer: Node) -> bool:
    if optimizer.value is None and optimizer.level == 0:
        raise optimizer.mismatch("an optimizer", "Write adafactor, say, or frozen if no group should train by default.")
    name = optimizer.get("name")
    if name is not None and is_name(name.value, "frozen"):
        optimizer.without("name").fields((), "frozen")
        return True
    return optimizer.value is None or is_name(optimizer.value, "frozen")


def _check_labels(node: Node, groups: Mapping[str, Group]) -> None:
    if isinstance(node.value, dict | list):
        for child in node.entries().values() if isinstance(node.value, dict) else node.elements():
            _check_labels(child, groups)
    else:
        with blaming(node, {}):
            require_group("This label", node.value, groups)


def _given(settings: Settings, keys: Collection[str]) -> dict[str, Node]:
    return {key: settings[key] for key in keys if key in settings and settings[key].value is not None}
