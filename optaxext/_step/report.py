"""Where a training step's memory goes."""

import dataclasses
import math
from typing import Any

import jax
import optax

from optaxext._attention.choice import Target
from optaxext._attention.fusion import AttentionSite, fuse_graph
from optaxext._program.costs import compiled_bytes
from optaxext._program.graph import Graph
from optaxext._step.arguments import Adapter
from optaxext._step.holders import HeldArray, largest_arrays
from optaxext._step.pipeline import Outcome
from optaxext._step.step import TrainStep
from optaxext._step.tracing import Call
from optaxext._step.whole_step import prices_for, step_seconds
from optaxext._tree.paths import quote_paths


@dataclasses.dataclass(frozen=True)
class StepReport:
    """The compiler's figures for one device. Printing it gives a summary.

    ```python
    import jax.numpy as jnp, optax, optaxext as ox

    params, tx = {"kernel": jnp.ones((64, 64))}, optax.sgd(0.1)
    step = ox.train_step(lambda params, x: jnp.mean((x @ params["kernel"]) ** 2), tx)
    report = ox.describe_step(step, params, tx.init(params), jnp.ones((512, 64)))
    assert report.param_bytes + report.temp_bytes <= report.peak_bytes
    for array in report.largest:
        print(array.shape, array.bytes, array.what)
    ```

    Attributes:
        param_bytes: The parameters.
        state_bytes: The optimizer's state.
        temp_bytes: The temporaries: activations, and the gradients that are alive at one time.
        peak_bytes: The arguments, temporaries and results, with donated arrays counted once, and closed-over arrays.
        backward_passes: 1, and one more for each global reduction of the gradients that depends on the one before.
        in_backward: The paths of the leaves that step inside the backward pass. A stack of layers is here only if its
            whole gradient never exists.
        after_backward: The others, each with the reason. A leaf that no gradient moves is in neither.
        largest: The temporaries that hold the peak, largest first, each with its `shape`, `bytes` and `what` it is.
            This is our estimate, and not the compiler's.
        measures: What `memory_limit` did and the arithmetic that it adds, in sentences.
        attention: Each place in the source that computes attention: `where` it is, its `kernel` and the `reason`. The
            kernel is "cudnn", "splash", "blocks", or None if it runs as written. Empty with `fuse_attention=False`.
        seconds: Our estimate of a step's time on its device, from the step's arithmetic and memory traffic and the
            device's published speed. Nothing is run, so it is no timing.
    """

    param_bytes: int
    state_bytes: int
    temp_bytes: int
    peak_bytes: int
    backward_passes: int
    in_backward: tuple[str, ...]
    after_backward: dict[str, str]
    largest: tuple[HeldArray, ...] = ()
    measures: tuple[str, ...] = ()
    attention: tuple[AttentionSite, ...] = ()
    seconds: float = 0.0

    def __str__(self) -> str:
        sizes = {"Parameters": self.param_bytes, "Optimizer state": self.state_bytes, "Temporaries": self.temp_bytes}
        lines = [f"{name:<16}{size:>18,} bytes" for name, size in (sizes | {"Peak": self.peak_bytes}).items()]
        if self.param_bytes:
            lines[-1] += f", {self.peak_bytes / self.param_bytes:.2f} times the parameters"
        lines.append(f"By our estimate, a step takes {self.seconds:.3g} seconds.")
        total = len(self.in_backward) + len(self.after_backward)
        passes = (
            "the backward pass" if self.backward_passes == 1 else f"the last of {self.backward_passes} backward passes"
        )
        lines.append(f"Leaves that step inside {passes}: {len(self.in_backward)} of {total}.")
        for reason in dict.fromkeys(self.after_backward.values()):
            first, *others = (path for path, own in self.after_backward.items() if own == reason)
            lines.append(f"{first} {reason}" + (f" The same holds for {quote_paths(others)}." if others else ""))
        lines += [*map(str, self.attention), *self.measures]
        if self.largest:
            lines += [
                "The largest temporaries at the peak, by our estimate:",
                *(f"  {each}" for each in self.largest[:5]),
            ]
        return "\n".join(lines)


def describe_step(
    step: jax.stages.Wrapped, params: optax.Params, state: optax.OptState, /, *args: Any, **extra: Any
) -> StepReport:
    """Compiles a step from `train_step` for these arguments, which may be abstract, and runs nothing.

    If no plan fits the step's `memory_limit`, the report is that of the plan with the least peak.

    ```python
    import jax, jax.numpy as jnp, optax, optaxext as ox

    params, tx = {"kernel": jax.ShapeDtypeStruct((512, 512), jnp.float32)}, optax.adam(1e-3)
    step = ox.train_step(lambda params, x: jnp.mean((x @ params["kernel"]) ** 2), tx)
    report = ox.describe_step(step, params, jax.eval_shape(tx.init, params), jnp.ones((8, 512)))
    assert report.param_bytes == 2**20 and report.in_backward == ("kernel",)
    ```

    Args:
        step: What `train_step` returned. That of `nnx.train_step` takes the model and its optimizer next.
        params: The parameters, as the step takes them.
        state: The optimizer's state.
        *args: The step's other arguments.
        **extra: Its keyword arguments.

    Returns:
        A `StepReport`.
    """
    if isinstance(step, Adapter):
        step, params, state, args, extra = step.adapted(params, state, *args, **extra)  # type: ignore[assignment]
    if not isinstance(step, TrainStep):
        raise ValueError(
            f"step must come from train_step, got {step!r}. For the plain step, pass it in_backward=False."
        )
    # The step itself is compiled, so that a later call finds the program ready.
    call, plan, traced = step.described(params, state, *args, **extra)
    compiled, outcome = traced.lower().compile(), Outcome.of(traced.jaxpr)
    try:
        shardings = compiled.input_shardings[0]
    except ValueError:  # JAX counts a mutable array that the loss closes over as one more argument, and then fails
        shardings = jax.tree.map(lambda _: None, (call.params, state))
    temp_bytes = compiled.memory_analysis().temp_size_in_bytes
    if plan is None:
        seconds = prices_for(call).slowness * step_seconds(traced.jaxpr, call, temp_bytes, outcome.backward_passes)
    else:
        seconds = plan.seconds
    return StepReport(
        param_bytes=_bytes_on_one_device(call.params, shardings[0]),
        state_bytes=_bytes_on_one_device(state, shardings[1]),
        temp_bytes=temp_bytes,
        peak_bytes=compiled_bytes(compiled, traced.jaxpr),
        backward_passes=outcome.backward_passes,
        in_backward=outcome.in_backward,
        after_backward={leaf: str(reason) for leaf, reason in outcome.after_backward.items()},
        largest=largest_arrays(traced.jaxpr, call),
        measures=plan.sentences if plan else (),
        attention=_attention_sites(call, is_fused=plan is None or plan.measures.fuses_attention),
        seconds=seconds,
    )


def _attention_sites(call: Call, is_fused: bool) -> tuple[AttentionSite, ...]:
    if call.attention_device is None:
        return ()

    def loss(*flat: Any) -> list[Any]:
        own = call.on(flat)
        return jax.tree.leaves(own.output(own.params))

    graph = Graph.of(jax.make_jaxpr(loss)(*map(jax.typeof, jax.tree.leaves(call.traced))))
    sites = fuse_graph(graph, Target(call.attention_device))[1]
    reason = "No plan fits the memory limit with it fused."
    return tuple(site if is_fused or site.kernel is None else AttentionSite(site.where, None, reason) for site in sites)


def _bytes_on_one_device(tree: Any, shardings: Any) -> int:
    def size(leaf: Any, sharding: jax.sharding.Sharding | None) -> int:
        # An argument that the step never reads has no sharding in the compiled program.
        kind, sharding = jax.typeof(leaf), sharding or getattr(leaf, "sharding", None)
        return int(math.prod(sharding.shard_shape(kind.shape) if sharding else kind.shape) * kind.dtype.itemsize)

    return sum(jax.tree.leaves(jax.tree.map(size, tree, shardings)))
