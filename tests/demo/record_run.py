"""Stores a short run of a release's demo, on the tests' narrow model, for later releases to resume.

PYTHONPATH=<the release's tree> python tests/demo/record_run.py tests/demo/released/<its commit>
"""

import functools
import sys
import tempfile
from pathlib import Path

from optaxext.demo import _cli, _run, model

TEXT = "".join(f"Line {number}: the café opens at nine.\n" for number in range(100))
SIZE = model.Size(width=16, layers=1)
STEPS = 30

if __name__ == "__main__":
    _run.init_model = functools.partial(model.init_model, SIZE)
    with tempfile.TemporaryDirectory() as folder:
        book = Path(folder, "book.txt")
        book.write_text(TEXT, encoding="utf-8")
        sys.exit(_cli.main(["--data", str(book), "--steps", str(STEPS), "--checkpoint", sys.argv[1], "--json"]))
