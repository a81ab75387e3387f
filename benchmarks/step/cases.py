"""A model, its batch and its limit, and the steps that are compared on it."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from benchmarks.common.transformer import Shape
from benchmarks.language_models import LLAMA_8B, Decoder

GIB, MIB, RATE = 2**30, 2**20, 1e-3
OURS, BY_HAND, OPTAX, ADAMW = "train_step", "train_step, remat by hand", "optax.adafactor", "optax.adamw"
PLAIN: dict[str, Any] = {"in_backward": False, "on_nonfinite": "propagate"}
HALF = {"weights": jnp.bfloat16, "compute": jnp.bfloat16}

Tx = optax.GradientTransformation
Value = TypeVar("Value")


class Row(NamedTuple):
    """What a part yields: a name, its figures, and whether each of its targets is met."""

    name: str
    figures: dict[str, Any]
    met: dict[str, bool]


def chosen(args: argparse.Namespace, rows: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    """Yields the rows that `--only` names, or else all."""
    if unknown := set(args.only or ()) - set(rows):
        raise SystemExit(f"--only: there is no row {', '.join(sorted(unknown))}. The rows are {', '.join(rows)}.")
    for name in args.only or rows:
        yield name, rows[name]


def clipped(tx: Tx) -> Tx:
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def unchanged(tx: Tx) -> Tx:
    return tx


@dataclasses.dataclass(frozen=True)
class Case:
    """OURS trains the model as it is written, under the limit. The others get it with remat by hand, and no limit.

    Attributes:
        limit: In bytes on each of the `devices`, between which the weights and the batch are split.
        chip: What `report` compiles for: "cpu", "v5e" or a card's name.
        ours: Makes our optimizer from a rate and axes.
        wrap: Goes around our optimizer.
        wrap_peer: Goes around Optax's, and is how its users would do the same.
    """

    model: Decoder | Shape
    sequences: int = 1
    length: int = 2048
    limit: float | None = None
    chip: str = "h100"
    devices: int = 1
    ours: Callable[..., Tx] = ox.adafactor
    wrap: Callable[[Tx], Tx] = unchanged
    wrap_peer: Callable[[Tx], Tx] = unchanged
    in_backward: bool | str = "auto"

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def with_model(self, **changes: Any) -> "Case":
        return self.but(model=dataclasses.replace(self.model, **changes))

    def with_clip(self) -> "Case":
        return self.but(wrap=clipped, wrap_peer=clipped)

    def optimizer(self, contender: str = OURS) -> Tx:
        if contender == OPTAX:
            return self.wrap_peer(optax.adafactor(RATE))
        if contender == ADAMW:
            return self.wrap_peer(optax.adamw(RATE))
        return self.wrap(self.ours(RATE, axes={"layers/**": ox.Axes(stack=0)} if self.model.scanned else ox.Axes()))

    def step(self, contender: str = OURS, **options: Any) -> Any:
        """Optax's optimizers get the plain step, and on a language model its attention as it is written."""
        own: dict[str, Any] = {"in_backward": self.in_backward}
        if contender == OURS:
            return ox.train_step(self.model.loss, self.optimizer(), memory_limit=self.limit, **own | options)
        if contender != BY_HAND:
            own = PLAIN | {"fuse_attention": isinstance(self.model, Shape)}
        return ox.train_step(self.with_model(remat=True).model.loss, self.optimizer(contender), **own | options)

    def abstract_arguments(self, contender: str = OURS) -> tuple[Any, Any, Any]:
        params, batch = self.model.abstract_inputs(self.sequences, self.length)
        state = jax.eval_shape(self.optimizer(contender).init, params)
        return (params, state, batch) if self.devices == 1 else self._fully_sharded(params, state, batch)

    def arguments(self, contender: str = OURS) -> tuple[Any, Any, Any]:
        """The device fills them, so that no second copy raises a process's peak."""
        shapes, _, batch = self.abstract_arguments(contender)

        def fill(leaf: Any) -> jax.Array:
            if not self._is_matrix(leaf):
                return jnp.ones(leaf.shape, leaf.dtype)
            places = sum(jax.lax.broadcasted_iota(jnp.float32, leaf.shape, at) * (at + 1.7) for at in range(leaf.ndim))
            return (0.02 * jnp.sin(places**2)).astype(leaf.dtype)

        params = jax.jit(lambda: jax.tree.map(fill, shapes))()
        tokens = np.random.default_rng(0).integers(self.model.vocabulary, size=batch.shape, dtype=np.int32)
        return params, jax.jit(self.optimizer(contender).init)(params), jnp.asarray(tokens)

    def report(self, contender: str = OURS) -> ox.StepReport:
        return ox.describe_step(self.step(contender), *self.abstract_arguments(contender), device=self._device())

    def _device(self) -> Any:
        if self.chip == "v5e":
            from benchmarks.compiled.steps import tpu  # it loads libtpu

            return tpu()
        return jax.devices("cpu")[0] if self.chip == "cpu" else self.chip

    def _is_matrix(self, leaf: Any) -> bool:
        return leaf.size > self.model.layers * self.model.width

    def _fully_sharded(self, params: Any, state: Any, batch: Any) -> tuple[Any, Any, Any]:
        """Splits the batch, and each matrix along the model's width."""
        mesh = jax.sharding.AbstractMesh((self.devices,), ("fsdp",), (jax.sharding.AxisType.Auto,))

        def split(leaf: Any) -> Any:
            spec = []
            if leaf.size > self.model.layers * self.model.hidden and self.model.width in leaf.shape:
                spec = [None] * leaf.shape.index(self.model.width) + ["fsdp"]
            return leaf.update(sharding=jax.NamedSharding(mesh, jax.P(*spec)))

        return *jax.tree.map(split, (params, state)), batch.update(sharding=jax.NamedSharding(mesh, jax.P("fsdp")))


def _guarded(tx: Tx) -> Tx:
    return ox.skip_spikes(clipped(tx))


def _accumulating(tx: Tx) -> Tx:
    return ox.accumulate(tx, 8, on_nonfinite="restart")


def _in_multi_steps(tx: Tx) -> Tx:
    return optax.MultiSteps(tx, 8).gradient_transformation()


LLAMA = Case(LLAMA_8B.but(**HALF), sequences=2, limit=17.5 * GIB)
# A Transformer with remat and few tokens, whose step is mostly its weights and their gradients.
TRANSFORMER = Case(Shape(), length=256, chip="cpu")
VARIANTS = {
    "scanned": TRANSFORMER,
    "guarded": TRANSFORMER.but(wrap=_guarded, wrap_peer=clipped, in_backward=True),
    "unrolled": TRANSFORMER.with_model(scanned=False),
    "accumulating": TRANSFORMER.but(wrap=_accumulating, wrap_peer=_in_multi_steps),
    "adamw": TRANSFORMER.but(ours=lambda rate, axes: optax.adamw(rate)),
    "bfloat16": TRANSFORMER.with_model(dtype=jnp.bfloat16),
}


def small_language_model(is_quick: bool) -> Case:
    if is_quick:
        return Case(Decoder(4, 32, 2, 1, 16, 64, 2048, tied=True), sequences=2, length=128, chip="cpu")
    return Case(Decoder(8, 384, 6, 2, 64, 1536, 128_256, tied=True), sequences=2, length=1024, chip="cpu")


def with_a_third(case: Case) -> Case:
    """Sets the limit so that it leaves a third of the temporaries that remat by hand needs."""
    by_hand = case.report(BY_HAND)
    return case.but(limit=by_hand.peak_bytes - 2 / 3 * by_hand.temp_bytes)
