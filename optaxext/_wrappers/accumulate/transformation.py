"""`accumulate`, which checks its arguments and hands them to an `Accumulator`."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import optax

from optaxext._protocol.filters import accepting_filters
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.checks import check_choice, check_count, check_flag
from optaxext._tree.selectors import Selector, check_selector
from optaxext._wrappers.accumulate.accumulator import Accumulator
from optaxext._wrappers.accumulate.micro_batch import Rule
from optaxext._wrappers.accumulate.options import Measured, NeverShrinking
from optaxext._wrappers.accumulate.preconditioner import divisor_reader
from optaxext._wrappers.accumulate.rules import FixedWindow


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
    this micro-batch. Both may be traced. Other extra arguments reach `inner` from the closing call, but a near miss
    of those two is an error. An `accumulate` inside another takes each outer window with its total weight. Under jit,
    there is no reverse-mode derivative.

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
            inside sees it. Around `dynamic_loss_scale` it is always "emit".
        axis_name: The `pmap` or `shard_map` axis, or axes, along which each device has gradients of its own. The
            window closes when all agree, and only then are gradients summed across them.
        precondition: Angles and noise are those of the gradients over the root of `inner`'s second moments: our
            factored ones or Optax's `nu`. Other leaves are divided by their own RMS.
        never_shrink: The rule cannot close a window that is shorter than one of the last 128.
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
    if ignore is not None:
        check_selector("ignore", ignore)
    check_choice("on_nonfinite", on_nonfinite, ("skip", "restart", "emit"))
    axes = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    accumulator = Accumulator(
        inner=inner,
        rule=decider,
        has_buffer=needs_buffer,
        ignore=ignore,
        on_nonfinite=on_nonfinite,
        axes=axes,
        averaged=tuple(averaged),
        read_divisors=divisor_reader(inner) if precondition else None,
    )
    return transformation(accumulator.init, accumulator.update)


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
