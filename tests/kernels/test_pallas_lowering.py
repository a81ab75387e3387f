"""Which programs hold a kernel. Lowering for a TPU or a GPU needs neither the device nor its compiler."""

import contextlib
import functools
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optaxext as ox
from optaxext._kernels import chips, choice, dispatch, tpu
from optaxext._tree.layout import Layout
from tests.helpers import assert_close, random_tree

MARKS = {"tpu": "tpu_custom_call", "cuda": "mosaic_gpu"}
H100 = "NVIDIA H100 80GB HBM3"
each_platform = pytest.mark.parametrize("platform", MARKS)


def update(grad, backend="pallas", **options):
    tx = ox.adafactor(0.1, backend=backend, **options)
    return tx.update(grad, tx.init(grad), grad)[0]


def lowered(function, platform, *args, gpu=H100):
    with known_gpu(gpu) if platform == "cuda" and gpu else contextlib.nullcontext():
        return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def known_gpu(name):
    device = jax.sharding.AbstractDevice(device_kind=name, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def gpu_kernel(name):
    text = lowered(update, "cuda", matrix()[0], gpu=name)
    return "Mosaic GPU" if "mosaic_gpu" in text else None


def matrix(height=256, width=256, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((height, width), dtype), Layout(2, (0,), (1,))


def holds_kernel(platform, shape, dtype=jnp.float32, **options):
    return MARKS[platform] in lowered(
        functools.partial(update, **options), platform, jax.ShapeDtypeStruct(shape, dtype)
    )


@each_platform
@pytest.mark.parametrize(("shape", "dtype"), [((128, 128), jnp.float32), ((3, 1001, 333), jnp.bfloat16)])
def test_matrices_and_stacks_take_the_kernel(platform, shape, dtype):
    assert holds_kernel(platform, shape, dtype)
    assert not holds_kernel(platform, shape, dtype, backend="xla")


@each_platform
def test_behind_a_clip_the_kernel_reads_the_gradient_as_it_is_stored(platform):
    tx = ox.clip_globally(ox.adafactor(0.1, backend="pallas"), 1.0)
    grad, _ = matrix(256, 384, jnp.bfloat16)
    text = lowered(tx.update, platform, grad, jax.eval_shape(tx.init, grad), grad)
    (call,) = (line for line in text.splitlines() if MARKS[platform] in line and "custom_call @" in line)
    assert "256x384xbf16>" in call


@each_platform
def test_the_kernel_lowers_when_64_bits_are_on(platform):
    with jax.enable_x64():
        assert holds_kernel(platform, (300, 200))
        assert not holds_kernel(platform, (300, 200), jnp.float64)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [
        ((4096,), jnp.float32, ox.Axes()),
        ((256, 8), jnp.float32, ox.Axes(min_size=8)),
        ((256, 256), jnp.float16, ox.Axes()),
        ((256, 256), jnp.complex64, ox.Axes()),
        ((256, 256, 4), jnp.float32, ox.Axes()),
        ((256, 4, 128), jnp.float32, ox.Axes(rows=0, cols=(1, 2))),
    ],
    ids=["vector", "narrow", "float16", "complex", "leading axes", "merged axes"],
)
def test_other_leaves_take_the_xla_core(shape, dtype, axes):
    assert not holds_kernel("tpu", shape, dtype, axes=axes)


@pytest.mark.parametrize(("platform", "widest"), [("tpu", 65536), ("cuda", 16384)])
def test_rows_too_long_for_a_block_take_the_xla_core(platform, widest):
    assert holds_kernel(platform, (128, widest))
    assert not holds_kernel(platform, (128, widest + 128))


def test_a_tpu_reads_a_matrix_by_columns_if_it_stores_it_so():
    assert "1x50257x768" in lowered(update, "tpu", jax.ShapeDtypeStruct((768, 50257), jnp.float32))


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        (H100, "Mosaic GPU"),
        ("NVIDIA GH200 480GB", "Mosaic GPU"),
        ("NVIDIA B200", "Mosaic GPU"),
        ("NVIDIA GB10", None),
        ("NVIDIA A100-SXM4-80GB", None),
        ("NVIDIA GeForce RTX 5090", None),
        ("Tesla T4", None),
        ("Tesla V100-SXM2-16GB", None),
        ("NVIDIA Unheard Of", None),
    ],
)
def test_a_named_gpu_takes_the_kernel_that_it_can_run(name, kernel):
    assert gpu_kernel(name) == kernel


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_lowering_for_a_gpu_that_is_not_there_does_not_raise():
    assert gpu_kernel(None) is None


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-80GB", "NVIDIA L4"])
def test_a_gpu_without_a_kernel_gets_the_program_of_the_xla_back_end(name):
    def operations(backend):
        text = lowered(functools.partial(update, backend=backend), "cuda", matrix()[0], gpu=name)
        return set(re.findall(r"stablehlo\.\w+", text))

    assert "stablehlo.reduce" in operations("pallas")
    assert operations("pallas") == operations("xla")


@pytest.mark.parametrize(
    ("capabilities", "kernel"),
    [
        (["7.5"], None),
        (["8.6"], None),
        (["9.0"], "Mosaic GPU"),
        (["10.3"], "Mosaic GPU"),
        (["12.0"], None),
        (["9.0", "7.5"], None),
    ],
)
def test_a_gpu_that_is_there_goes_by_its_capability_whatever_its_name(capabilities, kernel):
    devices = [SimpleNamespace(platform="gpu", device_kind="Unlisted", compute_capability=c) for c in capabilities]
    assert choice.choose(*matrix(), chips.find_chip("cuda", devices)).kernel == kernel
    with known_gpu("Unlisted"):  # as under `jax.set_mesh`
        assert choice.choose(*matrix(), chips.find_chip("cuda", devices[-1:])).kernel == kernel


@pytest.mark.parametrize(
    ("leaf", "chip", "reason"),
    [
        (matrix(), chips.Chip("rocm"), "the device is rocm"),
        (matrix(), chips.Chip("cuda", "Tesla T4", 7), "the GPU is Tesla T4"),
        (matrix(dtype=jnp.float16), chips.Chip("tpu"), "not float16"),
        (matrix(width=64), chips.Chip("tpu"), "shorter than 128"),
        (matrix(width=28672), chips.Chip("cuda", H100, 9), "rows of 28,672 do not fit"),
        (matrix(2**17, 129), chips.Chip("tpu"), "columns of 131,072 do not fit"),
        ((matrix()[0], Layout(2)), chips.Chip("tpu"), "not factored"),
    ],
)
def test_a_fallback_gives_its_reason(leaf, chip, reason):
    chosen = choice.choose(*leaf, chip)
    assert chosen.kernel is None
    assert reason in chosen.reason


def test_a_program_for_several_platforms_holds_no_gpu_kernel():
    with known_gpu(H100):
        text = jax.jit(update).trace(matrix()[0]).lower(lowering_platforms=("tpu", "cuda")).as_text()
    assert MARKS["tpu"] in text
    assert MARKS["cuda"] not in text


def test_a_kernel_that_cannot_be_imported_gives_way_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, choice.KERNELS["Mosaic GPU"], None)
    with pytest.warns(UserWarning, match='falls back to "xla" on cuda'):
        assert not holds_kernel("cuda", (256, 256))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("count", [1, 8])
def test_a_sharded_program_holds_a_kernel_only_if_it_has_one_device(kind, count):
    mesh = jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices("cpu")[:count])
    grad = jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=NamedSharding(mesh, PartitionSpec("x")))
    with jax.set_mesh(mesh):
        assert (MARKS["tpu"] in lowered(update, "tpu", grad)) == (count == 1)


@pytest.mark.parametrize(("manual", "expected"), [({"x", "y"}, True), ({"x"}, False)])
def test_shard_map_takes_the_kernel_only_if_it_leaves_no_axis_to_the_compiler(manual, expected):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    mapped = jax.shard_map(update, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), axis_names=manual)
    assert (MARKS["tpu"] in lowered(mapped, "tpu", jax.ShapeDtypeStruct((256, 256), jnp.float32))) == expected


@each_platform
def test_gradients_that_differ_between_devices_take_the_kernel_in_shard_map(platform, monkeypatch):
    monkeypatch.setattr(dispatch, "find_chip", lambda platform, _: chips.Chip(platform, capability=9))
    tx = ox.adafactor(0.1, backend="pallas")
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec("x"), PartitionSpec()), out_specs=PartitionSpec("x"))
    def local(grad, param):
        return tx.update(grad, tx.init(param), param)[0]

    grads, param = (jax.ShapeDtypeStruct((height, 256), jnp.float32) for height in (8 * 128, 128))
    assert MARKS[platform] in lowered(local, platform, grads, param, gpu=None)


@pytest.mark.parametrize("platforms", [("tpu",), ("cuda",), ("cpu",), ("rocm",), ("cpu", "cuda", "tpu")], ids="+".join)
def test_exports_with_a_kernel_for_the_tpu_alone(platforms):
    grad = random_tree((256, 200))
    exported = jax.export.export(jax.jit(update), platforms=platforms)(grad)
    assert (MARKS["tpu"] in exported.mlir_module()) == ("tpu" in platforms)
    if jax.export.default_export_platform() in platforms:
        assert_close(exported.call(grad), update(grad, "xla"))


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 4), (jnp.bfloat16, 2)])
def test_the_declared_cost_is_one_read_and_the_sums(dtype, size):
    grad, rows = jax.ShapeDtypeStruct((3, 8192, 4096), dtype), jax.ShapeDtypeStruct((3, 8192), jnp.float32)
    equations = jax.make_jaxpr(tpu.square_sums)(grad, rows, jnp.float32(1), jnp.float32(0)).eqns
    (call,) = (equation for equation in equations if equation.primitive.name == "pallas_call")
    operands = sum(var.aval.size * var.aval.dtype.itemsize for var in (*call.invars, *call.outvars))
    declared = call.params["cost_estimate"].bytes_accessed
    assert operands <= declared < operands + 4096
    assert declared < 1.07 * size * grad.size


@pytest.mark.slow
def test_pallas_is_not_imported_until_a_kernel_is_needed():
    code = "import sys, optaxext; optaxext.adafactor(); print('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
