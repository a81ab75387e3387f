"""The example's own step, on its model as it is. Unlike the peers', it also measures accuracy and gradient norms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from benchmarks.finetune.contenders import Contender
from examples.finetune import training
from examples.finetune.data import Batch
from examples.finetune.pretrained import Pretrained


class Trainer:
    def __init__(self, model: Pretrained, contender: Contender, batch: Batch, rates: Sequence[float]) -> None:
        self._trainer = trainer = training.Trainer(
            model, batch, lambda step: jnp.array(rates)[step], contender.limit, contender.clip, contender.lora_rank
        )
        print(trainer.plan(batch), flush=True)
        training.release_freed_memory()
        self._base, self._trained = trainer.load_base(), trainer.init_trained(seed=0)
        self._state = trainer.tx.init(self._trained)

    def step(self, batch: Batch) -> float:
        results = self._trainer.step(self._trained, self._state, self._base, batch)
        self._trained, self._state, (loss, _) = jax.block_until_ready(results)
        return float(loss)

    def evaluate(self, batch: Batch) -> float:
        return self._trainer.evaluate(self._trained, self._base, [batch])[0]
