"""Runs PyTorch's and Hugging Face's Adafactor, and records the state midway and the parameters at the end.

From the repository's root, with torch and transformers installed: python -m tests.data.record_torch_states
It also checks `from_torch` on real tensors, which the tests can only imitate.
"""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from transformers.optimization import Adafactor

import optaxext as ox

SHAPES = {"linear": (3, 5), "square": (4, 4), "bias": (5,), "conv": (4, 3, 2, 5), "scale": ()}
STEPS_BEFORE, STEPS_AFTER = 7, 6
RECIPES = {
    "transformers": (Adafactor, "transformers", {"warmup_init": True, "eps": [1e-30, 2000.0]}),
    "transformers_momentum": (Adafactor, "transformers", {"lr": 0.02, "relative_step": False, "beta1": 0.9}),
    "torch": (torch.optim.Adafactor, "torch", {"lr": 0.5, "weight_decay": 0.05}),
}


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(own) for key, own in value.items()}
    if isinstance(value, torch.Tensor):
        return np.vectorize(lambda x: float(f"{x:.9g}"))(value.detach().numpy()).tolist()
    return value


def gradients(shapes):
    """Rows and columns of very different sizes, and a drop midway, so that the moments matter afterwards."""
    torch.manual_seed(0)
    scales = {name: torch.randn(shape).exp() for name, shape in shapes.items()}
    sizes = [3.0] * STEPS_BEFORE + [1.0] * STEPS_AFTER
    return [{name: size * scale * torch.randn(scale.shape) for name, scale in scales.items()} for size in sizes]


def run(optimizer_class, preset, options, shapes, grads):
    params = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    optimizer = optimizer_class(list(params.values()), **options)
    for step, own in enumerate(grads):
        if step == STEPS_BEFORE:
            midway = {"params": as_json(params), "state_dict": as_json(optimizer.state_dict())}
            check_tensors(optimizer.state_dict(), midway["state_dict"], shapes, getattr(ox.presets, preset)(**options))
        for name, param in params.items():
            param.grad = own[name].clone()
        optimizer.step()
    return {"preset": preset, "options": options, **midway, "final": as_json(params)}


def check_tensors(tensors, lists, shapes, tx):
    like = tx.init({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    expected = ox.interop.from_torch(lists, list(shapes), like, transpose=[])
    halved = copy.deepcopy(tensors)
    halved["state"] = jax.tree.map(lambda x: x.bfloat16() if torch.is_tensor(x) else x, halved["state"])
    for state_dict, rtol in ((tensors, 0), (halved, 2**-8)):
        state = ox.interop.from_torch(state_dict, list(shapes), like, transpose=[])
        for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=rtol)


def random_shapes():
    """Short axes, so that many are equal or have a length of 1."""
    rng = np.random.default_rng(0)
    drawn = [tuple(rng.integers(1, 4, rng.integers(2, 5)).tolist()) for _ in range(12)]
    return {"x".join(map(str, shape)): shape for shape in [(1, 1), (3, 3, 1, 1), (2, 2, 2, 2), *drawn]}


def record(file, shapes):
    grads = gradients(shapes)
    recorded = {
        "about": f"From record_torch_states.py: PyTorch {torch.__version__}, Transformers {transformers.__version__}.",
        "paths": list(shapes),
        "later_gradients": [as_json(own) for own in grads[STEPS_BEFORE:]],
        "runs": {name: run(*recipe, shapes, grads) for name, recipe in RECIPES.items()},
    }
    Path(__file__).with_name(file).write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    record("torch_states.json", SHAPES)
    record("torch_states_of_random_shapes.json", random_shapes())
