"""PyTorch's and Hugging Face's Adafactor, where they are installed and can use the device that JAX does."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.timing import Contender, random_arrays
from benchmarks.workloads import Shapes


def torch_peers(shapes: Shapes, rate: float) -> dict[str, Contender]:
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    device = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(jax.default_backend())
    if device is None:
        return {}

    def contender(build: Callable[[list[Any]], Any]) -> Contender:
        weights, grads = (
            [torch.tensor(np.asarray(array), device=device) for array in random_arrays(shapes, *draw).values()]
            for draw in ((0, 0.05), (1, 0.01))
        )
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer = build(weights)

        def run() -> None:
            optimizer.step()
            if device == "cuda":
                torch.cuda.synchronize()

        return Contender(run)

    peers = {"torch.optim.Adafactor": contender(lambda weights: torch.optim.Adafactor(weights, lr=rate))}
    if importlib.util.find_spec("transformers") is not None:
        from transformers.optimization import Adafactor

        peers["transformers.Adafactor"] = contender(lambda weights: Adafactor(weights, lr=rate, relative_step=False))
    return peers
