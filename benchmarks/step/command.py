"""Measures `train_step`. Each row is printed and recorded as it ends, and replaces only its own earlier record.

The compilers' figures need no accelerator, but the `cards` extra for an H100, and benchmarks/compiled.sh for a v5e.
"""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import optaxext as ox
from benchmarks.common import study
from benchmarks.step import adapters, compiler, overhead, policies, processes, times

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "memory-limit.png"
PARTS = {
    "tokens": compiler.tokens,
    "peaks": compiler.peaks,
    "adapters": adapters.adapters,
    "clips": compiler.clips,
    "ratios": compiler.ratios,
    "largest": compiler.largest,
    "policies": policies.policies,
    "planning": times.planning,
    "time": times.time_beside_plain,
    "guard": times.guard,
    "lengths": times.lengths,
    "packed": times.packed,
    "overhead": overhead.overhead,
    "memory": processes.memory,
    "process": processes.process,
    "device": processes.device,
}


def main(arguments: Sequence[str] | None = None) -> int:
    summaries = [f"  {name:10}{part.__doc__.splitlines()[0]}" for name, part in PARTS.items()]
    parser = study.study_parser("\n".join([__doc__, *summaries]))
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("--only", nargs="+", metavar="ROW", help="the rows of a table to measure")
    parser.add_argument("--alone", action="store_true", help="peaks, ratios: leave out Optax's steps")
    parser.add_argument("--chip", choices=["cpu", "h100", "v5e"], help="ratios, largest: what to compile for")
    parser.add_argument("--full", action="store_true", help="time, guard: 24 layers of width 1,024")
    parser.add_argument("--tokens", type=int, help="time, guard: more make the optimizer a smaller share of a step")
    args = parser.parse_args(arguments)

    path = study.destination(args, study.RESULTS / f"step_{args.part}.json")
    recorded = json.loads(path.read_bytes())["rows"] if path and path.exists() else {}
    is_missed = False
    with warnings.catch_warnings(action="ignore", category=ox.SetupWarning):  # the peers are wasteful on purpose
        for name, figures, met in PARTS[args.part](args):
            print(f"{name}: {figures}", flush=True)
            if met:
                study.print_verdicts(met)
            is_missed |= not all(met.values())
            earlier = recorded.get(name, {}) if args.alone else {}
            recorded[name] = earlier | figures | {"targets": met}
            study.write_results(args, f"step_{args.part}", {"what": PARTS[args.part].__doc__, "rows": recorded})
    if args.part == "policies":
        study.write_picture(args, PICTURE, policies.picture(recorded))
    return int(is_missed and not args.quick)
