"""What runs in each contender's own process. It loads either JAX or PyTorch, never both."""

import functools
import importlib
import math
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil

_WARMUP_FRACTION = 0.1


def train(model: str, name: str, peak_rate: float, batches: Sequence[np.ndarray], held_out: np.ndarray) -> Any:
    """A whole fine-tune, with a linear warmup and then a linear decay to zero."""
    trainer = _trainer(model, name)
    trainer.start()
    rates = np.interp((np.arange(len(batches)) + 0.5) / len(batches), [0, _WARMUP_FRACTION, 1], [0, peak_rate, 0])
    losses = [trainer.step(batch, float(rate)) for batch, rate in zip(batches, rates, strict=True)]
    # In parts as small as a training batch, so that evaluating does not decide the peak.
    loss = statistics.fmean(map(trainer.evaluate, np.split(held_out, len(held_out) // len(batches[0]))))
    return {"loss": loss if math.isfinite(loss) else math.inf, "training_losses": losses}


def cost(model: str, name: str, rate: float, batches: Sequence[np.ndarray]) -> dict[str, float]:
    """Of a new process. `idle_bytes` is what it holds before it loads weights or compiles."""
    trainer = _trainer(model, name)
    idle = psutil.Process().memory_info().rss
    trainer.start()
    seconds, losses = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(trainer.step(batch, rate))
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "idle_bytes": idle,
        "peak_bytes": peak,
        "step_seconds": statistics.median(seconds[1:]),
        "first_loss": losses[0],
    }


def limit_memory(size: int) -> None:
    """Linux counts all private writable memory against this limit, whether it has been touched or not."""
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))


@functools.cache
def _trainer(model: str, name: str) -> Any:
    framework = "jax" if name.startswith(("optax.", "ox.")) else "torch"
    return importlib.import_module(f"benchmarks.finetune.{framework}_trainer").Trainer(model, name)
