"""Runs PyTorch's and Hugging Face's optimizers and schedulers, and records the results for the tests.

From the repository's root, with torch and transformers installed: python -m tests.data.record_references
"""

import json
from pathlib import Path

import torch
import transformers
from transformers.optimization import Adafactor

from tests import reference

MANUAL = {"relative_step": False}
TRANSFORMERS = [
    {},
    {"lr": 1e-3, **MANUAL, "scale_parameter": False},
    {"lr": 2e-2, **MANUAL, "beta1": 0.9, "weight_decay": 0.3, "clip_threshold": 0.5, "decay_rate": -0.5},
    {"warmup_init": True, "eps": [1e-12, 500.0]},
]
TORCH = [
    {},
    {"lr": 0.3, "weight_decay": 0.05, "d": 1.5, "beta2_decay": -0.5},
    {"eps": [1e-3, 0.5], "maximize": True, "weight_decay": 0.1, "beta2_decay": 0.0},
]
ONE_CYCLE = [
    {"total_steps": 50, "warmup_fraction": 0.1, "div_factor": 25.0, "final_div_factor": 1e4},
    {"total_steps": 23, "warmup_fraction": 0.37, "div_factor": 3.0, "final_div_factor": 10.0},
    {"total_steps": 6, "warmup_fraction": 0.1, "div_factor": 25.0, "final_div_factor": 1e4},
    {"total_steps": 10, "warmup_fraction": 0.0, "div_factor": 25.0, "final_div_factor": 1e4},
    {"total_steps": 10, "warmup_fraction": 1.0, "div_factor": 25.0, "final_div_factor": 1e4},
]


def final_parameters(optimizer_class, options, kind):
    start, grads = reference.problem(kind)
    params = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    optimizer = optimizer_class(list(params.values()), **options)
    for step in range(reference.STEPS):
        for name, param in params.items():
            param.grad = torch.tensor(grads[name][step])
        optimizer.step()
    return {name: [float(str(x)) for x in param.detach().numpy().ravel()] for name, param in params.items()}


def runs(optimizer_class, recipes):
    kinds = reference.GRADIENT_KINDS
    return [{"options": o, "final": {k: final_parameters(optimizer_class, o, k) for k in kinds}} for o in recipes]


def one_cycle_rates(total_steps, warmup_fraction, **factors):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps, pct_start=warmup_fraction, **factors)
    rates = scheduler.get_last_lr()
    for _ in range(total_steps - 1):
        optimizer.step()
        scheduler.step()
        rates = [*rates, *scheduler.get_last_lr()]
    return rates


def main():
    recorded = {
        "about": f"From record_references.py, on PyTorch {torch.__version__}, Transformers {transformers.__version__}.",
        "transformers": runs(Adafactor, TRANSFORMERS),
        "torch": runs(torch.optim.Adafactor, TORCH),
        "one_cycle": [{"peak": 0.5, "options": o, "rates": one_cycle_rates(**o)} for o in ONE_CYCLE],
    }
    Path(__file__).with_name("pytorch_references.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
