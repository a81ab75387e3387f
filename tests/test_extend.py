"""An optimizer that is written on `optaxext.extend` alone gets all that ours do. docs/extending.md shows this Lion."""

import inspect
import pathlib
import pickle
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext import extend
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train


@extend.optimizer_state
class LionState(NamedTuple):
    count: jax.Array
    learning_rate: jax.Array
    momentum: dict[str, jax.Array]
    momentum_codes: dict[str, jax.Array]
    momentum_scales: dict[str, jax.Array]


def lion_rule(step):
    (b1, b2), momentum = step.settings, step.slots["momentum"]
    update = -step.learning_rate * jnp.sign(b1 * momentum + (1 - b1) * step.grad)
    return update, {"momentum": b2 * momentum + (1 - b2) * step.grad}


def lion(learning_rate, b1=0.9, b2=0.99, dtype_momentum=None, **options):
    slots = {"momentum": extend.Slot(dtype=dtype_momentum)}
    options |= {"slots": slots, "settings": (b1, b2)}
    return extend.optimizer("lion", lion_rule, LionState, learning_rate, **options)


@extend.optimizer_state
class RowNormState(NamedTuple):
    learning_rate: jax.Array
    count: jax.Array
    level: dict

    def metrics(self):
        return {"row_norm/steps": self.count}


def row_norm(learning_rate, decay=0.5):
    def rule(step):
        level = step.settings * step.slots["level"] + (1 - step.settings) * jnp.mean(step.grad**2, -1)
        return -step.learning_rate * step.grad / jnp.sqrt(level[..., None] + 1e-30), {"level": level}

    def slots(leaf):
        return {"level": extend.Slot(axes=leaf.layout.axes[:-1])}

    return extend.optimizer("row_norm", rule, RowNormState, learning_rate, slots=slots, settings=decay)


def custom(rule, **options):
    return extend.optimizer("custom", rule, RowNormState, 0.5, **options)


PARAMS = random_tree({"a": (8, 4), "b": (8, 4)})


def test_the_manual_shows_this_lion_in_under_30_lines():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
    block = page.split("```python\n")[1].split("```")[0]
    assert len(block.splitlines()) < 30
    assert all(inspect.getsource(part) in block for part in (lion_rule, lion))


@pytest.mark.lenient
@settings(max_examples=3)
@given(st.floats(0.5, 0.95), st.floats(0.9, 0.999), st.sampled_from([0.0, 0.1]))
def test_lion_equals_optaxs(b1, b2, weight_decay):
    rate, gradients, mask = optax.linear_schedule(0.1, 0.01, 5), gradients_like(PARAMS, 6), {"a": True, "b": False}
    ours = train(lion(rate, b1, b2, weight_decay=weight_decay, weight_decay_mask=mask), PARAMS, gradients)
    theirs = train(optax.lion(rate, b1, b2, weight_decay=weight_decay, mask=mask), PARAMS, gradients)
    assert_close((ours[0], ours[1].momentum), (theirs[0], theirs[1][0].mu), atol=1e-6)


@pytest.mark.lenient
@pytest.mark.parametrize(("dtype", "size"), [("int8", 1.125), ("bfloat16", 2), ("float8_e4m3fn", 1.125)])
def test_narrow_momentum_takes_its_bytes_and_keeps_the_signs(dtype, size):
    params, tx = random_tree((64, 64)), lion(1.0, dtype_momentum=dtype)
    gradients = gradients_like(params, 11, scale=1e-6)
    assert ox.describe(tx, params).leaves[""].state_bytes == size * params.size
    runs = ((own, train(own, params, gradients[:10])[1]) for own in (tx, optax.lion(1.0, weight_decay=0)))
    ours, theirs = (jax.jit(own.update)(gradients[10], state, params)[0] for own, state in runs)
    assert np.mean(ours == theirs) > 0.97


@pytest.mark.slow
@pytest.mark.lenient
def test_int8_lion_steps_inside_the_backward_pass():
    def loss(params, x):
        return jnp.mean(jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, params["w"])[0] ** 2)

    params, x = random_tree({"w": (16, 128, 128)}, scale=0.05), random_tree((4, 128), 1)
    tx = lion(1e-3, dtype_momentum="int8", weight_decay=0.1, axes=ox.Axes(stack=0))
    expected = train(tx, params, [jax.grad(loss)(params, x)])[0]
    step = ox.train_step(loss, tx, in_backward=True)
    report = ox.describe_step(step, params, tx.init(params), x)
    assert report.in_backward == ("w",)
    assert report.temp_bytes < 0.4 * report.param_bytes
    assert np.mean(np.abs(step(params, tx.init(params), x)[0]["w"] - expected["w"]) < 1e-6) > 0.999


def test_int8_lion_resumes_from_a_checkpoint_inside_new_wrappers_and_from_a_pickle(tmp_path):
    tx, gradients = lion(0.1, dtype_momentum="int8"), gradients_like(PARAMS, 4)
    params, state = train(tx, PARAMS, gradients[:2])
    wrapped = ox.skip_spikes(ox.fuse(tx))
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, state, force=True)
        restored = checkpointer.restore(wrapped.init(PARAMS))
    assert_close(train(wrapped, params, gradients[2:], restored)[0], train(tx, PARAMS, gradients)[0])
    assert_equal(pickle.loads(pickle.dumps(state)), state)


@extend.optimizer_state
class SummingState(NamedTuple):
    count: jax.Array
    learning_rate: jax.Array
    total_codes: dict
    total_scales: dict


@pytest.mark.lenient
def test_an_int8_slot_of_any_name_keeps_its_values_when_a_resize_changes_its_blocks(tmp_path):
    def rule(step):
        return step.slots["total"], {"total": step.slots["total"] + step.grad}

    tx = extend.optimizer("summing", rule, SummingState, 1.0, slots={"total": extend.Slot(dtype="int8")})
    grad, grown = np.float32(np.logspace(0, 3, 4)[:, None] * np.linspace(1, 2, 32)), jnp.zeros((8, 36))
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, jax.jit(tx.update)(grad, tx.init(grad))[1], force=True)
        state = checkpointer.restore(tx.init(grown), resize=True)
    assert_close(jax.jit(tx.update)(grown, state)[0], np.pad(grad, [(0, 4), (0, 4)]), rtol=0.05, atol=1)


def test_a_rule_steps_by_its_formula_and_reports_its_metrics():
    gradients = [{name: jnp.full((8, 4), 3.0) for name in PARAMS}] * 2
    params, state = train(row_norm(0.25), PARAMS, gradients)
    assert_close(params, jax.tree.map(lambda leaf: leaf - 0.25 * (0.5**-0.5 + 0.75**-0.5), PARAMS), atol=1e-6)
    assert ox.metrics(state) == {"learning_rate/default": 0.25, "row_norm/steps": 2}


def test_it_is_described_and_sharded():
    mesh = jax.make_mesh((4, 2), ("x", "y"))
    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, jax.P("x", "y")))
    leaf = ox.describe(row_norm(0.1), params).leaves["a"]
    assert (leaf.state_bytes, leaf.state_bytes_per_device) == (32, 8)
    assert ox.state_shardings(row_norm(0.1), params).level["a"].spec == jax.P("x")
    assert ox.describe(lion(0.1), {"w": jnp.ones((256, 256))}).leaves["w"].factoring is None


def test_it_loads_from_a_config(tmp_path):
    ox.config.register("row_norm", row_norm)
    (tmp_path / "run.yaml").write_text("optimizer: {name: row_norm, decay: 0.9}\nlearning_rate: 1e-2\nfuse: true\n")
    tx, gradients = ox.config.build(ox.config.load(tmp_path / "run.yaml")), gradients_like(PARAMS, 2)
    assert_close(train(tx, PARAMS, gradients)[0], train(row_norm(1e-2, 0.9), PARAMS, gradients)[0])


@pytest.mark.parametrize("tx", [custom(lambda step: (-step.param, {})), lion(0.1, weight_decay=0.1)])
def test_missing_parameters_are_asked_for(tx):
    with pytest.raises(ValueError, match=r"(custom|lion) needs the parameters"):
        tx.update(PARAMS, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("tx", "decayed"),
    [
        (lion(0.1), []),
        (lion(0.1, weight_decay=0.1, weight_decay_mask="a"), ["a"]),
        (custom(lambda step: (-step.grad - 0.1 * step.param, {})), ["a", "b"]),
        (custom(lambda step: (-step.grad * jnp.linalg.norm(step.param), {})), []),
    ],
)
def test_describe_finds_weight_decay_wherever_it_is_written(tx, decayed):
    assert [path for path, leaf in ox.describe(tx, PARAMS).leaves.items() if leaf.decays] == decayed


@pytest.mark.parametrize("factory", [lion, row_norm])
def test_metrics_show_the_rate_that_is_used_after_optax_sets_another(factory):
    state = optax.tree.set(factory(0.25).init(PARAMS), learning_rate=9.0)
    assert ox.learning_rates(state) == {"default": 0.25}


def test_settings_may_be_schedules_or_choose_the_program():
    def rule(step):
        assert (step.settings["rounds"], step.settings["mode"], step.settings["dtype"]) == (3, "sign", jnp.bfloat16)
        return jnp.full(step.leaf.shape, step.settings["size"] + 10 * step.leaf.is_matrix), {}

    chosen = {"rounds": 3, "mode": "sign", "dtype": jnp.bfloat16, "size": lambda count: 1 + count.astype(float)}
    final = train(custom(rule, settings=chosen, matrices="b"), PARAMS, gradients_like(PARAMS, 2))[0]
    assert_close(final, {"a": PARAMS["a"] + 3, "b": PARAMS["b"] + 23})


def test_a_rule_sees_wide_floats_of_half_precision_leaves():
    def rule(step):
        assert {own.dtype.name for own in (step.grad, step.param, step.slots["level"])} == {"float32"}
        return step.grad, step.slots

    params, tx = jnp.ones(4, jnp.bfloat16), custom(rule, slots={"level": extend.Slot(dtype="bfloat16")})
    updates, state = tx.update(params, tx.init(params), params)
    assert (updates.dtype, state.level[""].dtype) == (jnp.float32, jnp.bfloat16)


def unchanged(step):
    return step.grad, step.slots


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: extend.optimizer("x", unchanged, optax.TraceState, 0.1), "Add that decorator"),
        (lambda: extend.optimizer("x", None, LionState, 0.1), "rule must be a function"),
        (lambda: extend.optimizer_state(NamedTuple("Bare", [("count", int)])), "lacks the field learning_rate"),
        (lambda: extend.optimizer_state(NamedTuple("CameState", RowNormState.__annotations__.items())), "its own"),
        (lambda: extend.optimizer_state(dict), "takes a NamedTuple"),
        (lambda: lion(-1.0), "learning_rate"),
        (lambda: lion(0.1, dtype_momentum="int4"), "dtype must be"),
        (lambda: extend.Slot(axes=0), "axes must be a tuple"),
        (lambda: custom(unchanged, slots={"level": 0.0}), "must map names to Slots"),
        (lambda: custom(unchanged, slots={"other": extend.Slot()}), "Add `other: dict"),
        (lambda: custom(unchanged, slots={"level": extend.Slot(dtype="int8")}), "`level_codes: .*`level_scales: "),
        (lambda: custom(unchanged, slots={"level": extend.Slot(axes=(2,))}), "do not fit a leaf of shape"),
        (lambda: custom(unchanged, slots={"level": extend.Slot(axes=(0,), dtype="int8")}), "must keep all axes"),
        (lambda: custom(lambda step: step.grad), r"must return \(update, slots\)"),
        (lambda: custom(lambda step: (step.grad[0], {})), r"update of shape \(4,\)"),
        (lambda: custom(lambda step: (step.grad, {}), slots={"level": extend.Slot()}), "returns the slots {}"),
        (lambda: custom(lambda step: (step.grad, {"level": 0.0}), slots={"level": extend.Slot()}), r"'level': \(\)"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: (tx := make()).update(PARAMS, tx.init(PARAMS), PARAMS))


@pytest.mark.slow
def test_the_library_runs_without_flax_and_tqdm(tmp_path):
    code = """if True:
        import importlib, pkgutil, sys
        sys.modules.update(flax=None, tqdm=None)  # importing either now fails, as if it were not installed
        import jax.numpy as jnp, optaxext as ox

        for module in pkgutil.iter_modules(ox.__path__):
            if module.name not in ("demo", "nnx"):
                importlib.import_module(f"optaxext.{module.name}")
        params = {"kernel": jnp.ones((4, 4))}
        normuon = {"name": "normuon", "matrices": "**"}
        tx = ox.monitor(ox.config.build({"optimizer": normuon, "learning_rate": 0.1, "clip_norm": 1}))
        step = ox.train_step(lambda params: jnp.sum(params["kernel"] ** 2), tx)
        params, state, loss = step(params, tx.init(params))
        assert loss == 16 and ox.describe(tx, params).param_count == 16
        with ox.checkpoint.Checkpointer(sys.argv[1]) as checkpointer:
            checkpointer.save(1, state, force=True)
            assert ox.metrics(checkpointer.restore(tx.init(params))) == ox.metrics(state)
    """
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
