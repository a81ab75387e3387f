"""The pretrained model, the text and the recipe. Nothing here imports PyTorch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

from benchmarks.finetune import gpt2
from optaxext.demo.data import Corpus, load_corpus

MODEL = "distilbert/distilgpt2"
BATCH_SIZE = 2
LENGTH = 64
# Both libraries get these very arguments.
RECIPE: dict[str, Any] = {"lr": 1e-4, "scale_parameter": False, "relative_step": False}


def describe() -> dict[str, Any]:
    revision = _file("model.safetensors").parent.name
    return {"model": MODEL, "revision": revision, "batch_size": BATCH_SIZE, "length": LENGTH, "recipe": RECIPE}


def load_config() -> dict[str, Any]:
    return json.loads(_file("config.json").read_bytes())


def load_pretrained() -> tuple[nnx.GraphDef, nnx.State]:
    with safe_open(_file("model.safetensors"), "numpy") as weights:
        return gpt2.load(load_config(), weights.get_tensor)


def load_batches(steps: int) -> tuple[list[np.ndarray], np.ndarray]:
    """One training batch a step, and a held-out one, from Python's help topics."""
    tokenizer, text = Tokenizer.from_file(str(_file("tokenizer.json"))), load_corpus()
    parts = (part.tobytes().decode(errors="ignore") for part in (text.train, text.held_out))
    tokens = Corpus(*(np.array(tokenizer.encode(part).ids) for part in parts))
    batches = [tokens.batch(step, size=BATCH_SIZE, context=LENGTH) for step in range(steps)]
    return batches, tokens.held_out_batch(8, LENGTH)


def _file(name: str) -> Path:
    return Path(hf_hub_download(MODEL, name))
