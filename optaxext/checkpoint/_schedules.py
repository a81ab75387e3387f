"""Schedules across a restore: a restart is kept, and one that has already ended is found."""

import contextlib
from typing import Any

import jax
import numpy as np

from optaxext._protocol.clocks import RestartedRate, count_of, rate_of
from optaxext._protocol.rate_sources import RateSource, recall_source
from optaxext._wrappers.restart import map_states, reads_own_count, with_restart
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._values import is_abstract


def with_restart_fields(like: Any) -> Any:
    """Gives each optimizer in `like` a field for the step at which its schedules were restarted."""

    def widen(state: Any, _: str, is_driven: bool) -> Any:
        if is_driven or not reads_own_count(state):
            return state
        count = count_of(state)
        return with_restart(state, count if is_abstract(count) else jax.numpy.zeros_like(count))

    return map_states(widen, like)


def without_unused_restarts(like: Any, restored: Any) -> Any:
    """Takes those fields out again, except where the optimizer was restarted or `like` has them."""
    originals = iter(_with_rates(like))

    def narrow(state: Any, *_: Any) -> Any:
        if not _has_rate(state):
            return state
        was, rate = rate_of(next(originals)[0]), rate_of(state)
        is_unused = isinstance(rate, RestartedRate) and not to_numpy(rate.restarted_at).any()
        return with_restart(state, None) if is_unused and not isinstance(was, RestartedRate) else state

    return map_states(narrow, restored)


def ended_schedules(like: Any, restored: Any) -> list[str]:
    """A line for each schedule that gives a rate of 0 from the restored step on.

    A group that had stopped before the save is left alone while another trains, as a run may plan it so.
    """
    lines: list[str] = []
    stopped: list[str] = []
    rates = _with_rates(restored)
    for (fresh, group), (state, _) in zip(_with_rates(like), rates, strict=True):
        # A schedule is the user's code, and may need what only the training step has.
        with contextlib.suppress(Exception):
            if (source := recall_source(fresh, group)) and (step := _ended_at(source, fresh, state)):
                line = f'The schedule of group "{group or "default"}" has ended: it is read at {step}, where it is 0'
                (lines if _is_training(state) else stopped).append(line)
    return lines if any(_is_training(state) for state, _ in rates) else lines + stopped


def _is_training(state: Any) -> bool:
    """Whether its last rate before the save was above 0."""
    rate = rate_of(state)
    return bool(to_numpy(rate.latest_rate if isinstance(rate, RestartedRate) else rate).any())


def _ended_at(source: RateSource, fresh: Any, state: Any) -> int | None:
    def rate_at(step: int) -> float:
        return float(source.read(source.owner, jax.numpy.asarray(step, np.int32)))

    step, latest = int(to_numpy(count_of(state, source.clock))), rate_of(state)
    if isinstance(latest, RestartedRate):
        step, latest = step - int(to_numpy(latest.restarted_at)), latest.latest_rate
    if not step or rate_at(step) or rate_at(step + 1) or rate_at(min(2 * step, 2**31 - 1)):
        return None
    first = rate_of(fresh)
    is_another = isinstance(first, jax.Array) and not is_abstract(first) and not _is_near(first, rate_at(0))
    # A schedule may reach 0 a step before the run's end, and in float32 a long cosine does so a little sooner.
    has_just_finished = rate_at(max(step - 2 - step // 1000, 0)) and _is_near(latest, rate_at(step - 1))
    was_ever_on = any(rate_at(step >> halvings) for halvings in range(1, step.bit_length() + 1))
    return step if was_ever_on and not is_another and not has_just_finished else None


def _is_near(recorded: Any, rate: float) -> bool:
    return bool(np.isclose(to_numpy(recorded), rate, rtol=1e-2, atol=0))


def _has_rate(state: Any) -> bool:
    return rate_of(state) is not None and not isinstance(state, RestartedRate)


def _with_rates(tree: Any) -> list[tuple[Any, str]]:
    found = []

    def collect(state: Any, group: str, _: bool) -> Any:
        found.append((state, group))
        return state

    map_states(collect, tree)
    return [(state, group) for state, group in found if _has_rate(state)]
