"""Where an optimizer guesses wrongly, `train_step` refuses it. With inferred axes it has nothing to say."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.roles.test_programs import TOKENS, X, abstract, conv, dense, scanned

pytestmark = pytest.mark.lenient


def setup_warnings(loss, tx, params):
    """Those of a first call, but for the one about leaves that step late."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        ox.train_step(loss, tx, in_backward=False).trace(params, jax.eval_shape(tx.init, params), X, TOKENS)
    return [str(own.message) for own in caught]


def under_a_head(name, shape, layer):
    def loss(params, x, tokens):
        return jnp.sum(jnp.resize(layer(x, params[name], tokens), (2, 4)) @ params["lm_head"])

    return loss, abstract({name: shape, "lm_head": (4, 3)})


def out_of_heads(x, w, _):
    return jax.lax.map(lambda w: jnp.tensordot(jnp.resize(x, (6, 4, 32)), w, 2), w)


def scales(x, w, _):
    return jax.lax.scan(lambda x, w: (x * w, None), x, w)[0]


NORMUON, SINKGD = (functools.partial(optimizer, matrices="w") for optimizer in (ox.normuon, ox.sinkgd))
MISREAD = {
    "convolution": (NORMUON, (7, 7, 3, 64), lambda x, w, _: conv(x, w), "Axes(rows=(0, 1, 2), cols=3)"),
    "heads": (NORMUON, (8, 2, 4), lambda x, w, _: jnp.tensordot(x, w, 1), "Axes(rows=0, cols=(1, 2))"),
    "transposed": (SINKGD, (5, 8), lambda x, w, _: x @ w.T, "Axes(rows=1, cols=0)"),
    "scanned norm": (NORMUON, (3, 8), scales, "Axes(stack=0)"),
    "axis 1": (NORMUON, (8, 3, 8), lambda x, w, _: scanned(x, w.swapaxes(0, 1)), "Axes(rows=0, cols=2, stack=1)"),
    "scanned heads": (ox.adafactor, (4, 4, 32, 128), out_of_heads, "Axes(rows=(1, 2), cols=3, stack=0)"),
    "small stack": (ox.adafactor, (2, 8, 8), lambda x, w, _: scanned(x, w), "Axes(rows=1, cols=2, stack=0)"),
    "stack of vectors": (ox.came, (3, 8), scales, "Axes(stack=0)"),
}


@pytest.mark.parametrize(("optimizer", "shape", "layer", "words"), MISREAD.values(), ids=MISREAD)
def test_a_default_that_the_model_contradicts_is_refused_with_the_remedy(optimizer, shape, layer, words):
    loss, params = under_a_head("w", shape, layer)
    with pytest.raises(ValueError, match=rf'^"w": .*infer_axes.*{re.escape(words)}'):
        setup_warnings(loss, optimizer(0.1), params)
    assert setup_warnings(loss, optimizer(0.1, axes=ox.infer_axes(loss, params, X, TOKENS)), params) == []


def test_given_axes_are_obeyed_but_a_stack_that_they_leave_out_is_refused():
    loss, params = under_a_head("w", (2, 8, 8), lambda x, w, _: scanned(x, w))
    for tx in (ox.adafactor(0.1, axes=ox.Axes()), ox.adafactor(0.1, axes={"w": ox.Axes()}), ox.presets.optax(0.1)):
        assert setup_warnings(loss, tx, params) == []
    with pytest.raises(ValueError, match="it is a stack"):
        setup_warnings(loss, ox.accumulate(ox.adafactor(0.1, axes={"lm_head": ox.Axes()}), 2), params)


def two_layers(params, x, tokens):
    return jnp.sum(dense(x, params["up"]) @ params["fc"])


def test_optaxs_muon_on_the_head_is_warned_of():
    params = abstract({"up": (8, 8), "fc": (8, 3)})
    assert [own[:34] for own in setup_warnings(two_layers, optax.contrib.muon(0.1), params)] == [
        '"fc": Optax\'s muon orthogonalises '
    ]


@pytest.mark.parametrize(
    "tx",
    [
        ox.normuon(0.1, matrices="*"),
        ox.normuon(0.1, matrices="up", axes=ox.Axes(rows=1, cols=0)),
        ox.came(0.1, axes=ox.Axes(factored=False)),
        ox.adafactor(0.1),
    ],
)
def test_a_choice_is_no_mistake(tx):
    assert setup_warnings(two_layers, tx, abstract({"up": (8, 8), "fc": (8, 3)})) == []


def test_advice_from_shapes_does_not_fold_layers_into_rows():
    (sentence,) = ox.describe(ox.adafactor(), abstract({"out": (4, 4, 32, 128)})).warnings
    assert (
        'if its first axis counts layers, name the roles: axes={"out": Axes(rows=(1, 2), cols=3, stack=0)}' in sentence
    )


LLAMA = {"embed_tokens": jnp.ones((9, 8)), "up": jnp.ones((2, 8, 8)), "lm_head": jnp.ones((8, 9))}


def llama(params, tokens):
    return jnp.sum(scanned(params["embed_tokens"][tokens], params["up"]) @ params["lm_head"])


def test_a_configs_muon_needs_axes_and_then_leaves_the_ends_to_adam():
    config = {"optimizer": "muon", "learning_rate": 0.1}
    with pytest.raises(ValueError, match="infer_axes"):
        ox.config.build(config).init(LLAMA)
    tx = ox.config.build(config, axes=ox.infer_axes(llama, LLAMA, TOKENS))
    assert ox.describe(tx, LLAMA).warnings == ()
    is_muon = lambda node: isinstance(node, optax.contrib.MuonState)  # noqa: E731
    (muon,) = filter(is_muon, jax.tree.leaves(tx.init(LLAMA), is_muon))
    assert [leaf.shape for leaf in jax.tree.leaves(muon.mu)] == [(2, 8, 8)]


def test_configs_take_inferred_axes_in_each_place(tmp_path):
    params = {"a": jnp.ones((9, 8)), "embed": jnp.ones((2, 8, 8)), "c": jnp.ones((8, 9))}
    axes = ox.infer_axes(
        lambda p, tokens: llama(dict(zip(LLAMA, (p["a"], p["embed"], p["c"]), strict=True)), tokens), params, TOKENS
    )
    inline = {"optimizer": {"name": "normuon", "axes": axes}, "learning_rate": 0.1}
    ox.config.dump(inline, tmp_path / "run.yaml")
    groups = {"ends": {"select": axes.select("embedding", "head"), "optimizer": "adam"}, "rest": {}}
    for tx in [
        ox.config.build(inline),
        ox.config.build(ox.config.load(tmp_path / "run.yaml")),
        ox.config.build({"optimizer": ["clip_by_rms", "normuon"], "learning_rate": 0.1}, axes=axes),
        ox.config.build({"optimizer": "normuon", "learning_rate": 0.1, "groups": groups}, axes=axes),
    ]:
        leaves = ox.describe(tx, params).leaves
        assert {path: own.factoring for path, own in leaves.items() if own.matrix} == {"embed": "2 of 8 x 8"}
    own = ox.config.build({"optimizer": {"name": "adafactor", "axes": {"factored": False}}}, axes=axes)
    assert not any(leaf.factored for leaf in ox.describe(own, params).leaves.values())
    with pytest.raises(ValueError, match=r"axes\.a\.role: Expected a role"):
        ox.config.build({"optimizer": {"name": "came", "axes": {"a": {"role": "kernel"}}}})
    with pytest.raises(ValueError, match="axes must be an Axes"):
        ox.config.build({}, axes="layers")


def test_monitor_gives_a_norm_for_each_layer_inside_the_backward_pass():
    def loss(params, x):
        return jnp.sum(scanned(x, params["layers"]) @ params["head"])

    rng = np.random.default_rng(0)
    params, x = {"layers": jnp.asarray(rng.normal(size=(3, 8, 8))), "head": jnp.ones((8, 2))}, jnp.ones((4, 8))
    expected = np.linalg.norm(jax.grad(loss)(params, x)["layers"], axis=(1, 2))
    tx = ox.monitor(optax.sgd(0.1), per_layer=ox.infer_axes(loss, params, x))
    step, state = ox.train_step(loss, tx), tx.init(params)
    assert "layers" in ox.describe_step(step, params, state, x).in_backward
    norms = {name: value for name, value in ox.metrics(step(params, state, x)[1]).items() if "layer_grad" in name}
    assert list(norms) == [f"health/layer_grad_norm/layers/{at}" for at in range(3)]
    np.testing.assert_allclose(list(norms.values()), expected, rtol=1e-5)


def test_monitor_names_an_expert_by_both_of_its_axes_and_leaves_out_what_is_frozen():
    params = {"experts": jnp.ones((2, 4, 3), jnp.bfloat16), "frozen": jnp.ones((2, 4, 3))}
    groups = {"frozen": ox.Group(None, "frozen"), "rest": ox.Group(optax.sgd(0.1))}
    tx = ox.monitor(ox.partition(groups), per_layer=ox.Axes(stack=(0, 2)))
    grads = params | {"experts": params["experts"].at[1, :, 2].set(2.0**100)}
    found = ox.metrics(tx.update(grads, tx.init(params), params)[1])
    norms = {name.partition("layer_grad_norm/")[2]: float(own) for name, own in found.items() if "layer_" in name}
    assert norms == {f"experts/{layer}/{expert}": 2 for layer in (0, 1) for expert in (0, 1, 2)} | {
        "experts/1/2": 2**101
    }
    with pytest.raises(ValueError, match="per_layer must be an Axes"):
        ox.monitor(optax.sgd(0.1), per_layer=True)
    with pytest.raises(ValueError, match="per_layer names no stack"):
        ox.config.build({"monitor": {"per_layer": True}})
