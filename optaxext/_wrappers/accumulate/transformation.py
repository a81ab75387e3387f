"""Gradient accumulation in one buffer, with the inner optimizer run once a window.

The buffer holds the window's weighted mean. When the window closes, the inner update overwrites it in place, and the
next window's first micro-batch overwrites that. So a step stores nothing else of the parameters' size.
"""

import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optaxext._math.angles import add_to_mean
from optaxext._math.control import as_flag, branch, overwrite_if
from optaxext._math.jaxprs import constant_zeros
from optaxext._math.reads import scale
from optaxext._protocol.descriptions import describes
from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.inputs import Inputs, check_state_shapes
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation, dense_gradients, init_inner, update_inner, zero_updates
from optaxext._tree.checks import check_choice, check_count
from optaxext._tree.dtypes import update_dtype
from optaxext._tree.paths import Leaves
from optaxext._tree.selectors import Selector, check_selector, require_match, select
from optaxext._tree.sharding import refuse_split, zeros_for
from optaxext._wrappers.accumulate.micro_batch import MicroBatch, Rule
from optaxext._wrappers.accumulate.rules import FixedWindow
from optaxext._wrappers.accumulate.window import (
    Progress,
    Verdict,
    Window,
    advance,
    as_weight,
    device_local,
    init_window,
    judge,
    progress_metrics,
)

Arrays = dict[str, jax.Array]
InnerStep = Callable[[Arrays, Any], tuple[Arrays, Any]]


@describes(
    mirrors=("buffer",),
    buffers=("buffer",),
    inner=("inner",),
    metrics=lambda state: progress_metrics(state.progress),
    gate=lambda old, new: new.progress.steps != old.progress.steps,
    whole=("window", "progress"),
    optional=True,
    first={"*": 0},
    records=("progress/readings",),
    layouts=("window/rule", "progress/readings"),
    filled=("window/size",),
)
class AccumulateState(NamedTuple):
    """`buffer` is keyed by parameter path. It means nothing while `window.weight` is 0."""

    buffer: Arrays
    window: Window
    progress: Progress
    inner: Any


@accepting_filters
def accumulate(
    inner: optax.GradientTransformation,
    rule: int | optax.Schedule | Rule,
    *,
    ignore: "Selector | None" = None,
    on_nonfinite: Literal["skip", "restart", "emit"] = "skip",
    axis_name: Hashable | None = None,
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
        inner: Any transformation. Its schedules count closed windows.
        rule: A number of micro-batches, a schedule of closed windows that gives one, or a `Rule`, such as
            `AngleThreshold`, `GradientDirection` or `NoiseScale`.
        ignore: A selector. Its leaves get no buffer, count in neither the rule nor the guard, and reach `inner` as 0.
        on_nonfinite: "skip" drops and counts a non-finite micro-batch. "restart" drops its window with it, which
            lets `train_step` add each layer's gradient at once. "emit" closes the window on it, so that a loss scaler
            inside sees it.
        axis_name: The `pmap` or `shard_map` axis, or axes, along which each device has gradients of its own. The
            window closes when all agree, and only then are gradients summed across them.
    """
    inner = as_transformation("inner", inner)
    needs_buffer = not (isinstance(rule, numbers.Real) and rule == 1)
    decider = _as_rule(rule)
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
        return AccumulateState(device_local(buffer, axes), window, progress, init_inner(inner, leaves, leaves.arrays))

    def update(
        inputs: Inputs, state: AccumulateState, /, *, weight: Any = 1.0, flush: Any = False, **extra: Any
    ) -> tuple[Arrays, AccumulateState]:
        refuse_split("accumulate", inputs.grads, inputs.params, replicas=axes)
        dense = dense_gradients(inputs)
        grads = {path: dense[path] for path in watched(inputs.stored.arrays)}
        means = _read_buffer(state, grads) if needs_buffer else zero_updates(inputs, grads)
        window, progress = state.window, state.progress

        k = optax.safe_increment(window.size)
        batch = MicroBatch(k, progress.steps, as_weight(weight), window.weight, grads, means)
        verdict = judge(decider, window, batch, as_flag("flush", flush), on_nonfinite=on_nonfinite, axes=axes)
        if on_nonfinite == "restart":  # the state stays finite, although the window is lost
            grads = {path: jnp.where(jnp.isfinite(grad), grad, 0) for path, grad in grads.items()}
        means = {path: add_to_mean(means[path], grads[path], verdict.share, verdict.counts) for path in grads}

        def step(means: Arrays, inner_state: Any) -> tuple[Arrays, Any]:
            ignored = zero_updates(inputs, [path for path in dense if path not in means])
            return update_inner(inner, inputs, ignored | means, inner_state, extra)

        if axes:
            steps, inner_state = _close_across_devices(step, means, state.inner, verdict, inputs, axes)
        else:
            steps, means, inner_state = _close_in_place(step, means, state.inner, verdict, inputs)
        buffer = {path: means[path] for path in state.buffer}
        return steps, AccumulateState(buffer, *advance(decider, verdict, progress, axes), inner_state)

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
