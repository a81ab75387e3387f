"""The example's model with what an expert adds by hand, under Optax's optimizers and the plain step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.finetune.contenders import CHUNK, Contender
from examples.finetune import llama, training
from examples.finetune.data import Batch
from examples.finetune.pretrained import Config, Pretrained

OPTIMIZERS = {
    "adamw": functools.partial(optax.adamw, weight_decay=0.0),
    "adafactor": functools.partial(optax.adafactor, multiply_by_parameter_scale=False),
}


def expert_loss(params: Any, tokens: jax.Array, config: Config) -> jax.Array:
    """Each layer is recomputed in the backward pass, and so is each chunk of the logits."""

    def layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
        return llama.layer(weights, x, jnp.tri(x.shape[1], dtype=bool), config), None

    def mean_loss(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(llama.head(params, chunk[0]), chunk[1]).mean()

    x = params["embed_tokens"][tokens[:, :-1]]
    x, _ = jax.lax.scan(jax.checkpoint(layer, prevent_cse=False), x, params["layers"])
    hidden, labels = llama.rms_norm(x, params["norm"], config), tokens[:, 1:]
    size = min(CHUNK, labels.size)
    chunks = hidden.reshape(-1, size, hidden.shape[-1]), labels.reshape(-1, size)
    return jax.lax.map(jax.checkpoint(mean_loss, prevent_cse=False), chunks).mean()


class Trainer:
    def __init__(self, model: Pretrained, contender: Contender, batch: Batch, rates: Sequence[float]) -> None:
        loss_fn = functools.partial(expert_loss, config=model.config)
        optimizer = OPTIMIZERS[contender.optimizer](lambda step: jnp.array(rates)[step])
        tx = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

        def step(params: Any, state: Any, tokens: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        shapes = training.abstract_params(model)
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(shapes, jax.eval_shape(tx.init, shapes), batch.tokens)
        self._step, self._loss = lowered.compile(), jax.jit(loss_fn).lower(shapes, batch.tokens).compile()
        training.release_freed_memory()
        self._params = training.load_params(model)
        self._state = jax.jit(tx.init)(self._params)

    def step(self, batch: Batch) -> float:
        self._params, self._state, loss = jax.block_until_ready(self._step(self._params, self._state, batch.tokens))
        return float(loss)

    def evaluate(self, batch: Batch) -> float:
        return float(self._loss(self._params, batch.tokens))
