"""The models and optimizers on which `train_step` is measured, and their targets."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from benchmarks.common.transformer import Shape, Transformer, abstract_inputs

warnings.simplefilter("ignore", ox.SetupWarning)  # about learning, and nothing here learns

RATE = 1e-3
OURS, ADAMW, OPTAX = "train_step", "optax.adamw", "optax.adafactor"
PLAIN: dict[str, Any] = {"in_backward": False, "on_nonfinite": "propagate"}

Wrapper = Callable[[Any], optax.GradientTransformation]


def _guarded(tx: Any) -> optax.GradientTransformation:
    return ox.skip_spikes(optax.chain(optax.clip_by_global_norm(1.0), tx))


def _optax_guarded(tx: Any) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


@dataclasses.dataclass(frozen=True)
class Case:
    """`target` is the greatest peak. `theirs` is how an Optax user would do what `ours` does."""

    target: float
    shape: Shape = dataclasses.field(default_factory=Shape)
    ours: Wrapper = lambda tx: tx
    theirs: Wrapper = lambda tx: tx
    in_backward: Any = "auto"

    def step(self, contender: str, shape: Shape, **options: Any) -> tuple[Any, optax.GradientTransformation]:
        """Optax's optimizers get the plain step."""
        if contender == OURS:
            axes = {"layers/**": ox.Axes(stack=0)} if shape.scanned else ox.Axes()
            tx, own = self.ours(ox.adafactor(RATE, axes=axes)), {"in_backward": self.in_backward}
        else:
            tx, own = self.theirs({ADAMW: optax.adamw, OPTAX: optax.adafactor}[contender](RATE)), PLAIN
        return ox.train_step(Transformer(shape).loss, tx, **own | options), tx

    def report(self, contender: str, shape: Shape, device: Any) -> ox.StepReport:
        (step, tx), (params, batch) = self.step(contender, shape), abstract_inputs(shape)
        sharding = jax.sharding.SingleDeviceSharding(device)
        arguments = params, jax.eval_shape(tx.init, params), batch
        placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
        return ox.describe_step(step, *placed)


CASES = {
    "scanned": Case(1.25),
    "guarded": Case(1.35, ours=_guarded, theirs=_optax_guarded, in_backward=True),
    "unrolled": Case(1.4, Shape(scanned=False)),
    "accumulating": Case(
        2.3,
        ours=lambda tx: ox.accumulate(tx, 8, on_nonfinite="restart"),
        theirs=lambda tx: optax.MultiSteps(tx, 8).gradient_transformation(),
    ),
    "adamw": Case(3.3, ours=lambda _: optax.adamw(RATE)),
    "bfloat16": Case(1.5, Shape(dtype=jnp.bfloat16)),
}
