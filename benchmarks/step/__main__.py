"""The command has a module of its own, since a spawned process cannot import a package's `__main__`."""

import os
import sys

from benchmarks.compiled.__main__ import OFFLINE

if __name__ == "__main__":
    # This process would otherwise take most of a GPU from the processes that do the runs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if any("v5e" in argument for argument in sys.argv):
        os.environ.update(OFFLINE)
    from benchmarks.step.command import main

    sys.exit(main())
