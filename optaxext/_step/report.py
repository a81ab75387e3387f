"""Where a training step's memory goes."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optaxext._advice.mistakes import SetupWarning
from optaxext._attention.fusion import AttentionSite
from optaxext._plan.accelerators import has_bfloat16
from optaxext._plan.prices import cpu_slowness
from optaxext._program.costs import compiled_bytes
from optaxext._step.advice import explained
from optaxext._step.arguments import Adapter
from optaxext._step.breakdown import FROZEN, TEMPORARIES, TRAINED, break_down
from optaxext._step.cards import card_of, usable_bytes
from optaxext._step.holders import HeldArray, largest_arrays
from optaxext._step.pipeline import Outcome
from optaxext._step.relocation import Relocation
from optaxext._step.step import TrainStep
from optaxext._step.tracing import Call
from optaxext._step.whole_step import step_seconds
from optaxext._tree.paths import quote_paths
from optaxext._tree.sizes import size_text

_NO_TRITON_TILES, _NO_BFLOAT16 = "find output tile sizes", "ALG_DOT_BF16"  # words of XLA's errors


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
        param_bytes: All of `params`, trained or not.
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
            device's published speed, or on a CPU that of one timed product. The step is not run, so it is no timing.
        frozen_bytes: The weights that do not train, such as LoRA's base. They may be in `params`, in a further argument
            or in the loss's closure.
        rows: The bytes that the summary lists, by their names there. They add up to `peak_bytes`.
        device: The kind of device that the step was compiled for.
        limit_bytes: The step's `memory_limit` on that device, or None if it has none.
        device_bytes: For a card that `device=` names, the memory that JAX would have on it. Otherwise None.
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
    frozen_bytes: int = 0
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    device: str = ""
    limit_bytes: int | None = None
    device_bytes: int | None = None

    @property
    def fits(self) -> bool:
        """Whether the peak is within `limit_bytes` and `device_bytes`, as far as there are any."""
        return all(bound is None or self.peak_bytes <= bound for bound in (self.limit_bytes, self.device_bytes))

    def __str__(self) -> str:
        lines = [*self._size_lines(), *self._verdicts()]
        lines.append(f"By our estimate, a step takes {self.seconds:.3g} seconds on {self.device}.")
        lines += [*self._leaf_lines(), *map(str, self.attention), *self.measures]
        if self.largest:
            lines.append("The largest temporaries at the peak, by our estimate:")
            lines += [f"  {array}" for array in self.largest[:5]]
        return "\n".join(lines)

    def _size_lines(self) -> list[str]:
        lines = []
        for name, size in (self.rows | {"Peak": self.peak_bytes}).items():
            lines.append(f"{name:<17}{size:>17,} bytes{size_text(size):>13}")
        if weights := self.rows.get(TRAINED, 0) + self.frozen_bytes:
            lines[-1] += f", {self.peak_bytes / weights:.2f} times the weights"
        return lines

    def _verdicts(self) -> Iterator[str]:
        if self.limit_bytes is not None and self.peak_bytes > self.limit_bytes:
            yield f"No plan meets the limit of {size_text(self.limit_bytes)}. This one has the least peak."
        if self.device_bytes is not None:
            verdict = "fits" if self.peak_bytes <= self.device_bytes else "does not fit"
            yield (
                f"The step {verdict} the {size_text(self.device_bytes)} that JAX would have on this card. It takes "
                "75% of a card, unless XLA_CLIENT_MEM_FRACTION sets another share."
            )
            if self.peak_bytes > self.device_bytes and self.limit_bytes is None:
                yield 'Pass memory_limit="device" to train_step, for a plan that needs less.'

    def _leaf_lines(self) -> Iterator[str]:
        total = len(self.in_backward) + len(self.after_backward)
        where = "the backward pass"
        if self.backward_passes > 1:
            where = f"the last of {self.backward_passes} backward passes"
        yield f"Leaves that step inside {where}: {len(self.in_backward)} of {total}."
        paths_by_reason = collections.defaultdict(list)
        for path, reason in self.after_backward.items():
            paths_by_reason[reason].append(path)
        for reason, (first, *others) in paths_by_reason.items():
            yield f"{first} {reason}" + (f" The same holds for {quote_paths(others)}." if others else "")


def describe_step(
    step: jax.stages.Wrapped,
    params: optax.Params,
    state: optax.OptState,
    /,
    *args: Any,
    device: str | jax.Device | None = None,
    **extra: Any,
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
        device: An NVIDIA card to compile for, which this machine need not have: "b200", "h200", "h100", "h100-pcie",
            "a100", "a100-40gb", "l4", "t4", "rtx-4090" or "rtx-3090". It needs the `cards` extra. Limits such as
            "device" and "90%" are then that card's, and arguments on a mesh get as many cards. A `jax.Device` is taken
            too. By default the step is compiled for the devices of its arguments.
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
    call = step.call_on(params, state, args, extra)
    if device is None:
        return _report(step, call)
    relocation = Relocation.to(device, call)
    call = relocation.moved(call)
    if call.options.out_shardings is not None:
        step = TrainStep(call.options)
    with relocation.current_mesh():
        return _report_for_card(step, call)


def _report_for_card(step: TrainStep, call: Call) -> StepReport:
    """Deals with two failures of the GPU compiler, which no other plan would avoid."""
    try:
        with warnings.catch_warnings():
            # The planner would warn of them, and go on to a worse plan.
            warnings.filterwarnings("error", f".*({_NO_TRITON_TILES}|{_NO_BFLOAT16})", SetupWarning)
            return _report(step, call)
    except (jax.errors.JaxRuntimeError, SetupWarning) as error:
        if _NO_BFLOAT16 in str(error) and not has_bfloat16(call.device):
            raise ValueError(
                f"This step asks for bfloat16 products, which {call.device.device_kind} does not have. Compute in "
                "float16, with tx = ox.dynamic_loss_scale(tx)."
            ) from error
        if _NO_TRITON_TILES not in str(error) or call.device in step.devices_without_triton:
            raise
    # On a real card, XLA times its own kernels against cuBLAS, and takes cuBLAS for a shape that they cannot do.
    step.devices_without_triton.add(call.device)
    return _report_for_card(step, call)


def _report(step: TrainStep, call: Call) -> StepReport:
    # The step itself is compiled, so that a later call finds the program ready.
    call, plan, traced = step.described(call.params, call.state, *call.args, **call.keywords)
    compiled, outcome = traced.lower().compile(), Outcome.of(traced.jaxpr)
    rows, param_bytes, state_bytes = break_down(call, traced.jaxpr, compiled)
    temp_bytes = rows[TEMPORARIES]
    seconds = step_seconds(traced.jaxpr, call, temp_bytes, outcome.backward_passes) if plan is None else plan.seconds
    if call.device.platform == "cpu":
        seconds *= cpu_slowness()

    card = card_of(call.device)
    return StepReport(
        param_bytes=param_bytes,
        state_bytes=state_bytes,
        temp_bytes=temp_bytes,
        peak_bytes=compiled_bytes(compiled, traced.jaxpr),
        backward_passes=outcome.backward_passes,
        in_backward=outcome.in_backward,
        after_backward={leaf: explained(reason, call) for leaf, reason in outcome.after_backward.items()},
        largest=largest_arrays(traced.jaxpr, call),
        measures=plan.sentences if plan else (),
        attention=outcome.attention,
        seconds=seconds,
        frozen_bytes=rows.get(FROZEN, 0),
        rows=rows,
        device=call.device.device_kind,
        limit_bytes=plan.limit if plan else None,
        device_bytes=usable_bytes(card) if card else None,
    )
