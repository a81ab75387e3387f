"""`backend="pallas"` gives what the formula and the XLA core give: on a TPU or GPU, or else in the interpreters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optaxext as ox
from optaxext._kernels import chips, choice, dispatch, tpu
from optaxext._tree.layout import Layout
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

ON_CPU = jax.default_backend() == "cpu"
CHIPS = {"TPU": chips.Chip("tpu"), "Mosaic GPU": chips.Chip("cuda", "H100", 9)}
MATRIX = jax.ShapeDtypeStruct((128, 128), jnp.float32), Layout(2, (0,), (1,))
NAMES = [choice.choose(*MATRIX, chip).kernel for chip in (CHIPS.values() if ON_CPU else [chips.default_chip()])]
KERNELS = {name: choice.load(name) for name in NAMES if name}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not KERNELS, reason="no kernel serves this device")]
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS.keys())
with_each_kernel = pytest.mark.parametrize("calls", KERNELS, indirect=True)


@pytest.fixture
def calls(request, monkeypatch):
    """Lets a kernel serve the default device, and lists the shapes for which it is lowered."""
    name = getattr(request, "param", next(iter(KERNELS)))
    kernel = KERNELS[name]
    original, shapes = kernel.square_sums, []

    def recorded(grad, *rest):
        shapes.append(grad.shape)
        return original(grad, *rest, interpret=ON_CPU)

    monkeypatch.setattr(kernel, "square_sums", recorded)
    if ON_CPU:
        monkeypatch.setattr(dispatch, "find_chip", lambda *_: CHIPS[name])
    return shapes


def on_both_backends(params, gradients, **options):
    """The distance moved and the state, with the kernel and without."""
    results = [train(ox.adafactor(0.1, backend=name, **options), params, gradients) for name in ("pallas", "xla")]
    return [(jax.tree.map(jnp.subtract, moved, params), state) for moved, state in results]


def first_update(backend, grad, param, **options):
    tx = ox.adafactor(0.1, backend=backend, **options)
    return tx.update(grad, tx.init(param), param)[0]


def check_sums(kernel, shape, dtype, interpret):
    rng = np.random.default_rng(0)
    grad = jnp.asarray(rng.standard_normal(shape) * rng.lognormal(size=(*shape[:2], 1)), dtype)
    old = rng.lognormal(size=shape[:2]).astype(np.float32)
    run = jax.jit(functools.partial(kernel.square_sums, interpret=ON_CPU and interpret))

    squares = (1.5 * np.asarray(grad).astype(np.float64)) ** 2
    rows = 0.75 * old + 0.25 * (squares.mean(2) + 0.5)
    expected = squares.sum(2), squares.sum(1), (squares / rows[..., None]).sum(1)
    assert_close(run(grad, old, *map(jnp.float32, (0.25, 0.5, 3, 0.5))), expected, rtol=2e-5)


@each_kernel
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1024, 256), jnp.float32), ((3, 531, 131), jnp.bfloat16), ((2, 131, 8200), jnp.float32)],
    ids=["whole blocks", "ragged stack", "wide"],
)
def test_sums_follow_the_formula(kernel, shape, dtype):
    # The TPU's own interpreter simulates its memories and transfers, and fills what is not yet written with NaN.
    check_sums(kernel, shape, dtype, pltpu.InterpretParams() if kernel is tpu else True)


@pytest.mark.skipif(not ON_CPU, reason="needs the interpreter's record of the cores")
@pytest.mark.parametrize(
    "shape", [(1, 256, 128), (3, 136, 128), (1, 72, 40000)], ids=["lone", "odd stack", "spare block"]
)
def test_two_tpu_cores_share_the_blocks_evenly(shape):
    cores = []

    def record(token, point, core):
        cores.append(int(core))
        return token

    check_sums(tpu, shape, jnp.float32, pltpu.InterpretParams(num_cores_or_threads=2, grid_point_recorder=record))
    assert cores.count(0) == cores.count(1) > 0


@each_kernel
@settings(max_examples=2)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(128, 1100), st.integers(128, 600)),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_sums_follow_the_formula_for_any_size(kernel, shape, dtype):
    check_sums(kernel, shape, dtype, True)


@with_each_kernel
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((128, 530), {"momentum": 0.9, "weight_decay": 0.1}),
        ((3, 130, 200), {"axes": ox.Axes(stack=0), "clipping_threshold": 0.5}),
        ((2, 2, 200, 130), {"clipping_threshold": 0.5}),
    ],
    ids=["momentum", "stack", "convolution"],
)
def test_training_matches_the_xla_core(calls, shape, options):
    params = random_tree(shape)
    # Layers of different sizes, and steps that grow, make each layer's clip bite differently.
    sizes = np.random.default_rng(2).lognormal(size=(3, *shape[:-2], 1, 1)).astype(np.float32)
    gradients = [grad * size for grad, size in zip(gradients_like(params, 3), sizes, strict=True)]
    assert_close(*on_both_backends(params, gradients, **options), rtol=2e-5, atol=1e-6)
    assert len(calls) == 1


@with_each_kernel
def test_a_global_clip_matches_optaxs(calls):
    params = random_tree((130, 200))
    gradients = [size * grad for size, grad in zip((100, 1e-3), gradients_like(params, 2), strict=True)]
    ours = ox.clip_globally(ox.adafactor(0.1, backend="pallas"), 1.0)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), ox.adafactor(0.1))
    assert_close(*(train(tx, params, gradients)[0] - params for tx in (ours, theirs)), rtol=2e-5, atol=1e-6)
    assert calls


@with_each_kernel
def test_bfloat16_updates_match_the_xla_core(calls):
    grad, param = random_tree([(200, 130)] * 2, dtype=jnp.bfloat16)
    ours, theirs = (jax.jit(functools.partial(first_update, name))(grad, param) for name in ("pallas", "xla"))
    assert ours.dtype == jnp.float32
    assert_close(ours, theirs)
    assert calls


@with_each_kernel
@pytest.mark.parametrize("threshold", [1.0, None])
def test_finite_gradients_of_any_size_give_the_cores_finite_results(calls, threshold):
    params = random_tree((130, 200))
    usual = gradients_like(params, 1)[0]
    steps = [jax.jit(ox.adafactor(0.1, clipping_threshold=threshold, backend=n).update) for n in ("pallas", "xla")]
    odd_ones = [(1e4 * usual).at[3].set(0), usual.at[:, 5].set(0), usual.at[7, 9].set(1e20), 0 * usual]
    for odd in [*odd_ones, 1e-25 * usual, 1e15 * usual, jnp.full_like(usual, 3e38)]:
        states = [ox.adafactor(0.1).init(params)] * 2
        for grad in (odd, usual, odd, usual):
            ours, theirs = (step(grad, state, params) for step, state in zip(steps, states, strict=True))
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(ours))
            assert_close(ours, theirs, rtol=1e-4, atol=1e-30)
            states = [ours[1], theirs[1]]
    assert calls


def test_a_nan_gradient_shows_in_the_update(calls):
    grad, param = random_tree([(130, 200)] * 2)
    assert np.isnan(jax.jit(functools.partial(first_update, "pallas"))(grad.at[4, 5].set(jnp.nan), param)[4, 5])
    assert calls


def test_mapped_gradients_go_to_the_kernel_as_a_stack(calls):
    grads, param = random_tree([(2, 3, 130, 128), (130, 128)])

    def mapped(backend):
        one = functools.partial(first_update, backend, param=param, clipping_threshold=0.5)
        return jax.jit(jax.vmap(jax.vmap(one)))(grads)

    assert_close(mapped("pallas"), mapped("xla"))
    assert calls == [(6, 130, 128)]


@pytest.mark.parametrize(("name", "takes_kernel"), [("eps", False), ("clipping_threshold", True)])
def test_a_mapped_setting_matches_the_xla_core(calls, name, takes_kernel):
    grad, param = random_tree([(130, 128)] * 2)

    def swept(backend):
        return jax.jit(jax.vmap(lambda value: first_update(backend, grad, param, **{name: value})))(jnp.array([0.1, 2]))

    assert_close(swept("pallas"), swept("xla"))
    assert bool(calls) == takes_kernel


def test_derivatives_match_the_xla_core_at_a_zero_row():
    grad, param, direction = random_tree([(130, 128)] * 3)

    def derivative(backend):
        def loss(grad, eps):
            return jnp.vdot(first_update(backend, grad, param, eps=eps, clipping_threshold=0.5), direction)

        return jax.jit(jax.grad(loss, (0, 1)))(grad.at[3].set(0), 1e-3)

    assert_close(derivative("pallas"), derivative("xla"), rtol=1e-4, atol=1e-6)


def test_without_jit_the_update_matches_the_xla_core():
    grad, param = random_tree([(130, 128)] * 2)
    with jax.disable_jit():
        assert_close(first_update("pallas", grad, param), first_update("xla", grad, param))


def test_float32_leaves_take_the_kernel_when_64_bits_are_on(calls):
    grad, param = random_tree([(130, 128)] * 2)
    with jax.enable_x64():
        assert_close(*(jax.jit(functools.partial(first_update, name))(grad, param) for name in ("pallas", "xla")))
    assert calls


@pytest.mark.skipif(not ON_CPU, reason="this device has a kernel")
def test_a_cpu_gives_the_cores_results_exactly():
    params = random_tree((130, 200))
    assert_equal(*on_both_backends(params, gradients_like(params, 2)))


def test_a_mesh_of_one_device_takes_the_kernel(calls):
    grad, param = random_tree([(130, 128)] * 2)
    expected = first_update("xla", grad, param)
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=jax.devices()[:1])
    with jax.set_mesh(mesh):
        placed = jax.device_put((grad, param), NamedSharding(mesh, PartitionSpec("x")))
        assert_close(jax.jit(functools.partial(first_update, "pallas"))(*placed), expected)
    assert calls


@pytest.mark.parametrize("check_vma", [True, False])
def test_whole_leaves_inside_shard_map_take_the_kernel(calls, check_vma):
    grad, param = random_tree([(130, 128)] * 2)
    mesh = jax.make_mesh((jax.device_count(),), ("x",))
    whole = PartitionSpec()
    update = functools.partial(first_update, "pallas")
    mapped = jax.shard_map(update, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=check_vma)
    assert_close(jax.jit(mapped)(grad, param), first_update("xla", grad, param))
    assert calls


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_leaf_is_never_gathered(calls, kind):
    grad, param = random_tree([(256, 384)] * 2)
    mesh = jax.make_mesh((2, jax.device_count() // 2), ("x", "y"), (kind, kind))
    placed = jax.device_put((grad, param), NamedSharding(mesh, PartitionSpec("x", "y")))
    compiled = jax.jit(functools.partial(first_update, "pallas")).lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    assert "[256,384]" not in compiled.as_text()
    assert_close(compiled(*placed), first_update("xla", grad, param))
    assert not calls
