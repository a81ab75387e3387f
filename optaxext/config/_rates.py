"""Which link of an optimizer takes a group's rate, and what that rate is.

A rate can be written as `learning_rate`, among the optimizer's arguments, or as a schedule's peak. The nearest wins,
and two that are equally near must agree: a rate that is written is never dropped in silence.
"""

from typing import Any

import jax
import optax

from optaxext import schedules
from optaxext._optimizers.adafactor import adafactor
from optaxext._tree.checks import check_rate
from optaxext.config._calls import CallReader
from optaxext.config._factory_calls import FactoryCall, takes_schedule
from optaxext.config._nodes import ConfigError, Node, blaming, show, show_path

_ANY_RATE = 1e-3


def rate_taker(optimizer: FactoryCall) -> FactoryCall | None:
    """Finds the link that gets the group's rate: the one that lacks a rate, or else the last that has one."""
    links = [call for call in optimizer.walk() if call.rate_name is not None]
    lacking = [call for call in links if call.rate_name not in call.nodes]
    if len(lacking) > 1:
        raise lacking[1].node.error(
            f"Both {lacking[0].entry.name} and {lacking[1].entry.name} take the group's rate, so it would apply twice. "
            "Remove one, or give it a rate of its own."
        )
    return (lacking or links)[-1] if links else None


def group_rate(reader: CallReader, optimizer: FactoryCall, rate: Node | None, schedule: Node | None) -> Any:
    """Reads a group's rate, which is a number or a schedule. None leaves the optimizer to its own default."""
    taker = rate_taker(optimizer)
    if schedule is not None and schedule.value is None:
        schedule = None
    if taker is None:
        _refuse_unused(optimizer, [rate, schedule])
        return None
    for link in optimizer.walk():
        if link is not taker:
            _refuse_blank(link.nodes.get(str(link.rate_name)))
    rate = _nearest(rate, taker.nodes.get(str(taker.rate_name)))
    if schedule is not None:
        return _scheduled(reader, reader.schedule(schedule), rate, taker)
    if rate is not None and rate.value is not None:
        return read_rate(reader, rate)
    _refuse_blank(rate)
    return _default_rate(taker)


def read_rate(reader: CallReader, node: Node) -> Any:
    rate = reader.number_or_schedule(node)
    with blaming(node, {}):
        check_rate(str(node.path[-1]), rate)
    return rate


def shapes_its_own_rate(taker: FactoryCall) -> bool:
    """Whether one of our optimizers has a schedule of its own, so that only it can report the rate."""
    is_given = any(taker.arguments.get(key) is not None for key in ("total_steps", "schedule"))
    return is_given and taker.entry.source == "optaxext"


def try_out(call: FactoryCall) -> None:
    """Raises for a bad value in something that may be inherited, whatever rate it gets, if any."""
    try:
        call.make(_ANY_RATE, _lacking(call))
    except ConfigError as error:
        try:
            call.make()
        except ConfigError:
            raise error from error.__cause__


def _lacking(call: FactoryCall) -> list[FactoryCall]:
    """Lists the calls inside `call` that take a rate and were given none."""
    return [each for each in call.walk() if each.rate_name is not None and each.rate_name not in each.nodes]


def _nearest(key: Node | None, argument: Node | None) -> Node | None:
    """Chooses between the key learning_rate and the optimizer's own argument for the rate."""
    if key is None or argument is None:
        return key or argument
    if key.level != argument.level:
        return max(key, argument, key=lambda node: node.level)
    if key.value is not None and argument.value is not None and _differ(key, argument):
        raise _given_twice(key, argument)
    if argument.value is not None or (argument.is_blank and key.value is None):
        return argument
    return key


def _scheduled(reader: CallReader, schedule: FactoryCall, rate: Node | None, optimizer: FactoryCall) -> optax.Schedule:
    """Makes the schedule, with `rate` as its peak unless it has its own."""
    takers = _lacking(schedule)
    if not takers:
        peaks = [call.nodes[call.rate_name] for call in schedule.walk() if call.rate_name is not None]
        if rate is None or rate.value is None or rate.level < schedule.node.level:
            return schedule.make()
        if all(_differ(peak, rate) for peak in peaks):
            raise _given_twice(rate, peaks[0] if peaks else schedule.node)
        return schedule.make()
    takes_any = all(map(takes_schedule, takers))
    if rate is None or rate.value is None:
        _refuse_blank(rate)
        is_relative = takes_any and optimizer.entry.factory is adafactor
        return schedule.make(schedules.relative_step() if is_relative else None, takers)
    peak = read_rate(reader, rate)
    if callable(peak) and not takes_any:
        raise rate.error(
            f"This is a schedule, but {show_path(schedule.node.path)} needs a number as its peak. "
            "Give a number, or set schedule to null."
        )
    return schedule.make(peak, takers)


def _refuse_blank(rate: Node | None) -> None:
    """Raises for a rate that was left blank. It is called where a default rate would take its place."""
    if rate is not None and rate.is_blank:
        raise rate.error("Nothing follows the colon. Give a rate, or write null for the optimizer's default rate.")


def _default_rate(taker: FactoryCall) -> Any:
    """Spells out the optimizer's own default rate where possible, so that the group can report and scale it."""
    if taker.entry.factory is adafactor:
        return schedules.relative_step()
    if taker.entry.factory is optax.scale_by_learning_rate or taker.rate_name in taker.entry.required:
        raise taker.node.error(f"{taker.entry.name} needs a rate. Set learning_rate.")
    default = getattr(taker.entry.parameters.get(str(taker.rate_name)), "default", None)
    if default is None and taker.entry.source == "optax":
        return 1.0
    return default if isinstance(default, int | float) else None


def _refuse_unused(optimizer: FactoryCall, settings: list[Node | None]) -> None:
    if any(call.entry.name == "partition" or call.entry.factory is optax.set_to_zero for call in optimizer.walk()):
        return
    for node in settings:
        if node is not None and node.value is not None and node.level >= optimizer.node.level:
            raise node.error(
                f"Nothing in {show_path(optimizer.node.path)} takes a rate, so this would do nothing. "
                "End the chain with scale_by_learning_rate, or remove this key."
            )


def _differ(one: Node, other: Node) -> bool:
    try:
        return one.value is not other.value and bool(one.value != other.value)
    except (jax.errors.TracerBoolConversionError, TypeError):  # a traced rate is known to equal only itself
        return True


def _given_twice(rate: Node, other: Node) -> ConfigError:
    return rate.error(
        f"The rate is {show(rate.value)} here, but {show_path(other.path)} sets it to {show(other.value)}. Remove one."
    )
