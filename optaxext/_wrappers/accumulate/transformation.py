"""Gradient accumulation in one buffer, with the inner optimizer run once a window.

The buffer holds the window's weighted mean. When the window closes, the inner update overwrites it in place, and the
next window's first micro-batch overwrites that. So a step stores nothing else of the parameters' size.
"""

import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.angles import add_to_mean
from optaxext._math.control import as_flag, branch, overwrite_if
from optaxext._math.reads import scale
from optaxext._program.zeros import constant_zeros
from optaxext._protocol.data_clock import WindowInfo, as_weight
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation, dense_gradients, init_inner, update_inner, zero_updates
from optaxext._tree.checks import check_choice, check_count, check_flag
from optaxext._tree.dtypes import as_float, cast_like, is_trainable, update_dtype
from optaxext._tree.memory import on_device, placed_like
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import Selector, check_selector, require_match, select
from optaxext._tree.sharding import refuse_split, zeros_for
from optaxext._wrappers.accumulate.group_weights import (
    GroupWeights,
    lengths,
    missed_keys,
    weight_unit,
    with_weight_unit,
)
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule
from optaxext._wrappers.accumulate.options import Measured, NeverShrinking
from optaxext._wrappers.accumulate.preconditioner import divisor_reader
from optaxext._wrappers.accumulate.rules import FixedWindow
from optaxext._wrappers.accumulate.state import AccumulateState, assemble
from optaxext._wrappers.accumulate.tally import Tally, init_tally, next_span, widened
from optaxext._wrappers.accumulate.window import Verdict, advance, device_local, init_window, judge
from optaxext._wrappers.joined_devices import joined_axes
from optaxext._wrappers.partition.active_groups import active_groups_reader

Arrays = dict[str, jax.Array]
InnerStep = Callable[[Arrays, Any], tuple[Arrays, Any]]


@accepting_filters
def accumulate(
    inner: optax.GradientTransformation,
    rule: int | optax.Schedule | Rule,
    *,
    ignore: "Selector | None" = None,
    on_nonfinite: Literal["skip", "restart", "emit"] = "skip",
    axis_name: Hashable | None = None,
    precondition: bool = False,
    never_shrink: bool = False,
    measure: bool = False,
    average: str | Sequence[str] = (),
) -> optax.GradientTransformationExtraArgs:
    """Returns zero updates until a window of micro-batches closes, then runs `inner` once on their weighted mean.

    `update` takes `weight`, what the micro-batch's loss was averaged over, and `flush`, which closes the window after
    this micro-batch. Both may be traced. Other extra arguments reach `inner` from the closing call.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    params = {"bias": jnp.zeros(())}
    tx = ox.accumulate(optax.sgd(1.0), 2)
    updates, state = tx.update({"bias": 1.0}, tx.init(params), params, weight=1)
    updates, state = tx.update({"bias": 3.0}, state, params, weight=9)
    assert jnp.isclose(updates["bias"], -2.8)
    ```

    Args:
        inner: Any transformation. Its schedules count closed windows, unless a `Group` has another `clock`.
        rule: A number of micro-batches, a schedule of closed windows that gives one, or a `Rule`, such as
            `AngleThreshold`, `GradientDirection`, `NoiseScale` or `Seesaw`.
        ignore: A selector. Its leaves get no buffer, count in neither the rule nor the guard, and reach `inner` as 0.
        on_nonfinite: "skip" drops and counts a non-finite micro-batch. "restart" drops its window with it, which
            lets `train_step` add each layer's gradient at once. "emit" closes the window on it, so that a loss scaler
            inside sees it.
        axis_name: The `pmap` or `shard_map` axis, or axes, along which each device has gradients of its own. The
            window closes when all agree, and only then are gradients summed across them.
        precondition: Angles and noise are those of the gradients over the root of `inner`'s second moments.
        never_shrink: The rule cannot close a window that is shorter than an earlier one.
        measure: `metrics` reports the angle and the noise scale, whatever the rule.
        average: The names of scalar extra arguments, such as "value", that reach `inner` as the window's weighted mean.

    Returns:
        A transformation to call once for each micro-batch.
    """
    inner = as_transformation("inner", inner)
    needs_buffer = not (isinstance(rule, numbers.Real) and rule == 1)
    for name, flag in {"precondition": precondition, "never_shrink": never_shrink, "measure": measure}.items():
        check_flag(name, flag)
    if measure and not needs_buffer:
        raise ValueError("measure compares the micro-batches of a window, so it needs a window of 2 or more. Pass one.")
    decider: Rule = NeverShrinking(_as_rule(rule)) if never_shrink else _as_rule(rule)
    decider = Measured(decider) if measure else decider
    averaged = [average] if isinstance(average, str) else average
    if not (isinstance(averaged, Sequence) and all(isinstance(name, str) for name in averaged)):
        raise ValueError(f'average must name extra arguments of update, got {average!r}. Pass "value", say.')
    read_groups, read_divisors = active_groups_reader(inner), divisor_reader(inner)
    if ignore is not None:
        check_selector("ignore", ignore)
    check_choice("on_nonfinite", on_nonfinite, ("skip", "restart", "emit"))
    axes = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def watched(leaves: Mapping[str, Any]) -> list[str]:
        ignored = set() if ignore is None else select(ignore, leaves)
        return [path for path, leaf in leaves.items() if path not in ignored and leaf.size]

    def init(leaves: Leaves) -> AccumulateState:
        if ignore is not None and ignore != []:
            require_match("ignore", ignore, leaves.selectable)
        paths = watched(leaves.arrays) if needs_buffer else []
        buffer = {path: zeros_for(leaves.nodes[path], update_dtype(leaves.arrays[path])) for path in paths}
        window, progress = init_window(decider, axes)
        inner_state = init_inner(inner, leaves, leaves.arrays)
        extras = {name: as_float(0) for name in [*averaged, *missed_keys(inner_state)]}
        buffer, extras = device_local((buffer, extras), axes)
        return assemble(buffer, window, progress, inner_state, init_tally(inner_state, window.rule), extras)

    def update(
        inputs: Inputs, state: Any, /, *, weight: Any = 1.0, flush: Any = False, **extra: Any
    ) -> tuple[Any, Any]:
        refuse_split("accumulate", inputs.grads, inputs.params, replicas=axes)
        _refuse_typos(extra.keys() - set(averaged), inner)
        window, progress, tally = state.window, state.progress, getattr(state, "tally", None)
        weight, span = inputs.context.window or (weight, tally and next_span(tally, window, progress, weight, axes))
        over_devices, unit = functools.partial(_over, axes), as_float(1)
        if inputs.context.window:
            unit = weight_unit(progress.windows, progress.batches == 0, over_devices(weight) / over_devices(unit))
            weight /= unit
        groups = read_groups(inputs, state.inner, extra)
        dense = groups.counted(dense_gradients(inputs))
        grads = {path: dense[path] for path in watched(inputs.stored.arrays)}
        means = _read_buffer(state, grads) if needs_buffer else zero_updates(inputs, grads)

        shown = {path: grad for path, grad in grads.items() if path not in groups.frozen}
        k, earlier = optax.safe_increment(window.size), groups.counted({path: means[path] for path in shown})
        longest, divisors = jnp.max(lengths(progress.windows)), None
        if precondition:
            divisors = read_divisors(inputs, state.inner, shown)
        batch = MicroBatch(k, progress.steps, as_weight(weight), window.weight, shown, earlier, longest, span, divisors)
        voters = tuple(
            dict.fromkeys((*axes, *joined_axes(inner, inputs, state.inner, extra | dict.fromkeys(averaged, unit))))
        )
        verdict = judge(decider, window, batch, as_flag("flush", flush), on_nonfinite=on_nonfinite, axes=voters)

        missed = {key: share for key, share in getattr(state, "extras", {}).items() if key not in averaged}
        group_weights = GroupWeights.after(groups, progress.windows, missed, batch, verdict.share, verdict.counts)
        if on_nonfinite == "restart":  # the state stays finite, although the window is lost
            grads = {path: jnp.where(jnp.isfinite(grad), grad, 0) for path, grad in grads.items()}
        shares = dict.fromkeys(grads, verdict.share) | group_weights.shares
        means = {path: add_to_mean(means[path], grads[path], shares[path], verdict.counts) for path in grads}
        extras = {name: _averaged(name, extra, state.extras[name], verdict) for name in averaged}
        span = widened(tally, window, span, verdict) if tally and span else None
        own, total = verdict.window.weight, over_devices(verdict.window.weight)
        passed = extra | {name: over_devices(mean * (own / total)) for name, mean in extras.items()}
        passed |= group_weights.active(over_devices)

        def step(means: Arrays, inner_state: Any) -> tuple[Arrays, Any]:
            ignored = zero_updates(inputs, [path for path in dense if path not in means])
            if voters != axes:  # another device may close a window in which this one had no data
                means = {path: jnp.where(total > 0, mean, 0) for path, mean in means.items()}
            steps, new = update_inner(
                inner, inputs, ignored | means, inner_state, passed, window=WindowInfo(total * unit, span)
            )
            return steps, cast_like(new, jax.tree.map(_unless_nan, new, inner_state)) if on_nonfinite == "emit" else new

        if axes:
            steps, inner_state = _close_across_devices(step, means, state.inner, verdict, inputs, axes)
        else:
            steps, means, inner_state = _close_in_place(step, means, state.inner, verdict, inputs)
        window, progress = advance(decider, verdict, progress, axes)
        windows, missed = group_weights.record(progress.windows, total, window.size > 0, over_devices)
        extras |= device_local(missed, axes)
        windows = with_weight_unit(windows, unit) if inputs.context.window else windows
        buffer, progress = {path: means[path] for path in state.buffer}, progress._replace(windows=windows)
        if on_nonfinite == "emit":
            buffer = {path: jnp.where(jnp.isfinite(mean), mean, 0) for path, mean in buffer.items()}
        return steps, assemble(buffer, window, progress, inner_state, Tally(*span) if span else None, extras)

    return transformation(init, update)


def _as_rule(rule: Any) -> Rule:
    if isinstance(rule, type):
        raise ValueError(f"rule is the class {rule.__name__}. Call it: {rule.__name__}().")
    if hasattr(rule, "observe") and hasattr(rule, "init"):
        return rule
    if not callable(rule):
        if not isinstance(rule, numbers.Number | str) and not hasattr(rule, "dtype"):
            raise ValueError(
                f"rule must be a number of micro-batches, a schedule, or an object with init and observe methods, "
                f"got {rule!r}. Pass 8 or AngleThreshold(), say."
            )
        check_count("rule", rule, 1, hint="Pass the number of micro-batches in a window.")
    return FixedWindow(rule)


def _refuse_typos(names: set[str], inner: optax.GradientTransformationExtraArgs) -> None:
    """A misspelt `weight` or `flush` would be passed on, and ignored there. One that `inner` names is its own."""
    for name in sorted(names):
        meant = difflib.get_close_matches(name.lower(), ("weight", "flush"), n=1, cutoff=0.8)
        if meant and name not in inspect.signature(inner.update).parameters:
            raise ValueError(
                f"accumulate does not read {name}=. Did you mean {meant[0]}=? If it is for the optimizer inside, give "
                "it a name that is less alike."
            )


def _averaged(name: str, extra: Mapping[str, Any], mean: jax.Array, verdict: Verdict) -> jax.Array:
    if extra.get(name) is None or jnp.ndim(extra[name]):
        raise ValueError(f"average names {name!r}, so update needs one number for it. Pass {name}= on every call.")
    return add_to_mean(mean, as_float(extra[name]), verdict.share, verdict.counts & verdict.accepted)


def _unless_nan(new: jax.Array, old: jax.Array) -> jax.Array:
    """A bad gradient that nothing inside has dropped then leaves the moments as they were."""
    return (
        placed_like(old, jnp.where(jnp.isnan(on_device(new)), on_device(old), on_device(new)))
        if is_trainable(new)
        else new
    )


def _over(axes: tuple[Hashable, ...], amount: jax.Array) -> jax.Array:
    """The sum over the devices."""
    return lax.psum(device_local(amount, axes), axes) if axes else amount


def _read_buffer(state: AccumulateState, grads: Arrays) -> Arrays:
    shapes = {path: grad.shape for path, grad in grads.items()}
    check_state_shapes("accumulate", dict.fromkeys(state.buffer, "no buffer") | shapes, state.buffer)
    return state.buffer


def _close_in_place(
    step: InnerStep, means: Arrays, inner_state: Any, verdict: Verdict, inputs: Inputs
) -> tuple[Arrays, Arrays, Any]:
    """The updates, what the buffer now holds, and the inner state."""
    # Weight decay may move an ignored leaf, so its update leaves the loop too, unless it is sure to be zero.
    ignored = inputs.subjects.keys() - means.keys()
    moving = sorted(ignored and ignored - constant_zeros(lambda: step(means, inner_state)[0]))

    def overwrite(carry: tuple[Arrays, Any]) -> tuple[Arrays, Any]:
        updates, new_state = step({path: carry[0][path] for path in means}, carry[1])
        return {path: updates[path] for path in carry[0]}, new_state

    held, inner_state = overwrite_if(verdict.closes, overwrite, (means | zero_updates(inputs, moving), inner_state))
    return {path: jnp.where(verdict.closes, update, 0) for path, update in held.items()}, held, inner_state


def _close_across_devices(
    step: InnerStep, means: Arrays, inner_state: Any, verdict: Verdict, inputs: Inputs, axes: tuple[Hashable, ...]
) -> tuple[Arrays, Any]:
    """The updates are the same on every device and the buffers are not, so here they cannot share memory."""

    def close() -> tuple[Arrays, Any]:
        weight = device_local(verdict.window.weight, axes)
        share = weight / lax.psum(weight, axes)
        parts = {path: jnp.where(weight > 0, scale(mean, share), 0) for path, mean in means.items()}
        return step(lax.psum(parts, axes), inner_state)

    return branch(verdict.closes, close, lambda: (zero_updates(inputs, inputs.subjects), inner_state))
