"""What runs in a process of its own. A training process loads either JAX or PyTorch, never both."""

import importlib
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.finetune.contenders import CONTENDERS
from examples.finetune.data import Batch
from examples.finetune.pretrained import Pretrained


def resident_bytes(field: str, process: int | str = "self") -> int:
    """Linux's "VmRSS" is the size now, and "VmHWM" the peak. `ru_maxrss` would start from the parent's size."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def train(model: str, name: str, rates: Sequence[float], batches: Sequence[Batch], held_out: Batch) -> dict[str, Any]:
    contender = CONTENDERS[name]
    module = importlib.import_module(f"benchmarks.finetune.{contender.framework}_trainer")
    idle, began = resident_bytes("VmRSS"), time.perf_counter()
    trainer = module.Trainer(Pretrained(model), contender, batches[0], rates)
    times, losses = [time.perf_counter()], []
    for batch in batches:
        losses.append(trainer.step(batch))
        times.append(time.perf_counter())
    return {
        "loss": trainer.evaluate(held_out),
        "training_losses": losses,
        "setup_seconds": times[0] - began,
        "step_seconds": np.diff(times).tolist(),
        "idle_bytes": idle,
        "peak_bytes": resident_bytes("VmHWM"),
    }


def export_to_transformers(model: str, rank: int | None, row: Batch) -> dict[str, float]:
    """Trains for two short steps, exports the model, and compares its logits on a whole row with Transformers'."""
    import jax
    import torch
    from transformers import AutoModelForCausalLM

    from examples.finetune import llama, lora, training

    pretrained, tokens, short = Pretrained(model), row.tokens[:, :-1], jax.tree.map(lambda array: array[:, :33], row)
    logits = jax.jit(lambda trained, base: llama.logits(lora.attach(trained, base), tokens, pretrained.config))
    trainer = training.Trainer(pretrained, short, lambda _: 3e-4, "4GiB", "global", rank)
    trained, base = trainer.init_trained(seed=0), trainer.load_base()
    before, state = np.asarray(logits(trained, base)), trainer.tx.init(trained)
    for _ in range(2):
        trained, state, _ = trainer.step(trained, state, base, short)
    after = np.asarray(logits(trained, base))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        pretrained.export(lora.merge(lora.attach(trained, base)), Path(folder))
        loaded = AutoModelForCausalLM.from_pretrained(folder)(torch.from_numpy(tokens).long()).logits.numpy()
    return {
        "largest_logit": float(np.abs(loaded).max()),
        "largest_change_by_training": float(np.abs(after - before).max()),
        "largest_difference": float(np.abs(after - loaded).max()),
    }
