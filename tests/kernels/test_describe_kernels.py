"""`describe` names the kernel of each leaf, and says why XLA serves the others."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import optaxext as ox
from optaxext._kernels import chips, choice, dispatch

SHAPES = {"tall": (512, 256), "wide": (256, 512), "vocabulary": (256, 32768), "bias": (256,), "conv": (256, 256, 4)}
PARAMS = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in SHAPES.items()}
PALLAS = ox.adafactor(0.1, backend="pallas")


@pytest.fixture
def h100(monkeypatch):
    chip = chips.Chip("cuda", "NVIDIA H100", 9)
    monkeypatch.setattr(choice, "default_chip", lambda: chip)
    monkeypatch.setattr(dispatch, "find_chip", lambda *_: chip)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this device may have a kernel")
@pytest.mark.parametrize("tx", [PALLAS, ox.accumulate(PALLAS, 2), ox.fuse(PALLAS)], ids=["bare", "accumulate", "fuse"])
def test_on_a_cpu_every_leaf_falls_back(tx):
    report = ox.describe(tx, PARAMS)
    sentence = (
        'backend="pallas" falls back to XLA for 5 of 5 leaves, '
        "because the kernels are for TPUs and NVIDIA GPUs, and the device is cpu."
    )
    assert report.fallbacks == (sentence,)
    assert sentence in str(report)


def test_the_xla_back_end_says_nothing_of_kernels():
    report = ox.describe(ox.adafactor(0.1), PARAMS)
    assert report.fallbacks == ()
    assert "kernel" not in str(report)


def test_each_leaf_has_its_kernel_or_its_reason(h100):
    report = ox.describe(PALLAS, PARAMS)
    assert {path: leaf.kernel or leaf.fallback for path, leaf in report.leaves.items()} == {
        "tall": "Mosaic GPU",
        "wide": "Mosaic GPU",
        "vocabulary": "rows of 32,768 do not fit on the chip",
        "bias": "the second moments are not factored",
        "conv": "the rows and columns are not the last two axes",
    }
    assert len(report.fallbacks) == 3
    assert str(report).count("Mosaic GPU") == 2


@pytest.mark.parametrize(
    ("name", "platform", "expected"),
    [
        ("TPU v5 lite", "tpu", "TPU"),
        ("NVIDIA H200", "gpu", "Mosaic GPU"),
        ("Tesla T4", "gpu", "the GPU kernel is for compute capability 9 and 10 (H100, B200), and the GPU is Tesla T4"),
    ],
)
def test_an_abstract_device_stands_in_for_the_default_one(name, platform, expected):
    device = jax.sharding.AbstractDevice(device_kind=name, num_cores=1, platform=platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        leaf = ox.describe(PALLAS, PARAMS).leaves["tall"]
    assert (leaf.kernel or leaf.fallback) == expected


def test_the_report_agrees_with_the_lowered_program(h100):
    for path, leaf in ox.describe(PALLAS, PARAMS).leaves.items():
        traced = jax.jit(PALLAS.update).trace(PARAMS[path], jax.eval_shape(PALLAS.init, PARAMS[path]), PARAMS[path])
        assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == bool(leaf.kernel), path


def test_only_the_groups_that_ask_for_pallas_have_a_kernel(h100):
    tx = ox.partition({"pallas": ox.Group(PALLAS, "tall"), "rest": ox.Group(ox.adafactor(0.1))})
    report = ox.describe(tx, PARAMS)
    assert [path for path, leaf in report.leaves.items() if leaf.kernel] == ["tall"]
    assert report.fallbacks == ()


def test_parameters_on_several_devices_fall_back(h100):
    sharding = NamedSharding(jax.make_mesh((8,), ("x",), devices=jax.devices("cpu")), PartitionSpec())
    report = ox.describe(PALLAS, {"tall": PARAMS["tall"].update(sharding=sharding)})
    assert "spans several devices" in report.leaves["tall"].fallback
