"""A frozen base is never held in a second form, however it is stored, frozen and looped over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._rewrite.batch_slices import Slices
from optaxext._rewrite.remat import Keep
from tests.helpers import assert_close
from tests.step.random_programs import forced_plan
from tests.step.tools import compare, slow_but, weights

LAYERS, WIDTH, RANK, BLOCK = 10, 128, 2, 32
MATRIX_BYTES = 4 * WIDTH * WIDTH
SGD = optax.sgd(0.1)
CODEBOOK = np.linspace(-1, 1, 16, dtype=np.float32) ** 3


def integers(high, shape, dtype):
    return jnp.asarray(np.random.default_rng(0).integers(high, size=shape), dtype)


def blocks_of_int8():
    shape = LAYERS, WIDTH * WIDTH // BLOCK
    return {"codes": integers(15, (*shape, BLOCK), jnp.int8) - 7, "scales": weights((*shape, 1)) / 20}


def pairs_of_nibbles():
    return {"codes": integers(256, (LAYERS, WIDTH, WIDTH // 2), jnp.uint8), "scales": weights((LAYERS, WIDTH, 1)) / 3}


def from_int8(base):
    return (base["codes"] * base["scales"]).reshape(*base["codes"].shape[:-2], WIDTH, WIDTH)


def from_nibbles(base):
    codes = jnp.concatenate([base["codes"] >> 4, base["codes"] & 15], -1)
    return jnp.asarray(CODEBOOK)[codes] * base["scales"]


# How the base is made, and how it becomes the matrices that the model multiplies by.
FORMATS = {
    "int8": (blocks_of_int8, from_int8),
    "nf4": (pairs_of_nibbles, from_nibbles),
    "bfloat16": (lambda: (weights((LAYERS, WIDTH, WIDTH)) / 5).astype(jnp.bfloat16), lambda base: base.astype(float)),
    "float32": (lambda: weights((LAYERS, WIDTH, WIDTH)) / 5, lambda base: base),
}


def added(x, matrix, adapter):
    return x + jnp.tanh(x @ matrix + x @ adapter["a"] @ adapter["b"]) / 2


def merged(x, matrix, adapter):
    return x + jnp.tanh(x @ (matrix + adapter["a"] @ adapter["b"])) / 2


def layer_of(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def model(loop, expand, layer=added):
    def loss(adapters, base, x):
        if loop == "scanned":
            x, _ = lax.scan(lambda x, own: (layer(x, expand(own[0]), own[1]), None), x, (base, adapters))
        elif loop == "expanded first":
            x, _ = lax.scan(lambda x, own: (layer(x, *own), None), x, (expand(base), adapters))
        else:
            for index in range(LAYERS):
                own = base[index] if loop == "unrolled" else layer_of(base, index)
                x = layer(x, expand(own), layer_of(adapters, index))
        return jnp.mean(x**2)

    return loss


def problem(loop, form, layer=added):
    make, expand = FORMATS[form]
    base = [layer_of(make(), index) for index in range(LAYERS)] if loop == "unrolled" else make()
    adapters = jax.tree.map(lambda leaf: leaf / 4, weights({"a": (LAYERS, WIDTH, RANK), "b": (LAYERS, RANK, WIDTH)}))
    return model(loop, expand, layer), adapters, base, weights((4, WIDTH))


def assert_holds_few_matrices(report):
    """A copy of the base would be ten of them."""
    assert report.temp_bytes < 4.5 * MATRIX_BYTES


KINDS = [f"{loop}, {form}" for loop in ("scanned", "expanded first", "unrolled", "indexed") for form in FORMATS]


@pytest.mark.parametrize("kind", slow_but(KINDS, "scanned, int8", "expanded first, nf4", "unrolled, int8"))
def test_a_base_that_is_an_argument_is_never_held_twice(kind):
    loss, adapters, base, x = problem(*kind.split(", "))
    assert_holds_few_matrices(compare(loss, SGD, adapters, [(base, x)])[0])


@pytest.mark.parametrize("loop", slow_but(["scanned", "unrolled"], "scanned"))
def test_a_base_that_is_merged_with_its_adapters_is_merged_again(loop):
    loss, adapters, base, x = problem(loop, "float32", merged)
    assert_holds_few_matrices(compare(loss, SGD, adapters, [(base, x)])[0])


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["scanned", "expanded first", "unrolled"])
def test_the_compiler_does_not_fold_a_closed_over_base_into_matrices(loop):
    loss, adapters, base, x = problem(loop, "int8")

    def closed(adapters, x):
        return loss(adapters, base, x)

    assert_holds_few_matrices(compare(closed, SGD, adapters, [(x,)])[0])
    text = ox.train_step(closed, SGD).lower(adapters, SGD.init(adapters), x).compile().as_text()
    assert f"{WIDTH},{WIDTH}]" not in "".join(
        line.partition("constant(")[0] for line in text.splitlines() if " constant(" in line
    )


FREEZERS = {
    "partition": ox.partition({"adapters": ox.Group(SGD, "adapters/**"), "base": ox.Group(None)}),
    "masked": optax.chain(optax.masked(optax.set_to_zero(), {"adapters": False, "base": True}), SGD),
    "optax.partition": optax.partition({0: SGD, 1: optax.set_to_zero()}, {"adapters": 0, "base": 1}),
}


@pytest.mark.parametrize("freezer", slow_but(FREEZERS, "partition"))
@pytest.mark.parametrize(
    "kind", slow_but(["scanned, bfloat16", "scanned, int8", "unrolled, bfloat16"], "scanned, bfloat16")
)
def test_a_base_that_the_optimizer_freezes_is_never_held_twice(kind, freezer):
    loss, adapters, base, x = problem(*kind.split(", "))
    params, tx = {"adapters": adapters, "base": base}, FREEZERS[freezer]
    expected = jax.tree.map(np.asarray, base), jax.jit(jax.grad(loss))(adapters, base, x)
    start = jax.tree.map(np.asarray, adapters)
    step = ox.train_step(lambda params, x: loss(params["adapters"], params["base"], x), tx)
    assert_holds_few_matrices(ox.describe_step(step, params, tx.init(params), x))
    new = step(params, tx.init(params), x)[0]
    jax.tree.map(np.testing.assert_array_equal, new["base"], expected[0])
    for name, gradient in expected[1].items():
        np.testing.assert_allclose(new["adapters"][name], start[name] - 0.1 * gradient, atol=1e-6)


PLANS = {
    "remat": Measures(Keep.ALL_INPUTS),
    "nested remat": Measures(Keep.SOME_INPUTS),
    "tiles": Measures(tile_bytes=1024),
    "slices": Measures(),
    "slices and remat": Measures(Keep.ALL_INPUTS),
}


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("loop", ["scanned", "expanded first", "unrolled"])
def test_no_plan_holds_the_dequantised_base(loop, plan):
    loss, adapters, base, x = problem(loop, "int8")
    slices = Slices(2, (len(jax.tree.leaves((adapters, base))),)) if plan.startswith("slices") else None
    with forced_plan(Measures(PLANS[plan].remat, PLANS[plan].tile_bytes, slices=slices)):
        assert_holds_few_matrices(compare(loss, SGD, adapters, [(base, x)], memory_limit="1GiB")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "measures", [Measures(), Measures(Keep.ALL_INPUTS), Measures(Keep.ALL_INPUTS, slices=Slices(2, (3,)))]
)
def test_a_base_that_is_merged_before_the_scan_is_merged_layer_by_layer(measures):
    def loss(adapters, base, x):
        kernels = base + adapters["a"] @ adapters["b"]
        return jnp.mean(lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel) / 2, None), x, kernels)[0] ** 2)

    _, adapters, base, x = problem("scanned", "float32")
    with forced_plan(measures):
        assert_holds_few_matrices(compare(loss, SGD, adapters, [(base, x)], memory_limit="1GiB")[0])


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["scanned", "unrolled"])
def test_a_base_is_made_where_it_is_read_behind_a_global_clip_too(loop):
    loss, adapters, base, x = problem(loop, "int8")
    assert_holds_few_matrices(compare(loss, optax.chain(optax.clip_by_global_norm(0.1), SGD), adapters, [(base, x)])[0])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("kind", ["scanned, int8", "expanded first, bfloat16", "indexed, bfloat16"])
def test_a_base_on_a_mesh_gives_the_same_step(kind, axis_type):
    loss, adapters, base, x = problem(*kind.split(", "))
    expected = jax.tree.map(lambda old, grad: old - 0.1 * grad, adapters, jax.jit(jax.grad(loss))(adapters, base, x))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        adapters, base = jax.device_put((adapters, base), jax.P())
        new, _, _ = ox.train_step(loss, SGD)(adapters, SGD.init(adapters), base, jax.device_put(x, jax.P("data")))
    assert_close(new, expected, atol=1e-6)


@pytest.mark.parametrize("measures", [Measures(), Measures(Keep.ALL_INPUTS), Measures(tile_bytes=64)], ids=repr)
@pytest.mark.parametrize("derive", [lambda base: base, lambda base: base.astype(jnp.bfloat16).astype(float) / 2])
@pytest.mark.parametrize("is_carry", [False, True])
def test_a_frozen_array_may_be_scanned_and_also_read_whole(measures, derive, is_carry):
    def loss_fn(kernels, x, base):
        base = derive(base)

        def layer(x, own):
            row, kernel = own
            return x + jnp.tanh(x @ kernel @ (base * row)), None

        return jnp.mean((x @ lax.scan(layer, base if is_carry else x.T @ x, (base, kernels))[0]) ** 2)

    with forced_plan(measures):
        compare(loss_fn, SGD, weights((8, 8, 8)), [(weights((4, 8)), weights((8, 8)))], memory_limit="1GiB")
