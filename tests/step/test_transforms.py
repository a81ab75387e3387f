"""`tile` and `remat_layers` change a function's memory, and neither its values nor its derivatives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext._rewrite import tiles
from tests.helpers import assert_close
from tests.step.naive_models import MODELS, WORDS, cross_entropy, decoder, decoder_params
from tests.step.test_random import CUBE, OPS
from tests.step.tools import early_remat3, slow_but, weights

TILE = 2**15


def run_both(transformed, plain, *arguments, **tolerances):
    """Compares their results, and returns the ratio of their temporaries."""
    ours, theirs = (jax.jit(function).lower(*arguments).compile() for function in (transformed, plain))
    assert_close(ours(*arguments), theirs(*arguments), **{"rtol": 2e-4, "atol": 2e-5} | tolerances)
    return ours.memory_analysis().temp_size_in_bytes / max(1, theirs.memory_analysis().temp_size_in_bytes)


def assert_has_loop(function, *arguments):
    """For a function with no loop of its own, which then cannot pass a test by staying as it was."""
    assert "stablehlo.while" in jax.jit(function).lower(*arguments).as_text()


def head_loss(head, hidden, labels):
    return cross_entropy(hidden @ head, labels)


def head_arguments(tokens=509, dtype=jnp.float32):
    return weights((16, WORDS), dtype=dtype), weights((tokens, 16), 1, dtype), np.arange(tokens, dtype=np.int32) % WORDS


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_both_keep_a_models_gradients_in_less_memory(name):
    loss, params, args = MODELS[name]()
    lean = ox.tile(ox.remat_layers(loss), TILE)
    assert run_both(jax.value_and_grad(lean), jax.value_and_grad(loss), params, *args, atol=1e-4) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unrolled, untied", "dropout", "custom rules"])
def test_tiles_without_remat_keep_the_gradients_in_less_memory(name):
    loss, params, args = MODELS[name]()
    assert run_both(jax.value_and_grad(ox.tile(loss, TILE)), jax.value_and_grad(loss), params, *args) < 0.8


@pytest.mark.parametrize("scanned", slow_but([True, False], True))
def test_remat_alone_holds_no_more_than_checkpoints_by_hand(scanned):
    (loss, params, args), (by_hand, _, _) = (
        decoder(params=decoder_params(scanned=scanned), key=jax.random.key(3), **options)
        for options in ({}, {"wrap": jax.checkpoint})
    )
    assert run_both(jax.value_and_grad(ox.remat_layers(loss)), jax.value_and_grad(by_hand), params, *args) < 1.05


@pytest.mark.slow
def test_remat_around_tiles_keeps_the_gradients_in_less_memory():
    loss, params, args = decoder()
    assert run_both(jax.grad(ox.remat_layers(ox.tile(loss, TILE))), jax.grad(loss), params, *args) < 0.5


@pytest.mark.parametrize(
    "outer",
    [
        lambda loss: loss,
        lambda loss: jax.grad(loss, (0, 1)),
        lambda loss: jax.grad(jax.jit(jax.checkpoint(loss))),
        lambda loss: lambda head, *rest: jax.vmap(jax.grad(loss), (0, None, None))(jnp.stack([head, -head]), *rest),
        pytest.param(
            lambda loss: jax.grad(
                lambda head, *rest: jax.vmap(loss, (0, None, None))(jnp.stack([head, -head]), *rest).sum()
            ),
            marks=early_remat3,
        ),
    ],
    ids=["evaluation", "grad", "jit and remat", "vmap of grad", "grad of vmap"],
)
def test_tiles_compose_with_jax(outer):
    assert run_both(outer(ox.tile(head_loss, TILE)), outer(head_loss), *head_arguments()) < 0.25


def test_second_and_forward_derivatives_are_right():
    def curvature(loss):
        return lambda head, *rest: jax.jvp(lambda head: jax.grad(loss)(head, *rest), (head,), (head,))

    run_both(curvature(ox.tile(head_loss, TILE)), curvature(head_loss), *head_arguments(64))
    assert_has_loop(curvature(ox.tile(head_loss, TILE)), *head_arguments(64))


def test_without_jit_and_with_arguments_that_are_no_arrays():
    def scaled(head, hidden, labels, *, scale, name):
        return {"loss": scale * head_loss(head, hidden, labels), "name": name}

    arguments = head_arguments(64)
    result = ox.remat_layers(ox.tile(scaled, "32KiB"))(*arguments, scale=2, name="held out")
    assert result == {"loss": pytest.approx(2 * float(head_loss(*arguments)), rel=1e-5), "name": "held out"}


def test_sums_over_tiles_keep_small_terms_in_bfloat16():
    def loss(head, hidden):
        return jnp.sum((hidden @ head).astype(jnp.float32) ** 2) / 2

    head, hidden = jnp.ones((1, 2048), jnp.bfloat16), jnp.ones((2048, 1), jnp.bfloat16)
    tiled = jax.grad(ox.tile(loss, 2**13), (0, 1))
    assert_has_loop(tiled, head, hidden)
    grads = jax.jit(tiled)(head, hidden)
    assert_close(grads, [np.full(grad.shape, 2048) for grad in grads])


def test_a_tied_head_is_not_copied_for_its_transpose():
    table, hidden, labels = weights((4096, 64)), weights((1024, 64), 1), np.arange(1024, dtype=np.int32)

    def loss(table, hidden, labels):
        return head_loss(table.T, hidden, labels)

    ours = jax.jit(ox.tile(loss, 2**19))
    assert_close(ours(table, hidden, labels), loss(table, hidden, labels), rtol=1e-5)
    assert_has_loop(ours, table, hidden, labels)
    assert "tensor<64x4096xf32>" not in ours.lower(table, hidden, labels).as_text()


INSEPARABLE = {
    "fft": lambda z: jnp.abs(jnp.fft.fft2(z)).mean(),
    "sort": lambda z: jnp.sort(z.ravel())[:9].sum(),
    "scan": lambda z: jax.lax.scan(lambda total, row: (jnp.tanh(total + row.mean()), None), 0.0, z)[0],
    "eq": lambda z: jnp.mean((z / z.max()) ** 2),
}


@pytest.mark.parametrize("name", slow_but(INSEPARABLE, "fft"))
def test_what_is_not_separable_stays_whole_and_is_named(name):
    def loss(head, hidden, labels):
        return INSEPARABLE[name](hidden @ head)

    arguments, whole_bytes = head_arguments(128), 128 * WORDS * 4
    line = f"{re.escape(__file__)}:{INSEPARABLE[name].__code__.co_firstlineno}"
    tiled = jax.jit(jax.grad(ox.tile(loss, whole_bytes // 16)))
    with pytest.warns(ox.SetupWarning) as caught:
        compiled = tiled.lower(*arguments).compile()
    assert any(re.search(f'needed whole by "{name}" at {line}', str(each.message)) for each in caught)
    assert compiled.memory_analysis().temp_size_in_bytes >= whole_bytes
    assert_close(compiled(*arguments), jax.jit(jax.grad(loss))(*arguments), rtol=2e-4, atol=2e-5)


def test_what_goes_by_tiles_gets_no_warning(recwarn):
    loss, params, args = decoder()
    jax.jit(jax.grad(ox.tile(loss, TILE // 8))).lower(params, *args)
    assert not recwarn


def test_a_program_that_cannot_be_tiled_runs_whole_with_a_warning(monkeypatch):
    monkeypatch.setattr(tiles, "loop_large_values", lambda *_: {}["a new primitive"])
    with pytest.warns(ox.SetupWarning, match="could not be tiled .*a new primitive.*stay whole"):
        assert run_both(jax.grad(ox.tile(head_loss, TILE)), jax.grad(head_loss), *head_arguments(32)) > 0.9


def test_a_print_happens_once():
    seen = []

    def loss(head, hidden, labels):
        hidden = jnp.tanh(hidden @ head[:, :16])
        jax.debug.callback(lambda x: seen.append(x.shape), hidden)
        return head_loss(head, jnp.tanh(hidden @ head[:, 16:32]), labels)

    tiled = jax.jit(jax.grad(ox.tile(ox.remat_layers(loss), 2**12)))
    assert_has_loop(tiled, *head_arguments())
    jax.block_until_ready(tiled(*head_arguments()))
    jax.effects_barrier()
    assert seen == [(509, 16)]


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from([name for name in OPS if name != "while"]), st.integers(0, 2)), min_size=1, max_size=3
    )
)
def test_random_arithmetic_on_a_large_intermediate(ops):
    def loss(left, right):
        x = jnp.einsum("ab,bc->abc", left, right)
        for name, axis in ops:
            x = jnp.sin(OPS[name](x, axis))
        return jnp.sum(x @ left[0])

    tiled, plain = (jax.value_and_grad(each, (0, 1)) for each in (ox.tile(loss, 128), loss))
    arguments = weights(CUBE[1:]), weights(CUBE[1:], 1)
    # XLA may round a maximum's operand in two ways, and then the plain gradient divides by no winners.
    assume(all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(plain)(*arguments))))
    run_both(tiled, plain, *arguments, rtol=1e-3, atol=1e-3)
    if len(ops) == 1 and ops[0][0] in ("sum", "cumsum", "flip", "roll", "shift", "product", "iota"):
        assert_has_loop(tiled, *arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ox.tile(head_loss, 0), "max_bytes must be a size"),
        (lambda: ox.tile(head_loss, "device"), "max_bytes must be a size"),
        (lambda: ox.tile(optax.sgd(0.1)), "fn must be a function"),
        (lambda: ox.remat_layers(None), "fn must be a function"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
