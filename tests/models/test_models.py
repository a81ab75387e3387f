"""Every leaf's role and axes, and a step under a memory limit beside the one that users write by hand."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import optaxext as ox
from tests.models import models

pytestmark = [pytest.mark.slow, pytest.mark.lenient]


def checked_axes(loss, params, args, leaves):
    axes = ox.infer_axes(loss, params, *args)
    assert {path: (axes.roles[path], axes[path]) for path in axes} == leaves
    return axes


def plain_step(loss, tx, params, args):
    """Its peak, and its results."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, *args):
        output, grads = jax.value_and_grad(loss, has_aux=True)(params, *args)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, output

    arguments = jax.tree.map(jax.numpy.array, params), jax.jit(tx.init)(params), *args
    compiled = step.lower(*arguments).compile()
    return models.peak_bytes(compiled), compiled(*arguments)


@pytest.mark.parametrize(
    ("make", "weights"),
    [(models.hugging_face_llama, 3), (models.keras_hub_gemma, 3), (models.keras_hub_resnet, np.inf)],
)
def test_a_model_takes_the_plain_step_in_a_third_of_its_memory(make, weights):
    loss, params, args, leaves = make()
    tx, before = ox.adafactor(1e-2, axes=checked_axes(loss, params, args, leaves)), jax.tree.map(np.array, params)
    # Reversing the batch changes the ResNet's own gradients by 0.004, which flips signs in Adafactor's first step.
    tx, tolerance = (optax.sgd(1.0), 0.02) if make is models.keras_hub_resnet else (tx, 1e-3)
    peak, (expected, _, output) = plain_step(loss, tx, params, args)

    limit = min(peak // 3, weights * sum(leaf.nbytes for leaf in jax.tree.leaves(params)))
    step, state = ox.train_step(loss, tx, has_aux=True, memory_limit=limit), jax.jit(tx.init)(params)
    assert models.peak_bytes(step.lower(params, state, *args).compile()) <= limit
    params, _, ours = step(params, state, *args)
    models.assert_same_move(params, expected, before, tolerance)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), ours, output)


def test_tunixs_qwen_steps_under_a_limit_as_the_plain_step_does():
    model = models.qwen_module()
    graph, before = nnx.split(nnx.clone(model))
    before, leaves = jax.tree.map(np.array, before), models.paths(nnx.to_pure_dict(before))
    axes = checked_axes(models.qwen_loss, model, [models.TOKENS], models.by_name(leaves, models.QWEN_RULES))
    tx = ox.adafactor(1e-2, axes=axes)
    peak, (expected, _, (loss, _)) = plain_step(
        lambda params, tokens: (models.qwen_loss(nnx.merge(graph, params), tokens), None), tx, before, [models.TOKENS]
    )

    step, optimizer = (
        ox.nnx.train_step(models.qwen_loss, memory_limit=peak // 3),
        nnx.Optimizer(model, tx, wrt=nnx.Param),
    )
    assert ox.describe_step(step, model, optimizer, models.TOKENS).peak_bytes <= peak // 3
    np.testing.assert_allclose(step(model, optimizer, models.TOKENS), loss, rtol=1e-5)
    models.assert_same_move(nnx.state(model), expected, before)
