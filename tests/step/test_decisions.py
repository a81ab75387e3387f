"""An op that jumps decides alike in the forward and the backward pass, and reads one rounding of each value.

Whether a real product rounds otherwise in another loop depends on the machine. So here each one is made to.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._program import axis_rules
from optaxext._program.graph import Op
from optaxext._rewrite import tiled_call, tiles
from optaxext._rewrite.remat import Keep
from tests.helpers import assert_close
from tests.step.random_programs import ACTIVATIONS, HEADS, forced_plan, own_rounding, relative_error
from tests.step.tools import early_remat3, slow_but, weights

ROWS, WIDTH, WORDS, TILE = 48, 8, 64, 2**11
TOKENS = np.arange(ROWS, dtype=np.int32)


@pytest.fixture
def noisy_tiles(monkeypatch):
    """Each loop's blocks of a product differ from the other loops' in their last bits."""
    rule, rng = axis_rules.RULES["dot_general"], np.random.default_rng(0)

    def run(*arguments):
        (block,) = rule.run(*arguments)
        return [block * (1 + 1e-6 * rng.normal(size=block.shape)).astype(block.dtype)]

    monkeypatch.setitem(axis_rules.RULES, "dot_general", rule._replace(run=run))


def loss_with(name):
    def loss(params):
        z = params["x"] @ params["head"]
        return jnp.mean(HEADS[name](z, TOKENS) if name in HEADS else (ACTIVATIONS[name](z, TOKENS) + 1) ** 2)

    return loss, weights({"x": (ROWS, WIDTH), "head": (WIDTH, WORDS)})


TIES = ["max", "column min", "max of all", "max sim", "top-k softmax", "over largest", "over largest of all", "winner"]
TIES += ["own maximum", "over kth", "median mask", "own entry", "marked entry", "record", "softmax by hand", "clip"]


@pytest.mark.parametrize("name", slow_but(TIES, "max", "top-k softmax", "own maximum", "over kth"))
def test_a_tie_survives_tiles(name, noisy_tiles):
    loss, params = loss_with(name)
    assert relative_error(jax.jit(jax.grad(ox.tile(loss, TILE)))(params), jax.jit(jax.grad(loss))(params)) < 1e-4


def test_the_verifier_sees_two_roundings(monkeypatch):
    for module in (tiles, tiled_call):
        monkeypatch.setattr(module, "seal_decisions", lambda graph, _: graph)
    _, params = loss_with("max")

    def both_ways(params):
        z = params["x"] @ params["head"]
        return jnp.sum(z == jnp.minimum(z.max(0), z.max(1, keepdims=True)))

    with pytest.warns(ox.SetupWarning, match="eq may read two roundings"):
        jax.jit(ox.tile(both_ways, TILE)).lower(params)


def test_equal_winners_share_the_gradient():
    def loss(head):
        return (jnp.ones((ROWS, 1)) @ head).max(1).sum()

    head = jnp.zeros((1, WORDS)).at[0, [3, 60]].set(1)
    assert_close(jax.jit(jax.grad(ox.tile(loss, TILE)))(head), head * ROWS / 2)


# Each turns scores that are all nearly 1 into whole numbers. The gradient of a gain on those shows how it decided.
DECISIONS = {
    "comparison": lambda z: (z > 1).astype(z.dtype),
    "argmax": lambda z: jax.nn.one_hot(z.argmax(1), z.shape[1]),
    "top_k": lambda z: jax.nn.one_hot(lax.top_k(z, 2)[1], z.shape[1]).sum(1),
    "argsort": lambda z: jnp.argsort(z, 1).astype(z.dtype),
    "floor": jnp.floor,
    "sign": lambda z: jnp.sign(z - 1),
    "cast": lambda z: z.astype(jnp.int8).astype(z.dtype),
    "custom rule": lambda z: own_rounding(z - 0.5),
    "in a branch": lambda z: lax.cond(z[0, 0] > 0, jnp.floor, jnp.zeros_like, z),
}


@pytest.mark.parametrize("name", slow_but(DECISIONS, "comparison", "top_k"))
def test_the_backward_pass_of_tiles_follows_the_forward_one(name, noisy_tiles):
    def loss(gains, x):
        return jnp.sum(gains * DECISIONS[name](x @ jnp.full((WIDTH, WORDS), 1 / WIDTH)))

    gains = weights((ROWS, WORDS))
    value, grads = jax.jit(jax.value_and_grad(ox.tile(loss, TILE)))(gains, jnp.ones((ROWS, WIDTH)))
    assert value == pytest.approx(np.vdot(gains, grads), abs=0.02)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "policy", [None, POLICIES.save_only_these_names("other"), pytest.param(POLICIES.dots_saveable, marks=early_remat3)]
)
def test_a_users_checkpoint_under_tiles_follows_the_forward_pass(policy, noisy_tiles):
    def loss(gains, x):
        return jnp.sum(gains * jnp.floor(x @ jnp.full((WIDTH, WORDS), 1 / WIDTH)))

    gains, tiled = weights((ROWS, WORDS)), ox.tile(jax.checkpoint(loss, policy=policy), TILE)
    value, grads = jax.jit(jax.value_and_grad(tiled))(gains, jnp.ones((ROWS, WIDTH)))
    assert value == pytest.approx(np.vdot(gains, grads), abs=0.02)


def wobble(z):
    """`z`, with other last bits each time that it is computed."""
    noise = jax.pure_callback(lambda z: next(NOISE).normal(size=z.shape).astype(z.dtype), z, lax.stop_gradient(z))
    return z + 1e-5 * noise


NOISE = map(np.random.default_rng, itertools.count())


def gain_gradients(layer, how):
    """Each layer's decisions in the forward pass, and the gradient of the gains on them."""

    def loss(params):
        def step(x, own):
            shown, used = layer(wobble(x @ own["kernel"] + 1), own["gains"])
            return x, (shown, used.sum())

        x = jnp.zeros((ROWS, WIDTH))
        if how == "unrolled":
            results = [step(x, jax.tree.map(lambda leaf, at=at: leaf[at], params))[1] for at in range(4)]
            shown, used = (jnp.stack(each) for each in zip(*results, strict=True))
        else:
            shown, used = lax.scan(step, x, params)[1]
        return used.sum(), shown

    params = {"kernel": jnp.ones((4, WIDTH, WORDS)), "gains": jnp.zeros((4, ROWS, WORDS))}
    if how in ("scanned", "unrolled"):
        grads, shown = jax.jit(jax.grad(ox.remat_layers(loss), has_aux=True))(params)
        return shown, grads["gains"]
    tx = optax.chain(optax.clip_by_global_norm(1e9), optax.sgd(-1.0))
    with forced_plan(Measures(Keep.SOME_INPUTS, TILE, second_pass=True)):
        new, _, (_, shown) = ox.train_step(loss, tx, has_aux=True, memory_limit="1TiB")(params, tx.init(params))
    return shown, new["gains"]


@pytest.mark.parametrize("how", slow_but(["scanned", "unrolled", "nested, tiled, two passes"], "scanned"))
@pytest.mark.parametrize("name", slow_but(DECISIONS, "comparison", "argmax", "floor"))
def test_a_recomputed_layer_decides_as_the_forward_pass_did(name, how):
    def layer(z, gains):
        decided = DECISIONS[name](z)
        return decided, gains * decided

    assert_close(*gain_gradients(layer, how))


@pytest.mark.parametrize("gate", [lambda z: z.max(1), lambda z: lax.top_k(z, 1)[0]], ids=["max", "top_k"])
def test_a_gates_gradient_goes_to_the_expert_that_was_chosen(gate):
    def layer(z, gains):
        return (z == z.max(1, keepdims=True)) / (z == z.max(1, keepdims=True)).sum(1, keepdims=True), gate(z + gains)

    chosen, grads = gain_gradients(layer, "scanned")
    assert_close(jnp.sum(grads * (chosen > 0), -1), np.ones((4, ROWS)))


def test_a_guard_is_computed_again_with_what_it_guards():
    def layer(z, gains):
        x = z - 1
        return x, gains * jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)

    assert np.isfinite(gain_gradients(layer, "scanned")[1]).all()


def test_an_optimizer_compares_a_gradient_with_its_own_largest_entry(monkeypatch):
    run, rng = Op.run, np.random.default_rng(0)

    def noisy(op, arguments, **changed):
        results = run(op, arguments, **changed)
        return [results[0] * np.float32(1 + 1e-5 * rng.normal())] if op.name == "dot_general" else results

    def loss(params, x):
        return jnp.sum(
            lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, params["layers"])[0] @ params["head"]
        )

    largest_only = optax.stateless_with_tree_map(lambda grad, _: (grad == grad.max()).astype(grad.dtype))
    tx = optax.chain(optax.clip_by_global_norm(0.1), largest_only)
    params = weights({"layers": (3, WIDTH, WIDTH), "head": (WIDTH, 1)})
    monkeypatch.setattr(Op, "run", noisy)
    with forced_plan(Measures(second_pass=True)):
        step = ox.train_step(loss, tx, memory_limit="1TiB", donate=False)
        new, _, _ = step(params, tx.init(params), weights((2, WIDTH)))
    assert_close(jax.tree.map(lambda new, old: jnp.sum(new - old), new, params), [1, 1], atol=1e-5)


def clipped_policy_loss(z):
    ratio = jnp.exp(jnp.take_along_axis(jax.nn.log_softmax(z), TOKENS[:, None], 1) + 4)
    return jnp.minimum(ratio, jnp.clip(ratio, 0.8, 1.2))


SOFTMAX_LOSSES = {
    "cross entropy": lambda z: optax.softmax_cross_entropy_with_integer_labels(z, TOKENS),
    "capped": lambda z: jnp.minimum(optax.softmax_cross_entropy_with_integer_labels(z, TOKENS), 5),
    "clipped policy": clipped_policy_loss,
    "distillation": lambda z: optax.kl_divergence(jax.nn.log_softmax(z), jax.nn.softmax(lax.stop_gradient(z / 2))),
}


@pytest.mark.parametrize("name", SOFTMAX_LOSSES)
def test_the_rule_leaves_a_softmax_loss_as_it_was(name, monkeypatch):
    def lowered():
        loss = ox.tile(lambda params: SOFTMAX_LOSSES[name](params["x"] @ params["head"]).mean(), TILE)
        return jax.jit(jax.grad(loss)).lower(loss_with("max")[1]).as_text()

    with_rule = lowered()
    monkeypatch.setattr(tiled_call, "keep_decisions", lambda graph: graph)
    for module in (tiles, tiled_call):
        monkeypatch.setattr(module, "seal_decisions", lambda graph, _: graph)
    assert with_rule == lowered()


@pytest.mark.parametrize("rows", slow_but([1024, 1021], 1024))
def test_a_maximum_holds_less_than_a_mask_of_bytes(rows):
    x, head = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, 8), (8, rows)])
    grad = jax.jit(jax.grad(ox.tile(lambda head, x: (x @ head).max(1).sum(), 2**15)))
    assert grad.lower(head, x).compile().memory_analysis().temp_size_in_bytes < rows * rows / 2


@early_remat3
@pytest.mark.parametrize("name", slow_but(["max", "top-k mask", "argsort", "own rounding"], "max"))
def test_stored_decisions_compose_with_vmap_and_second_derivatives(name):
    loss, params = loss_with(name)

    def curvature(loss):
        both = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), params)
        grad = jax.grad(lambda both: jax.vmap(loss)(both).sum())
        return jax.jit(jax.grad(lambda both: optax.tree.norm(grad(both))))(both)

    assert relative_error(curvature(ox.tile(ox.remat_layers(loss), TILE)), curvature(loss)) < 1e-4


@pytest.mark.parametrize("how", slow_but(["explicit rows", "explicit columns", "manual"], "explicit rows"))
@pytest.mark.parametrize("name", slow_but(["max", "leaky", "top-k mask", "argsort", "softmax by hand"], "max"))
def test_stored_decisions_on_a_mesh(name, how):
    loss, params = loss_with(name)
    expected = jax.jit(jax.grad(loss))(params)
    specs = {"x": jax.P("data"), "head": jax.P()}
    if how == "explicit columns":
        if name in ("top-k mask", "argsort"):
            pytest.skip("JAX does not sort along a sharded axis.")
        specs = {"x": jax.P(), "head": jax.P(None, "data")}
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Explicit,))):
        whole = loss
        if how == "manual":
            whole = jax.shard_map(lambda params: lax.pmean(loss(params), "data"), in_specs=(specs,), out_specs=jax.P())
        grads = jax.jit(jax.grad(ox.tile(whole, TILE)))(jax.device_put(params, specs))
    assert relative_error(grads, expected) < 1e-4
