"""Whatever the three releases stored opens whole, and goes on training: as it would have, and under today's defaults.

2a3bd98 and d8cdbe4 both called themselves 0.1.0, and 321ffe8 is 0.2.0. Each wrote its own fixtures.
"""

import contextlib
import functools
import json
import pathlib
import pickle
import shutil
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optaxext as ox
from tests.checkpoint.tools import assert_identical
from tests.data import record_configs, record_nested_window, record_release, record_second_release
from tests.data import record_third_release as third
from tests.helpers import assert_close, assert_equal

pytestmark = [pytest.mark.lenient, pytest.mark.filterwarnings("ignore:Sharding info not provided")]

DATA = pathlib.Path(__file__).parent / "data"
FIRST, SECOND, THIRD = (DATA / f"release_{commit}" for commit in ("2a3bd98", "d8cdbe4", "321ffe8"))
FORMATS = ["checkpointer", "pickle", "flax", "orbax"]


@functools.cache
def raw(folder, kind):
    if kind == "orbax":
        with ocp.PyTreeCheckpointer() as checkpointer:
            tree = checkpointer.metadata(folder / "orbax").item_metadata.tree
            on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            return checkpointer.restore(folder / "orbax", restore_args=on_host)
    if kind == "flax":
        return serialization.msgpack_restore((folder / "flax.msgpack").read_bytes())
    return pickle.loads((folder / "run.pickle").read_bytes())


def opened(folder, kind, like, name=None):
    """The stored run, or the one of this name among those of the third release."""
    if kind != "checkpointer":
        return ox.checkpoint.upgrade(raw(folder, kind) if name is None else raw(folder, kind)[name], like)
    with tempfile.TemporaryDirectory() as copy:
        checkpointer = ox.checkpoint.Checkpointer(shutil.copytree(folder / "checkpointer", f"{copy}/run"))
        return checkpointer.restore(like) if name is None else checkpointer.restore({name: like}, extra="skip")[name]


def expected(folder):
    return json.loads((folder / "next_steps.json").read_text())


def assert_goes_on(actual, recorded):
    for name, value in recorded.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-7, err_msg=name)


def as_released(matrices):
    """The upgrade steps that keep an old program's steps to the last digit, applied to a recorder's calls."""
    stated = {"normuon": {"matrices": matrices}, "sinkgd": {"matrices": matrices}, "adafactor": {}}
    stated["came"] = {"axes": ox.Axes(min_size=128)}
    calls = {name: functools.partial(getattr(ox, name), rounding=None, **own) for name, own in stated.items()}
    return mock.patch.multiple(ox, **calls)


@pytest.mark.parametrize(
    ("release", "recorder"),
    [
        pytest.param(FIRST, record_release, id="2a3bd98"),
        pytest.param(SECOND, record_second_release, id="d8cdbe4", marks=pytest.mark.slow),
    ],
)
def test_a_run_of_version_0_1_goes_on_as_it_would_have(release, recorder):
    # The first program needs no change. The second must now say which leaves are matrices.
    with contextlib.nullcontext() if release == FIRST else as_released(ox.matrices()):
        like = recorder.fresh_run()
        run = opened(release, "checkpointer", like)
        for kind in FORMATS[1:]:
            assert_identical(opened(release, kind, like), run)
        for ours, theirs in zip(recorder.next_steps(run), expected(release), strict=True):
            assert_goes_on(ours, theirs)


@pytest.mark.parametrize("stage", record_nested_window.STORED_AFTER)
def test_the_open_window_of_a_nested_accumulator_keeps_its_true_weight(stage):
    run = record_nested_window
    stored = serialization.msgpack_restore((DATA / "nested_windows" / f"{stage}.msgpack").read_bytes())
    state = ox.checkpoint.upgrade(stored, run.TX.init(run.PARAMS))
    assert_identical(ox.checkpoint.upgrade(state, run.TX.init(run.PARAMS)), state)
    updates, _ = run.trained(state, run.STORED_AFTER[stage], None)
    assert updates["w"] == pytest.approx(-np.average(run.GRADIENTS, weights=run.WEIGHTS))


@pytest.mark.parametrize("name", ["average", "bfloat16_kahan", "monitor_layers"])
def test_a_state_that_needs_no_new_field_still_opens_in_flax_alone(name):
    tx = ox.average_weights(optax.sgd(0.1), 0.9, debias=False) if name == "average" else third.RUNS[name][1]()
    run = serialization.from_state_dict(third.fresh_run(name, tx), raw(THIRD, "flax")[name])
    assert_equal(run, raw(THIRD, "pickle")[name])


def test_a_pickle_that_lacks_the_groups_fields_names_the_remedy():
    run, tx = raw(THIRD, "pickle")["accumulate_groups"], third.RUNS["accumulate_groups"][1]()
    with pytest.raises(ValueError, match=r"checkpoint\.upgrade"):
        tx.update(run["params"], run["opt_state"], run["params"], active={"a": False})


def test_a_pickle_of_the_first_release_loads_in_a_process_that_has_imported_nothing():
    code = f"import pickle; print(type(pickle.load(open({str(FIRST / 'run.pickle')!r}, 'rb'))['opt_state']).__name__)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "AccumulateState\n"


def test_a_pickled_axes_still_opens():
    assert pickle.loads((SECOND / "axes.pickle").read_bytes()) == ox.Axes(rows=1, cols=(2, 3), stack=0)


def without_packed_bits(leaf):
    """Above an accumulator's 128 window lengths, these releases packed what has its own fields now."""
    return leaf & 0x7FFF if leaf.shape == (128,) and leaf.dtype == np.int32 else leaf


GUESSED = ["tok/weight", "layers/norm/weight", "mlp/kernel"]


@pytest.mark.parametrize("name", third.RUNS)
def test_a_run_of_version_0_2_opens_alike_from_every_format(name):
    with as_released(GUESSED):
        like = jax.eval_shape(lambda: third.fresh_run(name, third.RUNS[name][1]()))
    run, stored = opened(THIRD, "checkpointer", like, name), raw(THIRD, "pickle")[name]
    for kind in FORMATS[1:]:
        assert_identical(opened(THIRD, kind, like, name), run)
    restored = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(run)}
    assert all(leaf.tobytes() in restored for leaf in map(without_packed_bits, jax.tree.leaves(stored)))


@pytest.mark.slow
@pytest.mark.parametrize("name", third.RUNS)
def test_a_run_of_version_0_2_goes_on_as_it_would_have(name):
    with as_released(GUESSED):
        tx = third.RUNS[name][1]()
    run = opened(THIRD, "checkpointer", third.fresh_run(name, tx), name)
    assert_goes_on(third.next_steps(name, tx, run), expected(THIRD)[name])


def under_todays_defaults(name, tx):
    """The stored run for `tx`, the same from every format, and its parameters after the further steps."""
    like = third.fresh_run(name, tx)
    run = opened(THIRD, "checkpointer", like, name)
    assert jax.tree.structure(run) == jax.tree.structure(like)
    assert_equal(run["params"], raw(THIRD, "pickle")[name]["params"])
    for kind in FORMATS[1:]:
        assert_identical(opened(THIRD, kind, like, name), run)
    return run, third.next_steps(name, tx, run)


def distance(run, later, path):
    return np.linalg.norm(np.asarray(later[path]) - np.float64(run["params"][path]))


def test_an_average_without_debias_goes_on_under_the_new_default():
    _, later = under_todays_defaults("average", ox.average_weights(optax.sgd(0.1), 0.9))
    assert_goes_on(later, expected(THIRD)["average"])


def named_loss(params):
    """It uses each parameter as its name suggests to a reader."""
    tokens = jnp.arange(3)
    x = params["tok/weight"][tokens] + params["embed/embedding"][tokens]
    x, _ = jax.lax.scan(lambda x, gain: (jnp.tanh(x * gain), None), x, params["layers/norm/weight"])
    x = jnp.tanh(x @ params["multi_head/query/kernel"]) + jnp.tanh(x @ params["mlp/kernel"] + params["mlp/bias"])
    return -jax.nn.log_softmax(x @ params["head/kernel"])[:, 0].mean()


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("normuon_by_name", ox.normuon),
        ("sinkgd_by_name", ox.sinkgd),
        pytest.param(
            "normuon_by_name_int8", functools.partial(ox.normuon, dtype_momentum="int8"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_run_whose_roles_were_guessed_goes_on_under_inferred_ones(name, build, caplog):
    tx = build(1e-2, axes=ox.infer_axes(named_loss, third.numbers(name, 0)))
    run, later = under_todays_defaults(name, tx)
    recorded = expected(THIRD)[name]
    assert 'select "layers/norm/weight", leave out "multi_head/query/kernel", select "tok/weight"' in caplog.text
    assert_goes_on(later, {path: recorded[path] for path in ("mlp/kernel", "mlp/bias")})
    for path in ("embed/embedding", "head/kernel"):
        assert 0.7 < distance(run, later, path) / distance(run, recorded, path) < 1.4
    for path in third.NAMED:
        # No rule here takes a step whose RMS is above the rate.
        assert 0 < distance(run, later, path) <= third.STEPS_AFTER * 1e-2 * np.sqrt(run["params"][path].size)
        start = np.float64(run["params"][path])
        assert np.vdot(later[path] - start, recorded[path] - start) > 0


@pytest.mark.parametrize("dtype", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_came_on_a_narrow_matrix_is_factored_and_keeps_the_size_of_its_steps(dtype):
    name = "came_narrow_int8" if dtype else "came_narrow"
    run, later = under_todays_defaults(name, ox.came(1e-3, dtype_momentum=dtype))
    full, moments = raw(THIRD, "pickle")[name]["opt_state"].moments.full["kernel"], run["opt_state"].moments
    assert_close([moments.rows["kernel"], moments.cols["kernel"]], [full.mean(1), full.mean(0)])
    assert distance(run, later, "kernel") == pytest.approx(distance(run, expected(THIRD)[name], "kernel"), rel=0.1)


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16_stochastic", "bfloat16_kahan"])
def test_half_precision_weights_go_on_under_the_new_rounding(name):
    _, later = under_todays_defaults(name, third.RUNS[name][1]())
    for path in third.NARROW:
        # Each step may round the other way, by at most one place in 128.
        assert_close(np.array(later[path]), np.array(expected(THIRD)[name][path]), rtol=3 / 128, atol=1e-3)


def test_an_nnx_run_saved_without_its_step_goes_on_with_it(tmp_path):
    model, optimizer = third.nnx_objects()
    checkpointer = ox.checkpoint.Checkpointer(shutil.copytree(THIRD / "nnx", tmp_path / "run"))
    run = checkpointer.restore({"params": nnx.state(model), "opt_state": optimizer.opt_state})
    nnx.update(model, run["params"])
    optimizer.opt_state = run["opt_state"]
    assert optimizer.step[...] == 3
    third.nnx_step(model, optimizer)
    assert_goes_on({"kernel": model.kernel[...], "bias": model.bias[...]}, expected(THIRD)["nnx"])
    model, optimizer = third.nnx_objects()
    rename = {"params": "model", "opt_state": "optimizer/opt_state"}
    assert checkpointer.restore({"model": model, "optimizer": optimizer}, rename=rename)["optimizer"].step[...] == 3


CONFIGS = [
    pytest.param(release, file, id=f"{release.name}-{file.name}")
    for release in (FIRST, SECOND, THIRD)
    for file in sorted(record_configs.HANDWRITTEN.iterdir())
    if (release / "configs" / f"{file.stem}.msgpack").exists()
]
# What a config must now state to train as it did.
OVERRIDES = {
    "muon": {"optimizer": {"name": "muon", "matrices": ["**/kernel", "**/embedding"]}},
    "by_name_later": {
        "groups.encoder.optimizer": {"name": "sinkgd", "matrices": "**/kernel"},
        "groups.default.optimizer": {"name": "normuon", "matrices": "**/kernel"},
    },
    "came_later": {"optimizer": {"name": "came", "axes": {"min_size": 128}}},
}


def stored_run(release, file):
    return serialization.msgpack_restore((release / "configs" / f"{file.stem}.msgpack").read_bytes())


def trained_on(tx, run):
    return record_configs.stepper(tx)(run, record_configs.STEPS_BEFORE, record_configs.STEPS_AFTER)["params"]


def recorded_params(release, file):
    recorded = json.loads((release / "configs" / "trained.json").read_text())[file.stem]
    return jax.tree.map(np.array, recorded, is_leaf=lambda node: isinstance(node, list))


@pytest.mark.parametrize(("release", "file"), CONFIGS)
def test_a_config_that_a_release_saved_reads_as_the_one_that_it_was_given(release, file):
    for suffix in ("yaml", "toml", "json"):
        assert ox.config.load(release / "configs" / f"{file.stem}.{suffix}") == ox.config.load(file)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "file"), CONFIGS)
def test_a_config_trains_to_the_same_values_from_the_start_and_from_its_stored_state(release, file):
    tx = ox.config.build(ox.config.load(file, overrides=OVERRIDES.get(file.stem, {})))
    like, trained = record_configs.fresh_run(tx), record_configs.stepper(tx)
    first, more = record_configs.STEPS_BEFORE, record_configs.STEPS_AFTER
    assert_close(trained(like, 0, first + more)["params"], recorded_params(release, file), atol=1e-6)
    resumed = trained(ox.checkpoint.upgrade(stored_run(release, file), like), first, more)
    assert_close(resumed["params"], recorded_params(release, file), atol=1e-6)


def config_loss(params):
    x = jnp.tanh(params["embed"]["embedding"][jnp.arange(3)] @ params["encoder"]["kernel"])
    return -jax.nn.log_softmax(x @ params["mlp"]["kernel"] + params["mlp"]["bias"])[:, 0].mean()


@pytest.mark.slow
@pytest.mark.parametrize(("release", "file"), CONFIGS)
def test_an_unchanged_config_goes_on_under_inferred_axes(release, file):
    tx = ox.config.build(ox.config.load(file), axes=ox.infer_axes(config_loss, record_configs.numbers(0)))
    run = ox.checkpoint.upgrade(stored_run(release, file), record_configs.fresh_run(tx))
    later, recorded = trained_on(tx, run), recorded_params(release, file)
    for start, ours, theirs in zip(*map(jax.tree.leaves, (run["params"], later, recorded)), strict=True):
        # Another rule may step another distance, but none starts or stops, or leaps.
        assert np.linalg.norm(theirs - start) / 6 <= np.linalg.norm(ours - start) <= 6 * np.linalg.norm(theirs - start)
        assert np.vdot(ours - start, theirs - start) > 0 or np.array_equal(theirs, start)
