"""The loss, the optimizer and the step. `Trainer` is all that optaxext adds to the model."""

import ctypes
import functools
import gc
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from examples.finetune import llama, lora
from examples.finetune.data import Batch
from examples.finetune.pretrained import Config, Pretrained


def loss_and_accuracy(trained: Any, base: Any, batch: Batch, config: Config) -> tuple[jax.Array, jax.Array]:
    """Both are means over the tokens that are learned, each predicted from the tokens before it."""
    documents = None if batch.documents is None else batch.documents[:, :-1]
    logits = llama.logits(lora.attach(trained, base), batch.tokens[:, :-1], config, documents)
    labels, is_learned = batch.tokens[:, 1:], batch.is_learned[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(where=is_learned), (logits.argmax(-1) == labels).mean(where=is_learned)


def optimizer(rate: optax.ScalarOrSchedule, axes: Any, clip: str) -> optax.GradientTransformation:
    # An absolute rate, as is usual in fine-tuning.
    tx = ox.adafactor(rate, axes=axes, multiply_by_parameter_scale=False)
    if clip == "global":
        return ox.clip_globally(tx, 1.0)
    if clip == "history":
        # By default it only watches for 100 steps, which is longer than a short run.
        return optax.chain(ox.clip_by_history(warmup_steps=2, axes=axes), tx)
    return tx


def schedule(peak: float, steps: int) -> optax.Schedule:
    return ox.schedules.warmup_polynomial(peak, warmup_steps=steps // 10, total_steps=steps + 1)


class Trainer:
    """Plans from shapes alone, so that a limit that is too small is refused before any weight is read.

    `trained` is the whole model or, with a LoRA `rank`, the adapters. `base` is then the frozen model, and else None.
    """

    def __init__(
        self, model: Pretrained, batch: Batch, rate: optax.Schedule, limit: str, clip: str, rank: int | None = None
    ) -> None:
        self._model, self._rank = model, rank
        self.trained_shapes, self.base_shapes = abstract_params(model), None
        if rank:
            self.base_shapes = self.trained_shapes
            self.trained_shapes = jax.eval_shape(lambda: self.init_trained(seed=0))

        loss_fn = functools.partial(loss_and_accuracy, config=model.config)
        axes = ox.infer_axes(loss_fn, self.trained_shapes, self.base_shapes, batch)
        self.tx = ox.monitor(optimizer(rate, axes, clip))  # which reports the gradient's norm
        self.step = ox.train_step(loss_fn, self.tx, has_aux=True, memory_limit=limit)
        # Without these, evaluating would take more memory than training does.
        self._evaluate = jax.jit(ox.tile(ox.fuse_attention(loss_fn), "16MiB"))
        self.state_shapes = jax.eval_shape(self.tx.init, self.trained_shapes)

    def plan(self, batch: Batch) -> ox.StepReport:
        """Compiles the step and the evaluation for batches of this shape."""
        arguments = self.trained_shapes, self.state_shapes, self.base_shapes, batch
        self.step.lower(*arguments)
        self._evaluate.lower(self.trained_shapes, self.base_shapes, batch).compile()
        return ox.describe_step(self.step, *arguments)

    def init_trained(self, seed: int) -> Any:
        return lora.init(self.base_shapes, self._rank, seed) if self._rank else load_params(self._model)

    def load_base(self) -> Any:
        return load_params(self._model) if self._rank else None

    def evaluate(self, trained: Any, base: Any, batches: list[Batch]) -> tuple[float, float]:
        """Returns the loss and the accuracy, in which every learned token counts alike."""
        means = [jax.device_get(self._evaluate(trained, base, batch)) for batch in batches]
        loss, accuracy = np.average(means, axis=0, weights=[batch.is_learned.sum() for batch in batches])
        return float(loss), float(accuracy)


def abstract_params(model: Pretrained) -> Any:
    return model.shapes(lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32))


def load_params(model: Pretrained) -> Any:
    return model.params(lambda array: jnp.array(array).block_until_ready())


def release_freed_memory() -> None:
    """Compiling and restoring free much that glibc would keep. On a CPU, that would add to the step's peak."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
