"""The bookkeeping of accumulation: whether a micro-batch counts, and whether it closes the window.

Everything here is a scalar. With an `axis_name` the devices agree on all of it through one small sum.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.control import choose
from optaxext._math.hints import ordered_after
from optaxext._math.norms import all_finite
from optaxext._tree.dtypes import as_float
from optaxext._tree.sharding import make_varying
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule, ask, rule_metrics, tell_closed

_REMEMBERED_WINDOWS = 128
_LONGEST = 2**15 - 1  # a longer window runs whole, and is remembered as this long


class Progress(NamedTuple):
    """What `metrics` reports. It is the same on every device."""

    steps: jax.Array
    batches: jax.Array
    skipped: jax.Array
    stepped: jax.Array
    windows: jax.Array  # the latest lengths, newest first, and 0 where there is none yet
    readings: dict[str, jax.Array]  # the rule's own metrics


class Window(NamedTuple):
    """The open window. With an `axis_name`, `weight` and `rule` are each device's own."""

    size: jax.Array
    weight: jax.Array
    rule: Any


class Verdict(NamedTuple):
    """What becomes of one micro-batch."""

    counts: jax.Array  # whether this device adds it to its buffer
    share: jax.Array  # of this device's mean
    closes: jax.Array
    restarts: jax.Array  # the window ends without a step
    dropped: jax.Array
    accepted: jax.Array
    window: Window  # with this micro-batch in it


def init_window(rule: Rule, axes: tuple[Hashable, ...]) -> tuple[Window, Progress]:
    rule_state = jax.tree.map(jnp.asarray, rule.init())
    steps, batches, skipped, size = (jnp.zeros((), jnp.int32) for _ in range(4))
    windows, readings = jnp.zeros(_REMEMBERED_WINDOWS, jnp.int32), _readings(rule, rule_state, ())
    progress = Progress(steps, batches, skipped, jnp.zeros((), bool), windows, readings)
    return Window(size, *device_local((as_float(0), rule_state), axes)), progress


def device_local(tree: Any, axes: tuple[Hashable, ...]) -> Any:
    """`tree`, typed as differing between devices if this is inside their `shard_map`."""
    bound = set(axes) & set(jax.sharding.get_abstract_mesh().manual_axes)
    return jax.tree.map(lambda leaf: make_varying(leaf, bound), tree)


def judge(
    rule: Rule, window: Window, batch: MicroBatch, flush: Any, *, on_nonfinite: str, axes: tuple[Hashable, ...]
) -> Verdict:
    """Guards the micro-batch, asks the rule, and lets the devices vote."""
    has_weight = (batch.weight > 0) & jnp.isfinite(window.weight + batch.weight)
    is_bad = has_weight & ~all_finite(list(batch.grads.values()))
    # The rule runs even on a micro-batch that is then ignored, and must not divide by its weight of 0.
    weight = jnp.where(has_weight, batch.weight, 1)
    is_done, observed = ask(rule, window.rule, dataclasses.replace(batch, weight=weight))
    objects = has_weight & ~is_done

    has_bad_weight = ~has_weight & (batch.weight != 0)
    votes = [has_weight, is_bad, has_bad_weight, objects, flush, window.size > 0]
    any_weight, any_bad, any_bad_weight, any_objects, any_flush, was_open = _anywhere(votes, axes)
    dropped = any_bad_weight | (any_bad & (on_nonfinite != "emit"))
    accepted = any_weight & ~dropped
    counts = accepted & has_weight
    closes = (accepted & (any_bad | ~any_objects)) | (any_flush & (accepted | was_open))
    restarts, adds = jnp.zeros((), bool), counts
    if on_nonfinite == "restart":
        # The buffer takes the gradient unseen, so this must not depend on it, even by way of a shared vote.
        adds = has_weight & ~_anywhere([has_bad_weight], axes)[0]
        restarts = any_bad & ~any_bad_weight & was_open
        closes &= ~restarts

    total = window.weight + weight
    rule_state = choose(counts & ~any_bad, observed, window.rule)
    new = Window(jnp.where(accepted, batch.k, window.size), jnp.where(counts, total, window.weight), rule_state)
    # Unless the buffer's overwrite waits for the rule, XLA copies the buffer.
    share = ordered_after(jnp.where(window.weight > 0, weight / total, 1), (is_done, observed))
    return Verdict(adds, share, closes, restarts, dropped, accepted, new)


def advance(rule: Rule, verdict: Verdict, progress: Progress, axes: tuple[Hashable, ...]) -> tuple[Window, Progress]:
    """The window and the counters that the next micro-batch meets."""

    def count(counter: jax.Array, flag: jax.Array) -> jax.Array:
        return jnp.where(flag, optax.safe_increment(counter), counter)

    window, closes = verdict.window, verdict.closes
    earlier, newest = lengths(progress.windows), jnp.minimum(window.size, _LONGEST)
    windows = jnp.where(closes, jnp.concatenate([newest[None], earlier[:-1]]), earlier)
    closed = tell_closed(rule, window.rule)
    window = choose(closes | verdict.restarts, Window(jnp.zeros_like(window.size), as_float(0), closed), window)
    return window, Progress(
        steps=count(progress.steps, closes),
        batches=count(progress.batches, verdict.accepted),
        skipped=count(progress.skipped, verdict.dropped),
        stepped=closes,
        windows=windows,
        readings=_readings(rule, window.rule, axes),
    )


def lengths(windows: jax.Array) -> jax.Array:
    """Clears the higher bits, which a state from before 0.3.0 has if Flax or Orbax restored it without `upgrade`."""
    return windows & _LONGEST


def progress_metrics(progress: Progress) -> dict[str, jax.Array]:
    # The last axis, since pmap and vmap put theirs in front.
    windows = as_float(lengths(progress.windows))
    readings = {
        "steps": progress.steps,
        "batches": progress.batches,
        "skipped": progress.skipped,
        "stepped": progress.stepped.astype(jnp.int32),
        "window": lengths(progress.windows)[..., 0],
        "mean_window": jnp.sum(windows, -1) / jnp.maximum(jnp.sum(jnp.sign(windows), -1), 1),
    }
    return {f"accumulate/{name}": value for name, value in (progress.readings | readings).items()}


def _anywhere(flags: list[Any], axes: tuple[Hashable, ...]) -> jax.Array:
    votes = jnp.stack([jnp.asarray(flag, jnp.int32) for flag in flags])
    return (lax.psum(device_local(votes, axes), axes) if axes else votes) > 0


def _readings(rule: Rule, state: Any, axes: tuple[Hashable, ...]) -> dict[str, jax.Array]:
    readings = {name: jnp.copy(as_float(value)) for name, value in rule_metrics(rule, state).items()}
    return lax.pmean(device_local(readings, axes), axes) if axes and readings else readings
