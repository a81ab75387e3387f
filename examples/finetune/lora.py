"""LoRA (Hu et al., arXiv 2106.09685): each frozen matrix W of a layer acts as W + b a, where a and b are thin."""

from typing import Any

import jax
import jax.numpy as jnp


def init(base: Any, rank: int, seed: int) -> dict[str, Any]:
    """Returns an adapter for each matrix of the layers. With b at zero, the model starts as the pretrained one."""
    adapters = {}
    for index, (name, stack) in enumerate(sorted(base["layers"].items())):
        if stack.ndim == 3:
            layers, outputs, inputs = stack.shape
            a = jax.random.normal(jax.random.fold_in(jax.random.key(seed), index), (layers, rank, inputs))
            adapters[name] = {"a": a * inputs**-0.5, "b": jnp.zeros((layers, outputs, rank))}
    return adapters


def attach(trained: Any, base: Any) -> Any:
    """Returns the model's weights. A full fine-tune has no `base`, and then they are `trained` itself."""
    if base is None:
        return trained
    return base | {"layers": base["layers"] | {"lora": trained}}


def merge(params: Any) -> Any:
    """Adds any adapters into their matrices, which gives a plain Llama."""
    layers = dict(params["layers"])
    for name, adapter in layers.pop("lora", {}).items():
        layers[name] += adapter["b"] @ adapter["a"]
    return params | {"layers": layers}
