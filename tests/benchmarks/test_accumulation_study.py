import json

import pytest

from benchmarks.accumulation_study import __main__ as command
from benchmarks.accumulation_study.measure import against_curve

SEEDS = (0.0, 0.05, -0.03)


def runs(steps, loss, noise=(0, 0, 0)):
    return {"steps": [steps] * 3, "loss": [loss + seed + own for seed, own in zip(SEEDS, noise, strict=True)]}


CURVE = [runs(800, 2.00), runs(400, 2.01), runs(200, 2.05), runs(100, 2.15)]


@pytest.mark.parametrize(
    ("rule", "saving", "wins"),
    [
        (runs(400, 2.01), 0.0, False),
        (runs(200, 2.01), 0.5, True),
        (runs(200, 2.01, noise=(0.03, -0.03, 0)), 0.5, False),
        (runs(100, 2.05), 0.5, False),
        (runs(400, 2.05), -1.0, False),
        (runs(50, 2.5), None, False),
    ],
    ids=["on the curve", "ahead", "within the noise", "too far from window 1", "behind", "beyond the curve"],
)
def test_a_rule_is_set_against_the_curve_of_fixed_windows(rule, saving, wins):
    found = against_curve(rule, CURVE)
    assert found["saving"] == pytest.approx(saving, abs=1e-9)
    assert found["wins"] == wins


@pytest.mark.slow
@pytest.mark.lenient
def test_the_quick_study_gives_every_window_the_same_data(tmp_path):
    command.main(["--quick", "--output", str(tmp_path)])
    (case,) = json.loads((tmp_path / "accumulation_study.json").read_text())["cases"]
    assert {window: own["steps"] for window, own in case["fixed"].items()} == {"1": [100, 100], "8": [13, 13]}
    assert all(4 <= steps <= 50 for own in case["rules"].values() for steps in own["steps"])
    assert (tmp_path / "accumulation.png").stat().st_size
