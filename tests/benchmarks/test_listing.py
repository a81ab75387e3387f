"""`python -m benchmarks` lists all that can be run, and no other test leans on a benchmark."""

import re
from pathlib import Path

from benchmarks import __main__ as command

ROOT = Path(__file__).parents[2]


def test_every_program_is_listed(capsys):
    programs = {
        ".".join(file.relative_to(ROOT / "benchmarks").with_suffix("").parts).removesuffix(".__main__")
        for file in (ROOT / "benchmarks").rglob("*.py")
        if '__name__ == "__main__"' in file.read_text(encoding="utf-8")
    }
    assert command.main([]) == 0
    assert set(re.findall(r"^  (\S+)", capsys.readouterr().out, re.MULTILINE)) == programs - {"__main__"}


def test_an_unknown_name_is_refused(capfd):
    assert command.main(["adafacter"]) == 2
    assert "there is no comparison 'adafacter'" in capfd.readouterr().err


def test_only_the_benchmarks_own_tests_import_them():
    others = [file for file in (ROOT / "tests").rglob("*.py") if file.parent != Path(__file__).parent]
    uses = re.compile(r"(from|import) benchmarks|\"benchmarks\.")
    assert [file.name for file in others if uses.search(file.read_text(encoding="utf-8"))] == []
