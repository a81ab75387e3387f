"""Everything that needs a real TPU or GPU: the kernels' tests, then the comparisons, with XLA and with Pallas.

The figures are written after each comparison, so a run that is cut short keeps what it has.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import optaxext as ox
from benchmarks.speed import device_comparisons
from benchmarks.speed.__main__ import machine, table
from benchmarks.speed.comparisons import COMPARISONS

ROOT = Path(__file__).parent.parent
# These two time Python and the compiler, which a device does not change.
_ON_DEVICE = {name: comparison for name, comparison in COMPARISONS.items() if name not in ("tracing", "many_adapters")}
_PARTS = ("tests", *device_comparisons.COMPARISONS, *_ON_DEVICE)
_QUICK_PARTS = ("tests", *device_comparisons.COMPARISONS)
_QUICK_TESTS = ("-k", "test_sums_follow_the_formula and ragged")


def pallas_speedups(comparisons: Mapping[str, Any]) -> dict[str, float]:
    """How many times as fast each Pallas contender is as its XLA twin."""
    return {
        f"{comparison}: {twin}": figures[twin]["step_ms"] / own["step_ms"]
        for comparison, figures in comparisons.items()
        for name, own in figures.items()
        if (twin := name.removesuffix(", pallas")) != name and twin in figures
    }


def _python(*arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, text=True, check=False, **options)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="a few tests and tiny shapes, to check the command on a CPU"
    )
    parser.add_argument("--only", nargs="+", choices=_PARTS, metavar="PART", help=f"any of {', '.join(_PARTS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="a full run's default is in benchmarks/results")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    # A TPU belongs to one process at a time, so this one leaves it alone until the tests have ended.
    if not options.quick and _python("-c", "import jax; exit(jax.default_backend() == 'cpu')").returncode:
        parser.error("JAX finds no TPU or GPU. Install its plugin for the device, or pass --quick to check the command")
    return options


def main() -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    options = _parse()
    parts = options.only or (_QUICK_PARTS if options.quick else _PARTS)
    passed = None
    if "tests" in parts:
        passed = not _python("-m", "pytest", "-q", "tests/kernels", *(_QUICK_TESTS if options.quick else ())).returncode

    probe = ox.describe(ox.adafactor(backend="pallas"), {"matrix": jax.ShapeDtypeStruct((512, 512), "float32")})
    report: dict[str, Any] = {
        "kind": "a check of the command, not timings" if options.quick else "timings",
        "machine": machine(),
        "kernel": probe.leaves["matrix"].kernel or probe.fallbacks[0],
        "tests_passed": passed,
        "comparisons": {},
        "pallas_speedups": {},
    }
    print(f"{report['machine']['device']} ({report['kind']}): {report['kernel']}", flush=True)
    path = options.json
    if path is None and not (options.quick or options.only):
        path = ROOT / "benchmarks" / "results" / (re.sub(r"\W+", "_", report["machine"]["device"].lower()) + ".json")

    def record() -> None:
        if path:
            path.write_text(json.dumps(report, indent=1) + "\n")

    record()
    rounds = 1 if options.quick else 15
    for name in (part for part in parts if part != "tests"):
        comparison = device_comparisons.COMPARISONS.get(name) or _ON_DEVICE[name]
        report["comparisons"][name] = (
            comparison(rounds, options.quick) if name in device_comparisons.COMPARISONS else comparison(rounds)
        )
        report["pallas_speedups"] = pallas_speedups(report["comparisons"])
        record()
        print(f"\n{name}: {comparison.__doc__}\n\n{table(report['comparisons'][name])}", flush=True)
    print(
        "", *(f"Pallas is {x:.2f} times as fast in {name}" for name, x in report["pallas_speedups"].items()), sep="\n"
    )
    print(json.dumps(report))
    if passed is False:
        print("The kernels' tests FAILED, so do not trust the Pallas figures.", file=sys.stderr)
    return int(passed is False)


if __name__ == "__main__":
    sys.exit(main())
