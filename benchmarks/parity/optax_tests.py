"""Runs the installed Optax's own tests of Adafactor, accumulation and partitioning, with optaxext's swapped in.

It exits with 1 if a test fails for a reason that docs/moving.md does not list.
"""

import argparse
import collections
import contextlib
import importlib
import re
import sys
import unittest
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import optax
from absl import flags

import optaxext as ox


class Suite(NamedTuple):
    tests: Mapping[str, str]  # a module of tests, and a pattern for those to run
    swaps: Mapping[str, Any]  # a name in Optax, and what takes its place


class _MultiSteps:
    """`accumulate`, behind the interface of `optax.MultiSteps`."""

    def __init__(self, opt: Any, every_k_schedule: Any, **_: Any) -> None:
        self.init, self.update = self._tx = ox.accumulate(opt, every_k_schedule)

    def gradient_transformation(self) -> optax.GradientTransformation:
        return self._tx

    def has_updated(self, state: Any) -> bool:
        return bool(ox.metrics(state)["accumulate/stepped"])


def _partition(transforms: Mapping[Any, Any], labels: Any) -> optax.GradientTransformation:
    """Our groups are named by strings."""

    def named(params: Any) -> Any:
        return jax.tree.map(str, labels(params) if callable(labels) else labels)

    return ox.partition({str(name): ox.Group(tx) for name, tx in transforms.items()}, labels=named)


def _adafactor_suite(adafactor: Any) -> Suite:
    tests = {"optax._src.alias_test": "adafactor", "optax._src.factorized_test": ""}
    swaps = {"optax._src.alias.adafactor": adafactor}
    return Suite(tests, swaps | {"optax._src.factorized.scale_by_factored_rms": ox.scale_by_factored_moments})


SUITES = {
    "adafactor": _adafactor_suite(ox.adafactor),
    "presets.optax": _adafactor_suite(ox.presets.optax),
    "accumulate": Suite(
        {
            "optax.transforms._accumulation_test": "multi_steps",
            "optax._src.alias_test": "gradient_accumulation",
            "optax.contrib._common_test": "gradient_accumulation",
        },
        {"optax.transforms._accumulation.MultiSteps": _MultiSteps},
    ),
    "partition": Suite(
        {"optax.transforms._combining_test": "PartitionTest"}, {"optax.transforms._combining.partition": _partition}
    ),
}
# By a pattern for the test's name and its error.
DIFFERENCES = {
    r"test_preserve_dtype.*'float32'\) != dtype\(bfloat16|shard_stability.*bfloat16.*equal output types"
    r"|mixed_precision.*updates dtype must match": "updates of half-precision parameters are float32",
    r"epsilon_underflow.*not raised": "statistics are float32, so eps cannot underflow",
    r"inject_hyperparams.*min_dim_size_to_factor": "min_dim_size_to_factor is Axes(min_size=...)",
    r"has no attribute '(mini_step|acc_grads)'": "the accumulator's state has other fields",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parity.optax_tests", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    flags.FLAGS.mark_as_parsed()
    unexplained = 0
    for name in names:
        outcomes = list(_run(SUITES[name]))
        failures = [failure for failure in outcomes if failure]
        print(f"{name}: {len(outcomes) - len(failures)} of {len(outcomes)} pass", flush=True)
        reasons = collections.Counter(map(_reason, failures))
        for reason, count in reasons.items():
            print(f"  {count}: {reason}")
        unexplained += sum(count for reason, count in reasons.items() if reason not in DIFFERENCES.values())
    return int(unexplained > 0)


def _run(suite: Suite) -> Iterator[str]:
    """For each test, its name and its errors, or nothing if it passes. A skipped test passes."""
    modules = {importlib.import_module(name): pattern for name, pattern in suite.tests.items()}
    with contextlib.ExitStack() as stack:
        for target, replacement in suite.swaps.items():
            stack.enter_context(mock.patch(target, replacement))
        for module, pattern in modules.items():
            tests = (test for group in unittest.defaultTestLoader.loadTestsFromModule(module) for test in group)
            for test in (test for test in tests if pattern in test.id()):
                result = unittest.TestResult()
                test.run(result)
                errors = [text for _, text in result.errors + result.failures]
                yield "\n".join([test.id(), *errors]) if errors else ""


def _reason(failure: str) -> str:
    known = (reason for pattern, reason in DIFFERENCES.items() if re.search(pattern, failure, re.DOTALL))
    error = next(iter(re.findall(r"^\w[\w.]*Error.*", failure, re.MULTILINE)), "")
    return next(known, f"UNEXPLAINED {failure.splitlines()[0]}: {error[:200]}")


if __name__ == "__main__":
    sys.exit(main())
