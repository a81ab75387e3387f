"""Unmodified language models, the limits that they must fit, and the peers, for which an expert adds remat by hand."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from benchmarks.language_models import GEMMA_1B, LLAMA_1B, LLAMA_8B, LLAMA_70B, Decoder

warnings.simplefilter("ignore", ox.SetupWarning)  # about learning, and nothing here learns

GIB, RATE = 2**30, 1e-3
LIMITED, BY_HAND, OPTAX, ADAMW = "memory_limit", "train_step, remat by hand", "optax.adafactor", "optax.adamw"
PEERS = (BY_HAND, OPTAX, ADAMW)


@dataclasses.dataclass(frozen=True)
class Case:
    """`limit` is in bytes on each of the `devices`, between which the weights and the batch are split."""

    model: Decoder
    sequences: int
    limit: float
    length: int = 2048
    chip: str = "h100"
    clip: bool = False
    devices: int = 1
    ours: Callable[..., optax.GradientTransformation] = ox.adafactor

    def but(self, **changes: Any) -> "Case":
        return dataclasses.replace(self, **changes)

    def optimizer(self, contender: str) -> optax.GradientTransformation:
        if contender in (OPTAX, ADAMW):
            links = [{OPTAX: optax.adafactor, ADAMW: optax.adamw}[contender](RATE)]
        else:
            links = [self.ours(RATE, axes={"layers/**": ox.Axes(stack=0)} if self.model.scanned else ox.Axes())]
            links += [ox.stochastic_rounding()] * (self.model.weights == jnp.bfloat16)
        return optax.chain(*[optax.clip_by_global_norm(1.0)] * self.clip, *links)

    def step(self, contender: str) -> Any:
        """Optax's optimizers get the plain step."""
        if contender == LIMITED:
            return ox.train_step(self.model.loss, self.optimizer(contender), memory_limit=self.limit)
        plain: dict[str, Any] = {"in_backward": False, "fuse_attention": False, "on_nonfinite": "propagate"}
        options = {} if contender == BY_HAND else plain
        return ox.train_step(self.model.but(remat=True).loss, self.optimizer(contender), **options)

    def abstract_arguments(self, contender: str) -> tuple[Any, Any, Any]:
        params, batch = self.model.abstract_inputs(self.sequences, self.length)
        return params, jax.eval_shape(self.optimizer(contender).init, params), batch

    def arguments(self, contender: str) -> tuple[Any, Any, Any]:
        """Filled by the device, so that no second copy raises the peak."""
        shapes, _, batch = self.abstract_arguments(contender)

        def fill(leaf: Any) -> jax.Array:
            places = sum(jax.lax.broadcasted_iota(jnp.float32, leaf.shape, at) * (at + 1.7) for at in range(leaf.ndim))
            return (
                0.02 * jnp.sin(places**2) if leaf.size > self.model.layers * self.model.width else 1 + 0 * places
            ).astype(leaf.dtype)

        params = jax.jit(lambda: jax.tree.map(fill, shapes))()
        tokens = np.random.default_rng(0).integers(self.model.vocabulary, size=batch.shape, dtype=np.int32)
        return params, jax.jit(self.optimizer(contender).init)(params), jnp.asarray(tokens)


def weight_bytes(model: Decoder) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model.abstract_inputs(1, 1)[0]))


_HALF = {"weights": jnp.bfloat16, "compute": jnp.bfloat16}
_8B, _1B = Case(LLAMA_8B.but(**_HALF), 2, 17.5 * GIB), Case(LLAMA_1B, 4, 1.7 * weight_bytes(LLAMA_1B), chip="cpu")
# The weights and the state take 22.28 GiB, which leaves under 3.
_NORMUON = _8B.but(limit=25.27 * GIB, ours=functools.partial(ox.normuon, matrices="**/kernel", dtype_momentum="int8"))

CASES = {
    "llama-8b": _8B,
    "llama-8b-tight": _8B.but(limit=16.5 * GIB),
    "llama-8b-clip": _8B.but(limit=18 * GIB, clip=True),
    "llama-8b-large-batch": _8B.but(sequences=16, limit=22.5 * GIB),
    "llama-8b-float32-clip": Case(LLAMA_8B.but(compute=jnp.bfloat16), 4, 38.9 * GIB, clip=True),
    "llama-8b-normuon": _NORMUON,
    "gemma-1b": Case(GEMMA_1B.but(compute=jnp.bfloat16), 8, 7.5 * GIB),
    "llama-70b": Case(LLAMA_70B.but(**_HALF), 4, 48 * GIB, devices=4),
    "llama-1b": _1B,
    "llama-1b-tight": _1B.but(limit=1.4 * weight_bytes(LLAMA_1B)),
    "llama-1b-unrolled": _1B.but(model=LLAMA_1B.but(scanned=False)),
}
