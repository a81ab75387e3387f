"""Small tools that tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def random_tree(shapes, seed=0, scale=1.0, dtype=jnp.float32):
    """Normal arrays in place of the shape tuples in `shapes`."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(scale * rng.standard_normal(shape), dtype),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def gradients_like(params, steps, seed=1, scale=1.0):
    """One random gradient tree a step."""
    rng = np.random.default_rng(seed)
    return [
        jax.tree.map(lambda leaf: jnp.asarray(scale * rng.standard_normal(leaf.shape), leaf.dtype), params)
        for _ in range(steps)
    ]


def apply(params, updates):
    """`optax.apply_updates`, which itself mixes dtypes when the parameters are half precision."""
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(params, updates)


def train(tx, params, gradients, state=None, extras=None):
    """The parameters and state after one jitted step a gradient. `extras` holds one dict of arguments a step."""

    @jax.jit
    def step(params, state, grads, extra):
        updates, state = tx.update(grads, state, params, **extra)
        return apply(params, updates), state

    state = tx.init(params) if state is None else state
    for index, grads in enumerate(gradients):
        params, state = step(params, state, grads, extras[index] if extras else {})
    return params, state


def assert_close(actual, expected, rtol=1e-5, atol=1e-7):
    """Compares two trees leaf by leaf, whatever their containers."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(_wide(ours), _wide(theirs), rtol=rtol, atol=atol, equal_nan=False)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def _wide(leaf):
    return np.asarray(leaf).astype(np.complex128 if np.iscomplexobj(leaf) else np.float64)
