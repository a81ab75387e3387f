"""A store is a flat Orbax checkpoint of arrays called a0, a1, ... Such names cannot collide as users' keys do."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Sharding

from optaxext.checkpoint._hosts import TIMEOUT_SECONDS, is_primary
from optaxext.checkpoint._orbax import ocp


def start_writing(store: Path, arrays: Mapping[str, Any], *, compress: bool, separable: bool) -> Callable[[], None]:
    """Returns once `arrays` are on the host. The result waits for the store, and raises if it was not written.

    A `separable` store keeps each array in a folder of its own, which can be deleted without the others.
    """
    # Orbax looks for the parts of its one database with a glob, and silently finds none if the path has brackets.
    separable = separable or "[" in str(store)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=not separable, use_compression=compress)
    # Were the folder made in the background, a failure to make it would leave the writers waiting.
    options = ocp.AsyncOptions(timeout_secs=TIMEOUT_SECONDS, create_directories_asynchronously=False)
    checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
    checkpointer.save(store, args=ocp.args.PyTreeSave(dict(arrays)))

    def wait() -> None:
        checkpointer.close()
        if not separable and is_primary() and not (store / "manifest.ocdbt").is_file():
            raise OSError(f"Orbax left {store} without its index")

    return wait


def read(store: Path, shardings: Mapping[str, Sharding | None]) -> dict[str, Any]:
    """The named arrays. Each device reads its own part; one with no sharding arrives as a NumPy array."""
    how = {
        name: ocp.RestoreArgs(restore_type=np.ndarray) if sharding is None else ocp.ArrayRestoreArgs(sharding=sharding)
        for name, sharding in shardings.items()
    }
    arguments = ocp.args.PyTreeRestore(dict.fromkeys(how, 0), restore_args=how, partial_restore=True)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        return checkpointer.restore(store, args=arguments)
