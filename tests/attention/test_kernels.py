"""Which attention goes to a vendor's kernel, and that a kernel is only used once it has proved itself."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxext as ox
from optaxext._attention import kernels
from optaxext._attention.kernels import Cudnn, Splash
from optaxext._attention.plain import CAUSAL, FULL, Band, Plain
from tests.attention.tools import assert_close, check, normal, operands, sites, with_gradients

T = 256
ROWS, COLUMNS = np.ogrid[:T, :T]
QKV = tuple(normal(2, T, heads, 8, seed=seed, dtype=jnp.bfloat16) for seed, heads in enumerate([4, 2, 2]))


@dataclasses.dataclass(frozen=True, eq=False)
class StandIn(Cudnn):
    """cuDNN's conditions and its very call, which runs on XLA here. `spoil` changes the call."""

    spoil: object = lambda attend, *arrays: attend(*arrays)
    seen: list = dataclasses.field(default_factory=list)
    runs: list = dataclasses.field(default_factory=list)
    __eq__, __hash__ = object.__eq__, object.__hash__

    def serves(self, device):
        return True

    def attend(self, plain, queries, keys, values, mask):
        self.seen.append(plain)
        if plain.has_mask:
            jax.debug.callback(lambda: self.runs.append(plain.band))
        return self.spoil(lambda *arrays: Cudnn.attend(self, plain, *arrays, mask), queries, keys, values)


@pytest.fixture
def install(monkeypatch):
    def on_xla(*args, implementation=None, original=jax.nn.dot_product_attention, **options):
        return original(*args, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_xla)
    return lambda kernel: monkeypatch.setattr(kernels, "KERNELS", [kernel]) or kernel


def model(change):
    def function(x, *others):
        queries, keys, values = x[0].reshape(2, T, 2, 2, 8), *x[1:]
        scores = jnp.einsum("btkgd,bskd->bkgts", queries.astype(jnp.float32), keys.astype(jnp.float32)) / 4
        return jnp.einsum("bkgts,bskd->btkgd", jax.nn.softmax(change(scores, *others)).astype(values.dtype), values)

    return function


def masked(scores, mask):
    return jnp.where(mask, scores, -1e30)


causal = model(lambda s: masked(s, jnp.tri(T, dtype=bool)))


@pytest.mark.parametrize(
    ("change", "plain"),
    [
        (lambda s: s, Plain(0.25, FULL)),
        (lambda s: masked(s, jnp.tri(T, dtype=bool)), Plain(0.25, CAUSAL)),
        (lambda s: jnp.where(COLUMNS > ROWS, -jnp.inf, 0) + s * 2, Plain(0.5, CAUSAL)),
        (lambda s: masked(s, (COLUMNS <= ROWS) & (ROWS - COLUMNS < 32)), Plain(0.25, Band(31, 0))),
    ],
    ids=["full", "causal", "added", "window"],
)
def test_a_constant_band_goes_to_the_kernel(install, change, plain):
    kernel = install(StandIn())
    check(model(change), QKV, kernels=("cudnn",), tolerance=0.03)
    assert set(kernel.seen) == {plain}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (jnp.tanh, "soft cap"),
        (lambda s: s + normal(2, 2, T, T), "bias"),
        (lambda s: s * normal(2, 1, 1, 1), "bias"),
        (lambda s: masked(s, abs(ROWS - COLUMNS) < 9), "causal windows only"),
    ],
)
def test_what_the_kernel_does_not_take_runs_by_blocks(install, change, reason):
    install(StandIn())
    (site,) = sites(model(change), QKV)
    assert site.kernel == "blocks"
    assert reason in site.reason


def test_float32_does_not_go_to_cudnn(install):
    install(StandIn())
    (site,) = sites(causal, jax.tree.map(lambda own: own.astype(jnp.float32), QKV))
    assert (site.kernel, site.reason) == ("blocks", "cuDNN takes half precision only.")


@pytest.mark.slow
def test_a_mask_that_is_an_argument_picks_its_kernel_in_each_step(install):
    kernel, function = install(StandIn()), model(lambda s, added: s + added[:, None, None])
    fused, plain = (
        jax.jit(lambda *same, own=own: with_gradients(own, *same)) for own in (ox.fuse_attention(function), function)
    )
    lengths = np.array([T, 100])[:, None, None]
    cases = [
        (np.where((lengths > COLUMNS) & (COLUMNS <= ROWS), 0, -1e9), {CAUSAL}),
        (np.where((lengths > COLUMNS) & (ROWS >= 0), 0, -1e4), {FULL}),
        (np.where((T - lengths <= COLUMNS) & (COLUMNS <= ROWS), 0, -1e9), set()),  # some rows see nothing
        (np.where((lengths > COLUMNS) & (COLUMNS <= ROWS), 0, -2.0), set()),  # a bias
    ]
    fused.lower(QKV, cases[0][0].astype(np.float32))
    for added, bands in cases:
        kernel.runs.clear()
        assert_close(fused(QKV, added.astype(np.float32)), plain(QKV, added.astype(np.float32)), 0.03)
        jax.effects_barrier()
        assert set(kernel.runs) == bands


@pytest.mark.slow
def test_a_bias_that_starts_at_zero_gets_its_gradient(install):
    install(StandIn())
    function = model(lambda s, bias: s + bias)
    check(lambda x: function(x[:3], x[3]), (*QKV, jnp.zeros((T, T))), kernels=("cudnn",), tolerance=0.03)


@pytest.mark.slow
def test_a_mask_that_is_an_argument_goes_to_the_kernel_inside_shard_map(install):
    install(StandIn())
    function = on_two_devices(lambda x, mask: jax.nn.softmax(masked(x[0] @ x[1].mT, mask)) @ x[2])
    mask = np.array([T, 100])[:, None, None] > COLUMNS
    check(function, operands(2, T, 8, dtype=jnp.bfloat16), mask, kernels=("cudnn",), tolerance=0.05)


@pytest.mark.slow
def test_with_one_head_of_keys_a_mask_is_not_repeated_for_each_head(install, monkeypatch):
    def function(x, added):
        scores = jnp.einsum("bthd,bsd->bhts", x[0], x[1][:, :, 0]) / 4
        return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(scores + added[:, None]), x[2][:, :, 0])

    def attend(self, plain, queries, keys, values, mask, original=Cudnn.attend):
        shapes.add(mask.shape)
        return original(self, plain, queries, keys, values, mask)

    install(StandIn())
    shapes, added = set(), np.where(np.array([T, 100])[:, None, None] > COLUMNS, 0, -1e9)
    monkeypatch.setattr(Cudnn, "attend", attend)
    check(function, QKV, jnp.asarray(added, jnp.bfloat16), kernels=("cudnn",), tolerance=0.05)
    assert shapes == {(1, 1, T, T), (2, 1, T, T)}  # the sample's and the model's


def test_a_kernel_that_cannot_be_mapped_runs_under_vmap(install):
    def unmappable(attend, *arrays):
        refusing = jax.custom_batching.custom_vmap(lambda same: same)
        refusing.def_vmap(lambda *_: pytest.fail("The kernel was mapped."))
        return attend(*arrays) + 0 * refusing(jax.lax.stop_gradient(arrays[0]))

    def gradients(function):
        one = jax.grad(lambda *x: jnp.sum(function(x).astype(jnp.float32) ** 2), (0, 1, 2))
        return jax.jit(jax.vmap(one, (0, None, None)))(jnp.stack([QKV[0], -QKV[0]]), *QKV[1:])

    install(StandIn(unmappable))
    assert [site.kernel for site in sites(causal, QKV)] == ["cudnn"]
    assert_close(gradients(ox.fuse_attention(causal)), gradients(causal), 0.03)


def on_two_devices(function, **options):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"), **options)


@pytest.mark.parametrize(("capability", "is_taken"), [("8.0", False), ("9.0", True)])
def test_cudnn_takes_wide_heads_from_hopper_on(capability, is_taken):
    wide, device = jax.ShapeDtypeStruct((T, 256), jnp.bfloat16), types.SimpleNamespace(compute_capability=capability)
    assert (Cudnn().objection(Plain(1.0), [wide] * 3, device, is_sharded=False) is None) == is_taken


@pytest.mark.slow
def test_on_an_auto_mesh_the_kernels_arrays_are_split_alike(install, monkeypatch):
    install(StandIn())
    mesh, seen = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2), set()

    def watched(*arrays, original=jax.nn.dot_product_attention, **options):
        for array in arrays if not jax.typeof(arrays[0]).sharding.mesh.empty else ():
            jax.debug.inspect_array_sharding(array, callback=lambda own, x=array: seen.add(own.shard_shape(x.shape)))
        return original(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", watched)
    specs = jax.P("data"), jax.P(None, None, None, "model"), jax.P()
    x = jax.device_put(QKV, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    assert_close(jax.jit(ox.fuse_attention(causal))(x), causal(QKV), 0.03)
    assert seen == {(1, T, 2, 8), (1, T, 1, 8)}


def missing_library(attend, *arrays):
    raise RuntimeError("cuDNN is not detected.")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda attend, q, k, v: attend(q, k[:, :, ::-1], v), "its result is off by"),
        (lambda attend, q, k, v: attend(q, jax.lax.stop_gradient(k), v), "gradient of the keys is off by 100%"),
        (lambda attend, q, k, v: attend(q, k, v).at[0, -1, 0, 0].set(jnp.nan), "its result is off by nan"),
        (missing_library, r"it fails \(RuntimeError: cuDNN is not detected"),
    ],
    ids=["heads", "gradient", "nan", "error"],
)
def test_a_wrong_kernel_gives_a_warning_and_the_right_result(install, spoil, message):
    install(StandIn(spoil))
    with pytest.warns(ox.SetupWarning, match=f"cudnn kernel is not used.*{message}"):
        check(causal, QKV, tolerance=0.03)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ({"platform": "gpu", "compute_capability": "9.0"}, "cudnn"),
        ({"platform": "gpu", "compute_capability": "7.5"}, None),
        ({"platform": "gpu", "compute_capability": "gfx942"}, None),
        ({"platform": "tpu"}, "splash"),
        ({"platform": "cpu"}, None),
    ],
)
def test_each_device_has_its_kernel(device, name):
    assert [own.name for own in kernels.KERNELS if own.serves(types.SimpleNamespace(**device))] == [name] * bool(name)


class InterpretedSplash(Splash):
    def serves(self, device):
        return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "mask", [COLUMNS <= ROWS, abs(ROWS - COLUMNS) < 40, ROWS + COLUMNS >= 0], ids=["causal", "window", "full"]
)
def test_splash_in_the_interpreter(install, mask):
    install(InterpretedSplash(interpret=True))
    check(model(lambda s: masked(s, mask)), QKV, kernels=("splash",), tolerance=0.03)


@pytest.mark.parametrize(
    ("check_vma", "kernel"), [(True, "blocks"), pytest.param(False, "splash", marks=pytest.mark.slow)]
)
def test_splash_runs_inside_a_shard_map_that_does_not_check_types(install, check_vma, kernel):
    install(InterpretedSplash(interpret=True))
    function = on_two_devices(lambda x: jax.nn.softmax(x[0] @ x[1].mT / 4) @ x[2], check_vma=check_vma)
    check(function, operands(2, T, 8), kernels=(kernel,), tolerance=0.03)
