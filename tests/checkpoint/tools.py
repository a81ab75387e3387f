"""What the checkpoint tests share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from optaxext.checkpoint import Checkpointer

REPOSITORY = Path(__file__).parents[2]


def saved(folder, tree, step=0, **options):
    """A new Checkpointer on `folder`, after another has gone on with the run there and saved `tree`."""
    with Checkpointer(folder, **options) as writer:
        resume(writer)
        assert writer.save(step, tree, force=True)
    return Checkpointer(folder, **options)


def resume(checkpointer):
    """Joins the latest run, if it can be read, and loads nothing."""
    with contextlib.suppress(ValueError, OSError):
        checkpointer.restore({}, extra="skip")


def scrambled(tree, seed=0):
    """`tree` with other values in every leaf, as if it had been trained, but with nothing to compile."""
    rng = np.random.default_rng(seed)

    def other(leaf):
        if jnp.issubdtype(leaf.dtype, jnp.integer):
            return jax.device_put(np.full(leaf.shape, 7, leaf.dtype))
        return jax.device_put(np.asarray(rng.uniform(1, 2, leaf.shape), leaf.dtype))

    return jax.tree.map(other, tree)


def abstract(tree):
    return jax.eval_shape(lambda: tree)


def assert_identical(actual, expected):
    """The same containers, types and bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert _signature(ours) == _signature(theirs), jax.tree_util.keystr(path)


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def python(*arguments):
    """A child process on the CPU, started in the repository's root."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, cwd=REPOSITORY, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*children):
    """The output of each, once all have succeeded."""
    try:
        outputs = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children), "\n".join(outputs)
    return outputs


def _signature(leaf):
    if not hasattr(leaf, "dtype"):
        return type(leaf), repr(leaf)
    data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    return type(leaf), leaf.dtype, leaf.shape, getattr(leaf, "weak_type", None), np.asarray(data).tobytes()
