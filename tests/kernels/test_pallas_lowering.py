"""Which programs hold a kernel. Lowering for a TPU or a GPU needs neither the device nor its compiler."""

import contextlib
import functools
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optaxext as ox
from optaxext._kernels import dispatch, gpu, tpu
from tests.helpers import assert_close, random_tree

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

MARKS = {"tpu": "tpu_custom_call", "cuda": "triton"}
each_platform = pytest.mark.parametrize("platform", MARKS)


def update(grad, backend="pallas", **options):
    tx = ox.adafactor(0.1, backend=backend, **options)
    return tx.update(grad, tx.init(grad), grad)[0]


def lowered(function, platform, *args):
    with known_gpu() if platform == "cuda" else contextlib.nullcontext():
        return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def known_gpu():
    """Newer JAX lowers for Triton only if it is told which GPU."""
    if not hasattr(gpu.plgpu, "get_gpu_info"):
        return contextlib.nullcontext()
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100))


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


def test_a_gpu_older_than_ampere_takes_the_xla_core(monkeypatch):
    monkeypatch.setattr(gpu, "_devices", lambda: [SimpleNamespace(compute_capability="7.5")])
    assert not holds_kernel("cuda", (256, 256))


def test_a_kernel_that_cannot_be_imported_gives_way_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, dispatch.KERNELS["cuda"], None)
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


def test_gradients_that_differ_between_devices_take_the_kernel_in_shard_map():
    tx = ox.adafactor(0.1, backend="pallas")
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(PartitionSpec("x"), PartitionSpec()), out_specs=PartitionSpec("x"))
    def local(grad, param):
        return tx.update(grad, tx.init(param), param)[0]

    grads, param = (jax.ShapeDtypeStruct((height, 256), jnp.float32) for height in (8 * 128, 128))
    assert MARKS["tpu"] in lowered(local, "tpu", grads, param)


@pytest.mark.parametrize("platforms", [("tpu",), ("cuda",), ("cpu",), ("rocm",), ("cpu", "cuda", "tpu")], ids="+".join)
def test_exports_with_a_kernel_for_the_tpu_alone(platforms):
    grad = random_tree((256, 200))
    exported = jax.export.export(jax.jit(update), platforms=platforms)(grad)
    assert (MARKS["tpu"] in exported.mlir_module()) == ("tpu" in platforms)
    if jax.export.default_export_platform() in platforms:
        assert_close(exported.call(grad), update(grad, "xla"))


@pytest.mark.parametrize("kernel", [tpu, gpu])
@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 4), (jnp.bfloat16, 2)])
def test_the_declared_cost_is_one_read_and_the_sums(kernel, dtype, size):
    grad, rows = jax.ShapeDtypeStruct((3, 8192, 4096), dtype), jax.ShapeDtypeStruct((3, 8192), jnp.float32)
    equations = jax.make_jaxpr(kernel.square_sums)(grad, rows, jnp.float32(1), jnp.float32(0)).eqns
    (call,) = (equation for equation in equations if equation.primitive.name == "pallas_call")
    operands = sum(var.aval.size * var.aval.dtype.itemsize for var in (*call.invars, *call.outvars))
    declared = call.params["cost_estimate"].bytes_accessed
    assert operands <= declared < operands + 4096
    assert declared < 1.07 * size * grad.size


def test_pallas_is_not_imported_until_a_kernel_is_needed():
    code = "import sys, optaxext; optaxext.adafactor(); print('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
