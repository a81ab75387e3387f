"""The groups of a config, each with what it inherits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import optax

from optaxext._wrappers.partition.groups import Group, require_group
from optaxext._wrappers.partition.transformation import partition
from optaxext.config import _rates
from optaxext.config._calls import Reader
from optaxext.config._data import Budget, count_values
from optaxext.config._nodes import Node, blaming
from optaxext.config._registry import is_name
from optaxext.config._values import is_off, read_number, read_plateau, read_selector
from optaxext.config._wrappers import ROUNDING, read_wrappers

INHERITED = ("optimizer", "learning_rate", "schedule", "clock", "plateau", "fuse", *ROUNDING)
PARTITION_KEYS = ("groups", "labels", "clip_norm")
_GROUP_KEYS = ("select", *INHERITED, "grad_weight", "skip_spikes", "accumulate")

Settings = Mapping[str, Node]


@dataclasses.dataclass(frozen=True)
class Partition:
    tx: optax.GradientTransformationExtraArgs
    groups: dict[str, Group]
    labels: Any


def read_partition(node: Node, settings: Settings, budget: Budget) -> Partition:
    """The partition that the keys of one level describe. Without `groups`, there is one."""
    shared = {key: settings[key] for key in INHERITED if key in settings}
    nodes = _group_nodes(node, settings)
    own = {name: group.fields(_GROUP_KEYS, "a group") for name, group in nodes.items()}
    for key, inherited in shared.items():
        budget.spend(count_values(inherited.value) * sum(key not in fields for fields in own.values()))
    _check_alone(shared, budget)
    groups = {name: _read_group(group, shared | own[name], budget) for name, group in nodes.items()}
    labels, clip_norm = _given(settings, "labels"), _given(settings, "clip_norm")
    if labels is not None:
        _check_labels(labels, groups)
    with blaming(settings.get("groups", node), {key: settings[key] for key in PARTITION_KEYS if key in settings}):
        tree = labels.value if labels else None
        tx = partition(groups, labels=tree, clip_norm=read_number(clip_norm) if clip_norm else None)
    return Partition(tx, groups, tree)


def reader_for(settings: Settings, budget: Budget) -> Reader:
    def nested(node: Node) -> optax.GradientTransformation:
        shared = {key: settings[key] for key in ("learning_rate", "schedule") if key in settings}
        return read_partition(node, shared | node.fields(PARTITION_KEYS, "partition"), budget).tx

    return Reader(nested)


def _group_nodes(node: Node, settings: Settings) -> dict[str, Node]:
    groups = _given(settings, "groups")
    if groups is None or groups.value == {}:
        return {"default": node.holding({})}
    entries = groups.entries("a mapping from each group's name to its settings")
    return {name: dataclasses.replace(group, level=node.level + 1) for name, group in entries.items()}


def _read_group(node: Node, settings: Settings, budget: Budget) -> Group:
    optimizer = settings.get("optimizer", Node("adafactor", ("optimizer",)))
    if _is_frozen(optimizer):
        _check_alone(settings, budget)
        made, rate = None, None
    else:
        made, rate = _read_optimizer(optimizer, settings, budget)
    select, weight, clock = (_given(settings, key) for key in ("select", "grad_weight", "clock"))
    with blaming(node, {key: settings[key] for key in ("grad_weight", "clock") if key in settings}):
        return Group(
            made,
            read_selector(select) if select else None,
            learning_rate=rate,
            grad_weight=read_number(weight) if weight else 1.0,
            clock=_lower(clock.value) if clock else "step",
            plateau=read_plateau(settings["plateau"]) if "plateau" in settings else None,
        )


def _read_optimizer(node: Node, settings: Settings, budget: Budget) -> tuple[Any, Any]:
    """A factory and its rate, or a ready transformation and None."""
    reader = reader_for(settings, budget)
    call, wrap = reader.transformation(node), read_wrappers(reader, settings)
    taker = _rates.rate_taker(call)
    rate = _rates.group_rate(reader, call, settings.get("learning_rate"), settings.get("schedule"))
    make = functools.partial(call.make, takers=[taker] if taker else [])
    if taker is None or rate is None or _rates.shapes_its_own_rate(taker):
        _refuse_cut_after_rounding(settings)
        return wrap(make(rate)), None
    if callable(rate) and taker.entry.source == "ours":
        make(rate)  # The group passes on only the schedule's values, but some presets must refuse a schedule.
    return lambda rate: wrap(make(rate)), rate


def _refuse_cut_after_rounding(settings: Settings) -> None:
    rounding = [key for key in ROUNDING if not is_off(settings.get(key))]
    if rounding and not is_off(settings.get("plateau")):
        raise settings["plateau"].error(
            f"This optimizer keeps its own rate, so the cut would scale what {rounding[0]} has already rounded. "
            "Let the group's learning_rate and schedule set the rate."
        )


def _check_alone(settings: Settings, budget: Budget) -> None:
    """Reports mistakes in settings that may never be used: those of a frozen group, and those that groups replace."""
    reader = reader_for(settings, budget)
    read_wrappers(reader, settings)
    if "optimizer" in settings and not _is_frozen(settings["optimizer"]):
        _rates.try_out(reader.transformation(settings["optimizer"]))
    if rate := _given(settings, "learning_rate"):
        _rates.read_rate(reader, rate)
    if schedule := _given(settings, "schedule"):
        _rates.try_out(reader.schedule(schedule))
    if plateau := _given(settings, "plateau"):
        read_plateau(plateau)
    if clock := _given(settings, "clock"):
        with blaming(clock, {}):
            Group(None, clock=_lower(clock.value))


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


def _given(settings: Settings, key: str) -> Node | None:
    return settings[key] if key in settings and settings[key].value is not None else None


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
