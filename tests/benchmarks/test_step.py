"""The command that measures `train_step`: what it records, and that each kind of part runs."""

import json

import pytest

from benchmarks.step import command
from benchmarks.step.cases import Row, chosen


def test_a_row_replaces_only_its_own_record_and_a_miss_fails_the_command(monkeypatch, tmp_path):
    def part(args):
        """Two rows, of which one misses."""
        for name, size in chosen(args, {"small": 1, "large": 3}):
            yield Row(name, {"size": size}, {"under 2": size < 2})

    monkeypatch.setitem(command.PARTS, "toy", part)
    assert command.main(["toy", "--only", "large", "--output", str(tmp_path)]) == 1
    assert command.main(["toy", "--only", "small", "--output", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "step_toy.json").read_text())["rows"]
    assert rows == {
        name: {"size": size, "targets": {"under 2": size < 2}} for name, size in [("large", 3), ("small", 1)]
    }
    with pytest.raises(SystemExit, match=r"no row medium\. The rows are small, large"):
        command.main(["toy", "--only", "medium", "--output", str(tmp_path)])


@pytest.mark.slow
@pytest.mark.lenient
@pytest.mark.parametrize(
    ("part", "row", "figure"), [("guard", "scanned", "time_ratio"), ("planning", "scanned", "ratio")]
)
def test_a_timed_part_records_its_figure(tmp_path, part, row, figure):
    assert command.main([part, "--quick", "--only", row, "--output", str(tmp_path)]) == 0
    assert json.loads((tmp_path / f"step_{part}.json").read_text())["rows"][row][figure] > 0
