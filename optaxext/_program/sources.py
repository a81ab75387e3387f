"""Where in the user's code an op was written."""

import dataclasses
import sys
from pathlib import Path

from optaxext._program.graph import Op

_FRAMEWORKS = ("jax", "optaxext", "optax", "flax", "equinox", "jaxtyping", "keras", "haiku")


def source_line(op: Op) -> str | None:
    """The innermost frame of the user's own code, or else of any library but JAX and this one."""
    traceback = op.equation.source_info.traceback if op.equation else None
    frames = [(Path(frame.file_name), frame.line_num) for frame in (traceback.frames if traceback else ())]
    for skipped in (_FRAMEWORKS, _FRAMEWORKS[:2]):
        folders = [Path(file).parent for name in skipped if (file := getattr(sys.modules.get(name), "__file__", None))]
        for path, line in frames:
            if path.parent != Path(dataclasses.__file__).parent and not any(map(path.is_relative_to, folders)):
                return f"{path}:{line}"
    return None
