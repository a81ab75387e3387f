"""The global clip, the loss scale and sizes, as a config writes them."""

import jax
import jax.numpy as jnp
import pytest
from yaml import safe_load

import optaxext as ox

PARAMS = {"a": jnp.zeros(()), "b": jnp.zeros(())}


def build(text):
    return ox.config.build({"optimizer": "sgd", "learning_rate": 1} | safe_load(text))


def first_steps(tx, scale=1.0):
    """The steps for a gradient of (3, 4) times `scale`."""
    updates, _ = jax.jit(tx.update)({"a": jnp.float32(3 * scale), "b": jnp.float32(4 * scale)}, tx.init(PARAMS), PARAMS)
    return [-float(update) for update in updates.values()]


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("clip_globally: 1.0", [0.6, 0.8]),
        ("clip_globally: {max_norm: 2.5}", [1.5, 2]),
        ("clip_globally: false", [3, 4]),
        ("optimizer: {name: clip_globally, tx: sgd, max_norm: 1}", [0.6, 0.8]),
        ("optimizer: {name: clip_globally, inner: sgd, max_norm: 1}", [0.6, 0.8]),
        ("optimizer: {name: clip_globally, inner: sgd, max_norm: null}", [3, 4]),
        ("groups: {a: {select: a, clip_globally: 2}, b: {}}", [2, 4]),
        ("{clip_globally: 2, groups: {a: {select: a, optimizer: frozen}, b: {}}}", [0, 2]),
    ],
)
def test_clip_globally_is_a_name_and_a_key(text, steps):
    assert first_steps(build(text)) == pytest.approx(steps, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "scale"),
    [
        ("dynamic_loss_scale: true", 2**15),
        ("dynamic_loss_scale: {initial_scale: 64, growth_interval: 10}", 64),
        ("optimizer: {name: dynamic_loss_scale, tx: sgd, initial_scale: 64}", 64),
        ("optimizer: {name: ox.dynamic_loss_scale, inner: sgd}", 2**15),
    ],
)
def test_the_clip_and_the_groups_see_the_gradients_without_the_loss_scale(text, scale):
    tx = build(f"{text}\nclip_norm: 10\nskip_spikes: true\naccumulate: 1\ngroups: {{a: {{select: a}}, b: {{}}}}")
    assert ox.metrics(tx.init(PARAMS))["loss_scale/scale"] == scale
    assert first_steps(tx, scale) == pytest.approx([3, 4])


def test_train_step_scales_the_loss_for_a_config():
    def loss(kernel):
        return 1e-8 * jnp.sum(kernel.astype(jnp.float16), dtype=jnp.float32)  # 1e-8 is 0 in float16

    kernel, tx = jnp.zeros(4), build("{dynamic_loss_scale: true, clip_norm: 1}")
    kernel, _, _ = ox.train_step(loss, tx, in_backward=False)(kernel, tx.init(kernel))
    assert kernel.tolist() == pytest.approx([-1e-8] * 4, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groups: {a: {dynamic_loss_scale: true}}", "goes at the top"),
        ("groups: {a: {optimizer: {name: dynamic_loss_scale, tx: sgd}}}", "goes at the top"),
        ("optimizer: [zero_nans, {name: dynamic_loss_scale, tx: sgd}]", "goes at the top"),
        ("dynamic_loss_scale: {initial_scale: 0}", "^dynamic_loss_scale.initial_scale: "),
        ("clip_globally: true", "^clip_globally: Expected a number"),
        ("clip_globally: 0", "^clip_globally: max_norm must"),
        ("offload: {min_bytes: large}", '^offload.min_bytes: .*such as "24GiB"'),
        ("fuse: {max_leaf_bytes: '1,5 MiB'}", '^fuse.max_leaf_bytes: .*such as "24GiB"'),
    ],
)
def test_a_misplaced_wrapper_or_a_bad_value_is_refused_with_its_key(text, message):
    with pytest.raises(ValueError, match=message):
        build(text)


@pytest.mark.parametrize(("size", "host_bytes"), [("1KiB", 1024), ("1.001 kB", 1024), ("2KiB", 0), (1025, 0)])
def test_a_size_is_a_number_or_a_text(size, host_bytes):
    tx = build(f"{{optimizer: {{name: sgd, momentum: 0.9}}, offload: {{min_bytes: {size}}}}}")
    assert ox.describe(tx, {"w": jnp.zeros(256)}).host_bytes == host_bytes
