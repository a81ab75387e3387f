"""Compares a fused function with the same function as it was written."""

import jax
import jax.numpy as jnp
import numpy as np

import optaxext as ox
from optaxext._attention.choice import Target
from optaxext._attention.fusion import fuse_graph
from optaxext._program.graph import Graph

T = 272  # three blocks, with an overlap


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def operands(*shape, dtype=jnp.float32):
    return tuple(normal(*shape, seed=seed, dtype=dtype) for seed in range(3))


def sites(function, *args):
    return fuse_graph(Graph.of(jax.make_jaxpr(function)(*args)), Target(jax.devices()[0]))[1]


def surely_fused(function, *args):
    """`fuse_attention(function)`, having checked that it does fuse something for these arguments."""
    assert [site.kernel for site in sites(function, *args)] == ["blocks"]
    return ox.fuse_attention(function)


def with_gradients(function, floats, *others):
    """The result, and the gradients of `floats` for a cotangent that is not constant."""

    def both(floats, *others):
        result, backward = jax.vjp(lambda own: function(own, *others), floats)
        return result, backward(jax.tree.map(_waves, result))

    return jax.jit(both)(floats, *others)


def _waves(x):
    return jnp.zeros_like(x) + np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype)


def assert_close(found, expected, tolerance=2e-5):
    scale = max(float(np.nanmax(np.abs(np.asarray(leaf, np.float64)), initial=0)) for leaf in jax.tree.leaves(expected))
    for own, right in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (own.dtype, own.shape) == (right.dtype, right.shape)
        own, right = np.asarray(own, np.float64), np.asarray(right, np.float64)
        size = max(float(np.nanmax(np.abs(right), initial=0)), 0.05 * scale)
        np.testing.assert_allclose(own, right, rtol=0, atol=tolerance * size)


def check(function, floats, *others, kernels=("blocks",), tolerance=2e-5):
    """`function(floats, *others)` gets these `kernels`, and keeps its result and gradients."""
    found = sites(function, floats, *others)
    assert tuple(site.kernel for site in found) == kernels, found
    actual, plain = (with_gradients(own, floats, *others) for own in (ox.fuse_attention(function), function))
    assert_close(actual, plain, tolerance)
