"""`describe_step(device=...)`. CPU devices stand in for the cards, except in the tests that need the `cards` extra."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox
from optaxext._step import cards, relocation

SGD = optax.sgd(0.1)
KERNEL, X = jax.ShapeDtypeStruct((256, 512), jnp.float32), jax.ShapeDtypeStruct((8, 256), jnp.float32)
needs_the_extra = pytest.mark.skipif(cards._installed_plugin() is None, reason="needs the cards extra")


def loss(kernel, x):
    return jnp.mean(jnp.tanh(x @ kernel))


def report_on(device, kernel=KERNEL, x=X, **options):
    return ox.describe_step(ox.train_step(loss, SGD, **options), kernel, SGD.init(kernel), x, device=device)


@pytest.fixture
def stand_ins(monkeypatch):
    """The last CPU devices take the place of any card."""

    def card_devices(card, count):
        devices = jax.devices()[-count:]
        monkeypatch.setattr(cards, "_cards_by_device", dict.fromkeys(devices, card))
        return devices

    monkeypatch.setattr(relocation, "card_devices", card_devices)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)


@pytest.mark.parametrize(("name", "meant"), [("H100", "h100"), ("RTX 4090", "rtx-4090"), ("Tesla T4", "t4")])
def test_a_name_may_be_written_as_the_card_shows_it(name, meant):
    assert cards.card_named(name) is cards.CARDS[meant]


@pytest.mark.parametrize(
    ("device", "words"), [("h10", 'Did you mean "h100"'), ("tpu", "one of .*a100.*l4.*t4"), (0, "must be a name")]
)
def test_an_unknown_device_is_refused_with_the_known_ones(device, words):
    with pytest.raises(ValueError, match=words):
        report_on(device)


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr(cards, "_PLUGINS", ())
    with pytest.raises(ImportError, match=r'pip install "optaxext\[cards\]"'):
        report_on("rtx-3090")


def test_limits_go_by_what_jax_would_take_of_the_card(stand_ins, monkeypatch):
    # A T4 answers CUDA's deviceQuery with 15,110 MiB.
    assert report_on("t4", memory_limit="device").limit_bytes == pytest.approx(0.75 * 15_110 * 2**20, rel=1e-3)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert report_on("t4", memory_limit="50%").limit_bytes == pytest.approx(0.45 * 15_110 * 2**20, rel=1e-3)


def test_a_step_that_exceeds_the_card_is_said_to(stand_ins):
    large, x = jax.ShapeDtypeStruct((2**16, 2**16), jnp.float32), X.update(shape=(8, 2**16))
    on_t4, on_h200 = report_on("t4", large, x), report_on("h200", large, x)
    assert (on_t4.fits, on_h200.fits) == (False, True)
    assert "does not fit" in str(on_t4)
    assert 'memory_limit="device"' in str(on_t4)
    assert "does not fit" not in str(on_h200)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_arguments_on_a_mesh_get_as_many_cards(stand_ins, kind):
    mesh = jax.make_mesh((4,), ("model",), (kind,), devices=jax.devices()[:4])
    split = jax.NamedSharding(mesh, jax.P(None, "model"))
    with jax.set_mesh(mesh):
        report = report_on("l4", jnp.zeros(KERNEL.shape, device=split), out_shardings=(split, None, None))
    assert report.param_bytes == 256 * 512


@pytest.mark.parametrize("limit", [None, "1GiB"])
def test_a_product_that_triton_cannot_tile_is_compiled_again_without_it(stand_ins, monkeypatch, limit):
    compile_program, settings = jax.stages.Lowered.compile, []

    def jit(function, real=jax.jit, **options):
        settings.append(options.get("compiler_options"))
        return real(function, **options)

    def fussy_compile(lowered, *args, **keywords):
        if {"xla_gpu_enable_triton_gemm": False} not in settings:
            raise jax.errors.JaxRuntimeError("INTERNAL: Couldn't find output tile sizes that satisfy hlo: %dot")
        return compile_program(lowered, *args, **keywords)

    monkeypatch.setattr(jax, "jit", jit)
    monkeypatch.setattr(jax.stages.Lowered, "compile", fussy_compile)
    report = report_on("h100", memory_limit=limit)
    assert (report.fits, report.measures) == (True, ())


def test_one_of_jaxs_own_devices_is_taken_too():
    assert report_on(jax.devices()[1]).peak_bytes == report_on(None).peak_bytes


PROGRAM = """
import os, jax, jax.numpy as jnp, optax, optaxext as ox
assert "JAX_SKIP_CUDA_CONSTRAINTS_CHECK" not in os.environ
jax.config.update("jax_num_cpu_devices", jax.config.jax_num_cpu_devices if STARTED else 2)  # no back end has started

def loss(kernel, x):
    q = (x @ kernel).reshape(2, 2048, -1, 128)
    return jax.nn.dot_product_attention(q, q, q, is_causal=True).astype(jnp.float32).mean()

def report(device, dtype="float16", rows=1024):
    kernel, x = jax.ShapeDtypeStruct((rows, 1024), dtype), jax.ShapeDtypeStruct((2, 2048, rows), dtype)
    return ox.describe_step(ox.train_step(loss, optax.sgd(0.1)), kernel, optax.sgd(0.1).init(kernel), x, device=device)

h100, l4, t4 = map(report, ["h100", "l4", "t4"])
assert [each.attention[0].kernel for each in (h100, l4, t4)] == ["cudnn", "cudnn", "blocks"]
assert h100.seconds < l4.seconds < t4.seconds and h100.fits and "H100" in h100.device
assert not report("l4", rows=2**22).fits
try:
    report("t4", "bfloat16")
except ValueError as error:
    assert "float16" in str(error)
    print(jnp.ones(2).sum())
"""


@needs_the_extra
@pytest.mark.slow
@pytest.mark.parametrize("has_jax_started", [False, True])
def test_the_real_compiler_answers_with_no_setting_and_no_noise(has_jax_started):
    settings = ("JAX_", "XLA_", "LD_LIBRARY_PATH", "TF_CPP")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    program = ("import jax; STARTED = jax.devices()" if has_jax_started else "STARTED = False") + PROGRAM
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False)
    assert run.stdout == "2.0\n", run.stderr
    assert has_jax_started or run.stderr == ""  # otherwise JAX has spoken before our import
