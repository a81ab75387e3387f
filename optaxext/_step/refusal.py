"""The error for a step that no plan can fit, which says what holds the memory."""

from collections.abc import Callable
from typing import Any

import jax

from optaxext._step.advice import explained
from optaxext._step.estimates import argument_bytes
from optaxext._step.holders import largest_arrays
from optaxext._step.pipeline import Outcome
from optaxext._step.planner import Plan
from optaxext._step.tracing import Call
from optaxext._step.whole_step import shard_bytes
from optaxext._tree.sizes import size_text


class MemoryLimitError(ValueError):
    """No plan fits the step's `memory_limit`. Nothing has been donated.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    def loss_fn(kernel, x):
        return jnp.mean((x @ kernel) ** 2)

    kernel, x, tx = jnp.ones((64, 64)), jnp.ones((8, 64)), optax.sgd(0.1)
    try:
        ox.train_step(loss_fn, tx, memory_limit="1KiB")(kernel, tx.init(kernel), x)
    except ox.MemoryLimitError as error:
        step = ox.train_step(loss_fn, tx, memory_limit=error.least_bytes)
    kernel, state, loss = step(kernel, tx.init(kernel), x)
    ```

    Args:
        message: What holds the memory, and the remedies.
        least_bytes: The least peak, or a function that finds it.
    """

    def __init__(self, message: str, least_bytes: int | Callable[[], float]) -> None:
        super().__init__(message)
        self._least_bytes = least_bytes

    @property
    def least_bytes(self) -> int:
        """The least `memory_limit` that is met. If the arguments alone exceed the limit, reading this compiles."""
        if callable(self._least_bytes):
            self._least_bytes = int(self._least_bytes())
        return self._least_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.least_bytes)


def arguments_too_large(call: Call, limit: int, find_least_bytes: Callable[[], float]) -> MemoryLimitError:
    """Makes the error for a limit that the arguments alone exceed, which needs no compile."""
    lines = [
        f"memory_limit is {size_text(limit)}, but the arguments alone take {size_text(argument_bytes(call))}.",
        _argument_sizes(call),
        "Nothing was compiled. This error's least_bytes finds the least peak, and describe_step lists the largest "
        "temporaries too.",
        _remedies(call),
    ]
    return MemoryLimitError("\n".join(lines), find_least_bytes)


def no_plan_fits(call: Call, plan: Plan, closed: Any) -> MemoryLimitError:
    """Makes the error from the plan with the least peak, and the step's jaxpr under that plan."""
    lines = [
        f"memory_limit is {size_text(plan.limit)}, but the least peak found is {size_text(plan.peak_bytes)} "
        f"({plan.peak_bytes:,} bytes).",
        _argument_sizes(call),
        "By our estimate, the largest temporaries are:",
    ]
    lines += [f"  {array}" for array in largest_arrays(closed, call)[:5]]
    if late := Outcome.of(closed).after_backward:
        path, reason = next(iter(late.items()))
        lines.append(f"{path} {explained(reason, call)}")
    lines.append(_remedies(call))
    return MemoryLimitError("\n".join(lines), plan.peak_bytes)


def _argument_sizes(call: Call) -> str:
    def size(tree: Any) -> str:
        return size_text(sum(map(shard_bytes, jax.tree.leaves(tree))))

    params, state, *others = call.traced
    return (
        f"The parameters take {size(params)} and the optimizer's state {size(state)}. The other arguments, such as the "
        f"batch and a frozen model, take {size(others)}."
    )


def _remedies(call: Call) -> str:
    text = (
        "Raise memory_limit, or use a smaller batch, bfloat16 weights, an optimizer with less state, or more devices."
    )
    return text if call.options.donate else f"{text} With donate=False the parameters and the state exist twice."
