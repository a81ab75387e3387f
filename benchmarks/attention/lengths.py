"""What fusing gains or costs at each length, for 2,048 tokens a step and no limit on memory."""

import jax
import jax.numpy as jnp

import optaxext as ox
from benchmarks.common import timing
from benchmarks.common.study import Measured
from benchmarks.language_models import Decoder
from benchmarks.memory_limit.cases import LIMITED, Case

MODEL, TOKENS = Decoder(4, 256, 4, 2, 64, 704, 2048, tied=True), 2048
ROWS = [(MODEL, length) for length in (64, 128, 256, 512, 1024, 2048)] + [(MODEL.but(scanned=False), 1024)]


def measure(is_quick: bool) -> Measured:
    figures = {}
    for model, length in ROWS[2:3] if is_quick else ROWS:
        case, contenders = Case(model, TOKENS // length, 0, length=length), {}
        arguments = case.arguments(LIMITED)
        for is_fused in (True, False):
            step = ox.train_step(model.loss, case.optimizer(LIMITED), fuse_attention=is_fused)
            contenders[is_fused] = timing.compiled(step, *jax.tree.map(jnp.copy, arguments))
        fused, plain = timing.race(contenders, 1 if is_quick else 5).values()
        figures[f"{length} tokens, {'scanned' if model.scanned else 'unrolled'}"] = {
            "ms as written": round(plain["step_ms"]),
            "time over that": round(fused["step_ms"] / plain["step_ms"], 2),
            "compile over that": round(fused["compile_s"] / plain["compile_s"], 2),
        }
    return figures, {
        "no length is slower, within 5%": all(row["time over that"] <= 1.05 for row in figures.values()),
        "compiling takes at most a third longer": all(row["compile over that"] <= 4 / 3 for row in figures.values()),
    }
