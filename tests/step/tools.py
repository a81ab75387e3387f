"""The plain step as the reference, and small models in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optaxext as ox
from optaxext._wrappers.loss_scale import LossScaleState
from tests.helpers import assert_close, random_tree

LAYERS, WIDTH, VOCABULARY = 3, 8, 10
AXES = {"layers/**": ox.Axes(stack=0, min_size=4), "**": ox.Axes(min_size=4)}
SHAPES = {"embed": (VOCABULARY, WIDTH), "layers": {"kernel": (LAYERS, WIDTH, WIDTH), "bias": (LAYERS, WIDTH)}}
SCANNED = {"layers/kernel", "layers/bias"}
ALL = SCANNED | {"embed"}

# Under its flag `jax_remat3`, JAX 0.10 ignores a policy that is a function, and cannot batch a checkpoint's name.
early_remat3 = pytest.mark.skipif(jax.__version_info__ < (0, 11) and jax.config.jax_remat3, reason="JAX lacks this.")


def slow_but(names, *quick):
    """Parameters for a test, of which only the `quick` ones are not marked slow."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def adafactor(rate=1e-2, **options):
    return ox.adafactor(rate, axes=AXES, **options)


def weights(shapes=SHAPES, seed=0, dtype=jnp.float32):
    return random_tree(shapes, seed, 0.4, dtype)


def batches(steps=3, size=8):
    return [(tokens,) for tokens in np.random.default_rng(1).integers(VOCABULARY, size=(steps, size), dtype=np.int32)]


def layer(x, own):
    return x + jnp.tanh(x @ own["kernel"] + own["bias"][None])


def scan(x, layers, function=layer, **options):
    return lax.scan(lambda x, own: (function(x, own), None), x, layers, **options)[0]


def score(x, embed, tokens):
    """The embedding is the output layer too."""
    logits = x.astype(jnp.float32) @ embed.T.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, (3 * tokens + 1) % VOCABULARY).mean()


def loss_of(body):
    """The loss of a model whose middle is `body(x, params["layers"])`."""
    return lambda params, tokens: score(body(params["embed"][tokens], params["layers"]), params["embed"], tokens)


scanned_loss = loss_of(lambda x, layers: scan(x, layers, jax.checkpoint(layer)))


def plain_step(loss_fn, tx, has_aux=False):
    @jax.jit
    def step(params, state, *args, **extra):
        output, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args)
        if isinstance(state, LossScaleState):
            grads = optax.tree.scale(state.scale, grads)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, output

    return step


def compare(loss_fn, tx, params=None, data=None, *, extras=None, rtol=2e-4, atol=2e-6, **options):
    """Checks each step against the plain one from the same start, and returns the report and the last results."""
    params, data = weights() if params is None else params, batches() if data is None else data
    step = ox.train_step(loss_fn, tx, **options)
    plain, state = plain_step(loss_fn, tx, options.get("has_aux", False)), jax.jit(tx.init)(params)
    for index, args in enumerate(data):
        extra = extras[index] if extras else {}
        expected = plain(params, state, *args, **extra)
        params = jax.device_put(params, may_alias=False)  # the step deletes it
        if not index:
            report = ox.describe_step(step, params, state, *args, **extra)
        actual = step(params, state, *args, **extra)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        assert [leaf.dtype for leaf in jax.tree.leaves(actual)] == [leaf.dtype for leaf in jax.tree.leaves(expected)]
        assert_close(*(_comparable(tree) for tree in (actual, expected)), rtol=rtol, atol=atol)
        params, state, _ = expected
    return report, actual


def stacked(layers=32, width=128):
    return {"embed": (VOCABULARY, width), "layers": {"kernel": (layers, width, width), "bias": (layers, width)}}


def report_of(loss, tx, shapes, **options):
    params = jax.eval_shape(lambda: weights(shapes))
    return ox.describe_step(ox.train_step(loss, tx, **options), params, jax.eval_shape(tx.init, params), *batches(1)[0])


def assert_all_in_backward(plan, paths=ALL, passes=1):
    assert (plan.after_backward, set(plan.in_backward), plan.backward_passes) == ({}, set(paths), passes), plan


def _comparable(tree):
    def numbers(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.nan_to_num(np.asarray(jax.random.key_data(leaf) if is_key else leaf), nan=12345.0)

    return jax.tree.map(numbers, tree)
