"""Estimated tokens a second on an H100, for Llama 3.1 8B's shapes in bfloat16, beside an expert's AdamW.

The estimate reads the compiled program (h100_time.py), and nothing is run. The expert calls cuDNN and adds remat by
hand. Run `benchmarks/compiled.sh tokens`.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compiled.__main__ import OFFLINE

os.environ.update(OFFLINE)

import jax

import optaxext as ox
from benchmarks.compiled import h100_time, steps
from benchmarks.memory_limit.cases import ADAMW, CASES, GIB, LIMITED, Case


class Row(NamedTuple):
    """A row of ours has a `target` in tokens a second."""

    case: Case
    contender: str = LIMITED
    target: int = 0


_UNMODIFIED = CASES["llama-8b"].but(model=CASES["llama-8b"].model.but(attention="xla"))
_EXPERT = _UNMODIFIED.but(model=_UNMODIFIED.model.but(attention="cudnn"))
_LONG = {"sequences": 1, "length": 16_384}

ROWS = {
    "expert": Row(_EXPERT, ADAMW),
    "18": Row(_UNMODIFIED.but(limit=18 * GIB), target=7800),
    "17.5": Row(_UNMODIFIED.but(limit=17.5 * GIB), target=7800),
    "24": Row(_UNMODIFIED.but(limit=24 * GIB), target=8400),
    "40": Row(_UNMODIFIED.but(limit=40 * GIB), target=9000),
    "24-clip": Row(_UNMODIFIED.but(limit=24 * GIB, clip=True), target=5400),
    "75-clip": Row(_UNMODIFIED.but(limit=75 * GIB, clip=True), target=8700),
    "expert-long": Row(_EXPERT.but(**_LONG), ADAMW),
    "24-long": Row(_UNMODIFIED.but(**_LONG, limit=24 * GIB), target=5100),
}


def measure(row: Row) -> dict[str, Any]:
    place = jax.sharding.make_single_device_sharding(steps.h100s(1)[0])
    arguments = jax.tree.map(lambda leaf: leaf.update(sharding=place), row.case.abstract_arguments(row.contender))
    step = row.case.step(row.contender)
    report, seconds = ox.describe_step(step, *arguments), h100_time.estimate(step.lower(*arguments).compile().as_text())
    return {
        "peak_gib": round(report.peak_bytes / GIB, 2),
        "estimated_tokens_a_second": round(row.case.sequences * row.case.length / seconds.total()),
        "estimated_ms": {kind: round(1e3 * own) for kind, own in seconds.items()},
        "report_ms": round(1e3 * report.seconds),
        "kernels": [site.kernel for site in report.attention],
        "measures": report.measures,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled.tokens", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=list(ROWS), default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--output", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    results = json.loads(options.output.read_bytes()) if options.output and options.output.exists() else {}
    results |= {"kind": "estimates from the compiled program, not timings", "jax": jax.__version__}

    missed = False
    for name in options.only:
        row = ROWS[name]
        results[name] = figures = measure(row)
        is_met = figures["estimated_tokens_a_second"] >= row.target and figures["peak_gib"] <= row.case.limit / GIB
        missed |= row.target > 0 and not is_met
        verdict = "peer  " if not row.target else "met   " if is_met else "MISSED"
        print(f"{verdict}  {name}: {figures}", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=2) + "\n")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
