import inspect
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from optaxext import presets
from tests import reference
from tests.helpers import assert_close, random_tree
from tests.reference import GRADIENT_KINDS, assert_follows, problem
from tests.runs import runner, temporary_bytes

DATA = Path(__file__).parent / "data"
PYTORCH = json.loads((DATA / "pytorch_references.json").read_text())
BIT_TRANSFORMER = json.loads((DATA / "bit_transformer.json").read_text())
WITH_A_RATE = {
    "optax": {"learning_rate": 1e-2, "min_dim_size_to_factor": 4, "momentum": 0.5, "weight_decay_rate": 0.01},
    "transformers": {"lr": 1e-2, "relative_step": False, "beta1": 0.9, "weight_decay": 0.1},
    "torch": {"lr": 1e-2, "weight_decay": 0.1},
    "big_vision": {"learning_rate": 1e-2, "clipping_threshold": 0.0, "momentum": 0.0, "dtype_momentum": "float32"},
    "bit_transformer": {"lr": 1e-2, "total_steps": 30, "beta1": 0.9},
}


def assert_same_training(ours, theirs, shapes=reference.SHAPES, tolerance=2e-4):
    run_ours, run_theirs = runner(ours), runner(theirs)
    for kind in GRADIENT_KINDS:
        params, grads = problem(kind, shapes)
        with jax.numpy_dtype_promotion("standard"):
            expected = run_theirs(params, grads)[0]
        assert_follows(run_ours(params, grads)[0], expected, params, tolerance)


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        pytest.param(name, run, id=f"{name} {run['options']}")
        for name in ("transformers", "torch")
        for run in PYTORCH[name]
    ],
)
def test_pytorch_presets_follow_their_libraries(name, recorded):
    run = runner(getattr(presets, name)(**recorded["options"]))
    for kind, final in recorded["final"].items():
        params, grads = problem(kind)
        expected = {leaf: np.reshape(values, params[leaf].shape) for leaf, values in final.items()}
        assert_follows(run(params, grads)[0], expected, params)


@pytest.mark.parametrize(
    "options",
    [
        {"multiply_by_parameter_scale": False, "factored": False, "clipping_threshold": None, "decay_offset": -5},
        {
            "learning_rate": optax.linear_schedule(3e-2, 1e-3, 30),
            "min_dim_size_to_factor": 4,
            "decay_rate": 1.2,
            "clipping_threshold": 0.7,
            "momentum": 0.9,
            "weight_decay_rate": 0.01,
            "eps": 1e-13,
            "weight_decay_mask": lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        },
    ],
)
def test_optax_preset_follows_optax(options):
    assert_same_training(presets.optax(**options), optax.adafactor(**options))


def test_optax_preset_has_the_signature_of_optax():
    def defaults(function):
        return [(name, item.default) for name, item in inspect.signature(function).parameters.items()]

    named = [(name, "float32" if value is jnp.float32 else value) for name, value in defaults(optax.adafactor)]
    assert defaults(presets.optax) == named


def from_optax_stages(rate, *, min_size=32, cap=0.999, clip=None, dtype=jnp.float32, after=()):
    """big_vision builds its optimizer from these stages of Optax."""
    return optax.chain(
        optax.scale_by_factored_rms(
            min_dim_size_to_factor=min_size, decay_rate_fn=lambda i, power: jnp.minimum(cap, 1 - (i + 1.0) ** -power)
        ),
        optax.clip_by_block_rms(clip) if clip else optax.identity(),
        optax.ema(0.9, debias=False, accumulator_dtype=dtype),
        optax.scale(rate),
        *after,
        optax.scale(-1),
    )


def test_big_vision_follows_its_chain_of_stages():
    shapes = {"vector": (7,), "narrow": (31, 40), "kernel": (2, 2, 32, 33)}
    assert_same_training(presets.big_vision(1e-2, dtype_momentum=jnp.float32), from_optax_stages(1e-2), shapes)


@pytest.mark.lenient
def test_big_vision_decays_kernels_by_the_schedule_but_not_the_rate():
    shapes, schedule = {"head/kernel": (5, 6), "head/bias": (6,)}, optax.cosine_decay_schedule(1.0, 50)
    options = {"min_dim_size_to_factor": 4, "beta2_cap": 0.7, "clipping_threshold": 0.8, "dtype_momentum": None}
    after = (
        optax.add_decayed_weights(0.02, {"head/kernel": True, "head/bias": False}),
        optax.scale_by_schedule(schedule),
    )
    theirs = from_optax_stages(1e-2, min_size=4, cap=0.7, clip=0.8, after=after)
    assert_same_training(presets.big_vision(1e-2, wd=0.02, schedule=schedule, **options), theirs, shapes)


def test_big_vision_keeps_bfloat16_momentum_and_none_when_it_is_zero():
    params = {"w": jnp.ones((4, 4))}
    assert presets.big_vision(1e-2).init(params).momentum_before_rate["w"].dtype == jnp.bfloat16
    assert presets.big_vision(1e-2, momentum=0).init(params).momentum_before_rate == {}


@pytest.mark.parametrize("recorded", BIT_TRANSFORMER["runs"], ids=lambda run: str(run["options"]))
def test_bit_transformer_follows_its_library(recorded):
    params = {name: np.float32(value) for name, value in BIT_TRANSFORMER["params"].items()}
    grads = {name: np.float32([step[name] for step in BIT_TRANSFORMER["gradients"]]) for name in params}
    assert_follows(runner(presets.bit_transformer(**recorded["options"]))(params, grads)[0], recorded["final"], params)


def test_bit_transformer_follows_the_formula_at_every_rank():
    run = runner(presets.bit_transformer(beta1=0.8, weight_decay=0.2))
    formula = {"momentum": 0.8, "momentum_before_rate": True, "weight_decay": 0.2, "decay_follows_scale": True}
    for kind in GRADIENT_KINDS:
        params, grads = problem(kind)
        axes = {name: {"rows": (-2,), "cols": (-1,)} if leaf.ndim > 1 else {} for name, leaf in params.items()}
        expected = {
            name: reference.adafactor(params[name], grads[name], 1e-2, **axes[name], **formula) for name in axes
        }
        assert_follows(run(params, grads)[0], expected, params)


def test_bit_transformer_warns_of_zero_parameters_which_barely_move():
    params, tx = {"bias": jnp.zeros(3), "scale": jnp.ones(3)}, presets.bit_transformer(warmup_init=True)
    with pytest.warns(UserWarning, match=r'\("bias"\) barely moves'):
        state = tx.init(params)
    updates, _ = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
    assert_close(updates, {"bias": np.full(3, -1e-36), "scale": np.full(3, -1e-6)}, atol=0)
    with pytest.warns(UserWarning, match="barely moves"):
        jax.eval_shape(tx.init, params)
    for options in ({"lr": 1e-3}, {"scale_parameter": False}, {"eps2": 1e-3}):
        presets.bit_transformer(**options).init(params)


def test_axes_let_a_flax_kernel_train_as_pytorch_lays_it_out():
    params, grads = problem("usual")
    ported = {**params, "kernel": params["kernel"].transpose(2, 3, 1, 0)}
    ported_grads = {**grads, "kernel": grads["kernel"].transpose(0, 3, 4, 2, 1)}
    final = runner(presets.transformers(axes={"kernel": ox.Axes(rows=0, cols=1)}))(ported, ported_grads)[0]
    recorded = PYTORCH["transformers"][0]["final"]["usual"]
    expected = {name: np.reshape(recorded[name], leaf.shape) for name, leaf in params.items()}
    assert_follows({**final, "kernel": final["kernel"].transpose(3, 2, 0, 1)}, expected, params)


@pytest.mark.parametrize("name", ["transformers", "torch", "bit_transformer"])
def test_a_mask_stands_in_for_a_group_without_decay(name):
    params = {"bias": jnp.ones(3), "scale": jnp.ones(3)}
    tx = getattr(presets, name)(**{**WITH_A_RATE[name], "weight_decay": 0.5}, weight_decay_mask="scale")
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    assert not updates["bias"].any()
    assert (updates["scale"] < 0).all()


@pytest.mark.parametrize("name", WITH_A_RATE)
def test_inject_hyperparams_changes_no_result_under_jit(name):
    factory, (params, grads) = getattr(presets, name), problem("usual", {"matrix": (5, 6)})
    injected = runner(optax.inject_hyperparams(factory)(**WITH_A_RATE[name]))(params, grads)[0]
    assert_follows(injected, runner(factory(**WITH_A_RATE[name]))(params, grads)[0], params, 1e-5)


@pytest.mark.parametrize("name", WITH_A_RATE)
def test_learning_goes_on_after_zero_and_huge_gradients(name):
    params = random_tree({"vector": (7,), "matrix": (33, 32)})
    run = runner(getattr(presets, name)(**WITH_A_RATE[name]))

    def constant(*values):
        return jax.tree.map(lambda leaf: np.stack([np.full(leaf.shape, v, np.float32) for v in values]), params)

    shaken, state = run(params, constant(0, 3e38, 1e-44, -1e20))
    assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves((shaken, state)))
    up, down = (run(shaken, constant(g, g, g, g), state)[0] for g in (-1, 1))
    assert all((up[leaf] - down[leaf] > 1e-3).all() for leaf in params)


@pytest.mark.parametrize("name", WITH_A_RATE)
def test_no_preset_stores_an_array_of_a_parameters_size(name):
    params = {"w": jax.ShapeDtypeStruct((2048, 1024), jnp.float32), "h": jax.ShapeDtypeStruct((1024, 2048), "bfloat16")}
    options = {"learning_rate": 1e-2} if name == "big_vision" else WITH_A_RATE[name]
    assert temporary_bytes(getattr(presets, name)(**options), params) < 2**21


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("optax", {"decay_rate": -0.8}, "presets.transformers"),
        ("optax", {"learning_rate": "1e-3"}, "learning_rate must be a number"),
        ("optax", {"clipping_threshold": 0}, "clipping_threshold"),
        ("optax", {"min_dim_size_to_factor": 1.5}, "min_dim_size_to_factor"),
        ("optax", {"weight_decay_rate": -1}, "weight_decay_rate"),
        ("transformers", {"lr": 1e-3}, "Pass relative_step=False"),
        ("transformers", {"lr": 1e-3, "relative_step": False, "warmup_init": True}, "warmup_init=True needs"),
        ("transformers", {"relative_step": False}, "Pass lr"),
        ("transformers", {"decay_rate": 0.8}, "pass -0.8"),
        ("transformers", {"eps": 1e-30}, "eps must be a pair"),
        ("transformers", {"eps": (None, 1e-3)}, "eps[0]"),
        ("transformers", {"beta1": 1.5}, "beta1"),
        ("transformers", {"scale_parameter": "false"}, "scale_parameter"),
        ("torch", {"lr": -1.0}, "lr must"),
        ("torch", {"beta2_decay": 0.8}, "beta2_decay"),
        ("torch", {"eps": (-1.0, 1e-3)}, "eps[0]"),
        ("torch", {"eps": (None, -1.0)}, "eps[1]"),
        ("torch", {"d": 0.5}, "d must"),
        ("torch", {"weight_decay": -0.1}, "weight_decay"),
        ("big_vision", {"beta2_cap": 1.5}, "beta2_cap"),
        ("big_vision", {"dtype_momentum": "int32"}, "dtype_momentum"),
        ("big_vision", {"learning_rate": optax.constant_schedule(1e-3), "wd": 1e-4}, "Pass the peak"),
        ("bit_transformer", {"relative_step_size": False}, "Pass lr"),
        ("bit_transformer", {"cliping_threshold": 0}, "cliping_threshold"),
        ("bit_transformer", {"lr": 1e-3, "total_steps": 100, "warmup_ratio": 30}, "warmup_ratio"),
        ("bit_transformer", {"lr": optax.constant_schedule(1e-3), "total_steps": 100}, "Pass its peak"),
    ],
)
def test_bad_settings_are_refused_by_the_sources_name(name, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(presets, name)(**options)


def test_a_min_size_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="min_size=1000 would do nothing"):
        presets.transformers(axes=ox.Axes(min_size=1000))


def test_bit_transformer_takes_zero_total_steps_as_no_schedule():
    params = {"w": jnp.ones(3)}
    updates = [
        tx.update(params, tx.init(params), params)[0]["w"].tolist()
        for tx in (ox.presets.bit_transformer(1e-2, total_steps=0), ox.presets.bit_transformer(1e-2))
    ]
    assert updates[0] == updates[1] == pytest.approx([-1e-2] * 3)
