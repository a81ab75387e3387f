"""One compiled step, on one long document and on many short ones. Its mask comes from the tokens."""

import time

import jax
import numpy as np

from benchmarks.common.study import Measured
from benchmarks.language_models import SMOLLM2
from benchmarks.memory_limit.cases import GIB, LIMITED, Case

CASE, DOCUMENT = Case(SMOLLM2.but(packed=True), 1, 3 * GIB, length=8192, chip="cpu"), 512


def measure(is_quick: bool) -> Measured:
    case = CASE.but(model=CASE.model.but(layers=2, vocabulary=256), length=1024) if is_quick else CASE
    params, state, tokens = case.arguments(LIMITED)
    step, whole = case.step(LIMITED), np.maximum(tokens, 1)
    batches = {"packed": np.where(np.arange(case.length + 1) % DOCUMENT, whole, 0), "one document": whole}
    step.lower(params, state, whole).compile()
    seconds = {}
    for name, batch in batches.items():
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, batch))
        seconds[name] = time.perf_counter() - start
    figures = {name: {"seconds": round(own, 1)} for name, own in seconds.items()}
    return figures, {"packed, twice the speed": seconds["one document"] >= 2 * seconds["packed"]}
