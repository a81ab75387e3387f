"""The command for a real device, and the reading of a program that was compiled for one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import device
from benchmarks.compiled import kernels


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks.device", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_each_pallas_contender_is_compared_with_its_twin():
    comparison = {"adamw": {"step_ms": 9.0}, "ours": {"step_ms": 6.0}, "ours, pallas": {"step_ms": 4.0}}
    assert device.pallas_speedups({"small": comparison, "other": {"ours": {"trace_s": 1.0}}}) == {"small: ours": 1.5}


@pytest.mark.slow
def test_without_a_device_nothing_is_recorded(tmp_path):
    result = run("--json", tmp_path / "figures.json")
    assert result.returncode == 2
    assert "finds no TPU or GPU" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_quick_run_records_both_back_ends_and_says_that_it_is_no_timing(tmp_path):
    result = run("--quick", "--only", "fused", "--json", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "figures.json").read_text())
    assert "not timings" in report["kind"]
    assert "falls back to XLA" in report["kernel"]
    assert list(report["pallas_speedups"]) == ["fused: ox.adafactor"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('custom_call_target="tpu_custom_call", {"used_scoped_memory_configs":[{"size":"9437184"}]}', ("TPU", 9.0)),
        ('custom_call_target="mosaic_gpu_v2"', ("Mosaic GPU", None)),
        ('fusion(%a), kind=kCustom, backend_config={"kind":"__triton"}', ("XLA", None)),
    ],
)
def test_reads_the_kernel_of_a_compiled_program(line, expected):
    assert kernels.read_kernel(f"ENTRY main {{\n  %call = f32[8] {line}\n}}") == expected
