import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.helpers import assert_close, gradients_like, random_tree

SHAPES = {"vector": (7,), "matrix": (6, 5)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ox.scale_by_factored_moments(axes=ox.Axes(min_size=2)), optax.scale_by_factored_rms(min_dim_size_to_factor=2)),
        (ox.clip_by_rms(0.9), optax.clip_by_block_rms(0.9)),
        (ox.scale_by_parameter_rms(0.95), optax.scale_by_param_block_rms(0.95)),
    ],
    ids=["moments", "clip", "scale"],
)
def test_each_stage_equals_that_of_optax(ours, theirs):
    params = random_tree(SHAPES)
    our_state, their_state, update = ours.init(params), theirs.init(params), jax.jit(ours.update)
    for grads in gradients_like(params, 4):
        our_updates, our_state = update(grads, our_state, params)
        their_updates, their_state = theirs.update(grads, their_state, params)
        assert_close(our_updates, their_updates)


def test_each_stacked_layer_is_clipped_by_its_own_rms_however_large():
    layers = jnp.array([[0.3, -0.3], [4.0, -4.0], [3e38, -3e38], [0.0, 0.0]])
    clipped, _ = ox.clip_by_rms(0.5, axes=ox.Axes(stack=0)).update(layers, optax.EmptyState())
    assert_close(clipped, np.array([[0.3, -0.3], [0.5, -0.5], [0.5, -0.5], [0, 0]]))


def test_each_stacked_layer_is_scaled_by_its_own_rms():
    params = jnp.array([[3.0, 0.0], [-3.0, 0.0]])
    scaled, _ = ox.scale_by_parameter_rms(axes=ox.Axes(stack=-1)).update(jnp.ones((2, 2)), optax.EmptyState(), params)
    assert_close(scaled, np.array([[3, 1e-3], [3, 1e-3]]))


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (ox.clip_by_rms, "threshold", 0),
        (ox.scale_by_parameter_rms, "min_scale", -1),
        (ox.scale_by_factored_moments, "decay_rate", -0.8),
        (ox.scale_by_warmup, "steps", 0.1),
    ],
)
def test_a_bad_setting_is_refused_by_name(factory, name, value):
    with pytest.raises(ValueError, match=f"{name} must .* got {value}"):
        factory(**{name: value})
