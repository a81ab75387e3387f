"""Runs the reference implementations of CAME, NorMuon and SinkGD for 20 steps, and records the results for the tests.

From the repository's root, with torch, and with came-pytorch, pytorch-optimizer and axolotl installed without their
dependencies: python -m tests.data.record_optimizers
"""

import ast
import functools
import json
from importlib import metadata
from pathlib import Path

import numpy as np

from tests import reference

STEPS = 20
KINDS = ("usual", "large", "spiky")
MATRICES = {"wide": (5, 8), "tall": (8, 5), "square": (6, 6)}
# In our names. The first of each is all defaults.
CAME = [{}, {"b1": 0.5, "b2": 0.9, "b3": 0.99, "eps": [1e-12, 1e-3], "clipping_threshold": 0.5, "weight_decay": 0.3}]
NORMUON = [
    {},
    {"momentum": None},
    {"momentum": 0.8, "b2": 0.5, "nesterov": False, "iterations": 3, "weight_decay": 0.3},
]
SINKGD = [{}, {"iterations": 1}]
RATE = 1e-3


def problem(kind, shapes):
    params, grads = reference.problem(kind, shapes)
    return params, {name: grad[:STEPS] for name, grad in grads.items()}


def trained(optimizer_of, kind, shapes, transpose):
    """PyTorch stores a kernel as (out, in), so a rule that tells the two apart gets ours transposed."""
    import torch

    def turned(array):
        return np.ascontiguousarray(array.T) if transpose else array

    start, grads = problem(kind, shapes)
    params = {name: torch.tensor(turned(value), requires_grad=True) for name, value in start.items()}
    optimizer = optimizer_of(list(params.values()))
    for step in range(STEPS):
        for name, param in params.items():
            param.grad = torch.tensor(turned(grads[name][step]))
        optimizer.step()
    return {name: listed(turned(param.detach().numpy()) - start[name]) for name, param in params.items()}


def listed(array):
    return [float(f"{x:.6g}") for x in array.ravel()]


def came(kind, b1=0.9, b2=0.999, b3=0.9999, clipping_threshold=1.0, **options):
    from came_pytorch import CAME

    build = functools.partial(CAME, lr=RATE, betas=(b1, b2, b3), clip_threshold=clipping_threshold, **options)
    return trained(build, kind, reference.SHAPES, transpose=False)


def normuon(kind, momentum=0.95, b2=0.95, iterations=5, **options):
    import sys
    from unittest import mock

    import torch
    from pytorch_optimizer import NorMuon

    def build(params):
        groups = [{"params": params, "use_muon": True}]
        settings = {"momentum": momentum or 0.0, "beta2": b2, "ns_steps": iterations, **options}
        return NorMuon(groups, lr=RATE, update_scale="match_rms", foreach=False, **settings)

    # Its iteration runs in bfloat16 by default, which would hide any error under a few percent.
    module, name = sys.modules[NorMuon.__module__], "zero_power_via_newton_schulz_5"
    with mock.patch.object(module, name, functools.partial(getattr(module, name), dtype=torch.float32)):
        return trained(build, kind, MATRICES, transpose=True)


def sinkgd(kind, iterations=5):
    """The sum of the 20 directions. Only `sr_sinkhorn` is loaded, since its module imports all of axolotl."""
    import torch

    source = metadata.distribution("axolotl").locate_file("axolotl/utils/optimizers/sinkgd.py").read_text()
    definition = next(node for node in ast.parse(source).body if getattr(node, "name", "") == "sr_sinkhorn")
    names = {"Tensor": torch.Tensor}
    exec(ast.unparse(definition), names)
    grads = problem(kind, MATRICES)[1]
    balanced = {name: names["sr_sinkhorn"](torch.tensor(grad).mT, iterations, 1e-8).mT for name, grad in grads.items()}
    return {name: listed(steps.sum(0).numpy()) for name, steps in balanced.items()}


def main():
    versions = (
        f"{name} {metadata.version(name)}" for name in ("torch", "came-pytorch", "pytorch-optimizer", "axolotl")
    )
    recorded = {"about": f"From record_optimizers.py, with {', '.join(versions)}."}
    for run, recipes in ((came, CAME), (normuon, NORMUON), (sinkgd, SINKGD)):
        recorded[run.__name__] = [{"options": o, "moved": {kind: run(kind, **o) for kind in KINDS}} for o in recipes]
    Path(__file__).with_name("optimizer_references.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
