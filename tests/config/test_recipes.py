"""Configs from other tools and libraries work, or say what to write."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import optax
import pytest
from omegaconf import OmegaConf
from optax.contrib import MuonDimensionNumbers

import optaxext as ox
from tests.helpers import assert_close, random_tree


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=()):
        (tmp_path / "run.yaml").write_text(f"# A comment.\n{text}\n")
        return ox.config.load(tmp_path / "run.yaml", overrides)

    return load


def first_update(tx, params):
    return jax.jit(lambda: tx.update(params, tx.init(params), params)[0])()


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("learning_rate:@", "line 2: learning_rate"),
        ("learning_rate:@\nschedule: {name: warmup, steps: 9}", "line 2: learning_rate"),
        ("learning_rate:@\ngroups: {a: {select: x, learning_rate: 1}, rest: {}}", "line 2: learning_rate"),
        ("learning_rate: 1\ngroups:\n  a:\n    Learning-Rate:@\n", "line 5: groups.a.Learning-Rate"),
        ("optimizer:\n  name: transformers\n  lr:@", "line 4: optimizer.lr"),
        ("learning_rate: null\noptimizer: {name: optax.adafactor, learning_rate:@}", "line 3: optimizer.learning_rate"),
        ("groups:\n  a:\n    <<: [{clock: step}, {learning_rate:@}]", "line 3: groups.a.learning_rate"),
        (
            "optimizer: [{name: adafactor, learning_rate:@}, {name: scale_by_learning_rate, learning_rate: 1.0}]",
            "line 2: optimizer.0.learning_rate",
        ),
    ],
)
def test_a_blank_rate_is_refused_where_a_default_would_replace_it_and_a_written_null_is_not(load, text, place):
    with pytest.raises(ValueError, match=rf"run\.yaml, {place}: Nothing follows the colon"):
        load(text.replace("@", ""))
    assert "None" in repr(load(text.replace("@", " null")))


@pytest.mark.parametrize(
    "text",
    [
        *(f"{key}:@" for key in ("accumulate", "clip_norm", "schedule", "groups", "labels", "monitor")),
        "groups:\n  a:\n    select:@\n\n    optimizer: torch",
        "optimizer: {name: adafactor, clipping_threshold:@, momentum:@, weight_decay_mask:@}",
        # In these, another key gives every group its rate.
        "learning_rate:@\nschedule: {name: inverse_sqrt, peak: 0.1, warmup_steps: 4}",
        "learning_rate:@\noptimizer: {name: adam, learning_rate: 0.1}",
        "learning_rate: 0.1\noptimizer: {name: adam, learning_rate:@}",
        "learning_rate:@\ngroups: {a: {select: x, optimizer: frozen}, rest: {learning_rate: 0.1}}",
    ],
)
def test_any_other_blank_reads_as_null(load, text):
    assert load(text.replace("@", "")) == load(text.replace("@", " null"))


def test_a_blank_that_an_override_fills_is_no_mistake(load):
    assert load("learning_rate:", ["learning_rate=1"]) == {"learning_rate": 1}


# The first match wins, so sorting the groups would change the result.
CONTAINED = {
    "optimizer": [{"name": "clip", "max_delta": 0.5}, "sgd"],
    "learning_rate": 1.0,
    "groups": {"z": {"select": ["a"], "learning_rate": 4.0}, "b": {"select": "*"}},
}


@pytest.mark.parametrize("container", [OmegaConf.create, ml_collections.ConfigDict])
def test_other_libraries_containers_build_and_dump_as_a_dict_does(tmp_path, container):
    assert_close(first_update(ox.config.build(container(CONTAINED)), {"a": 1.0, "b": 1.0}), {"a": -2.0, "b": -0.5})
    ox.config.dump(container(CONTAINED), tmp_path / "run.yaml")
    assert ox.config.load(tmp_path / "run.yaml", container({"fuse": False})) == CONTAINED | {"fuse": False}


def test_an_interpolation_is_resolved_and_a_missing_value_is_named():
    hydra = OmegaConf.create({"rate": 3.0, "tx": {"optimizer": "sgd", "learning_rate": "${rate}"}})
    assert first_update(ox.config.build(hydra.tx), jnp.ones(())) == -3
    with pytest.raises(ValueError, match=r"^optimizer\.b1: The value cannot be read"):
        ox.config.build(OmegaConf.create({"optimizer": {"name": "adam", "b1": "???"}}))


@pytest.mark.parametrize(
    "config",
    [
        lambda rate: {"optimizer": "sgd", "learning_rate": rate},
        lambda rate: {"optimizer": {"name": "sgd", "learning_rate": rate, "momentum": rate / 9}, "learning_rate": rate},
        lambda rate: {"optimizer": "sgd", "learning_rate": 2 * rate, "schedule": {"name": "warmup", "steps": 2}},
        lambda rate: {"optimizer": "sgd", "schedule": {"name": "inverse_sqrt", "peak": rate, "warmup_steps": 1}},
        lambda rate: {"groups": {"a": {"learning_rate": rate}}, "clip_norm": rate},
    ],
)
def test_a_rate_can_be_swept_with_vmap(config):
    updates = jax.vmap(lambda rate: first_update(ox.config.build(config(rate)), jnp.ones(2)))(jnp.array([0.5, 2.0]))
    np.testing.assert_allclose(updates, [[-0.5, -0.5], [-2, -2]], rtol=1e-5)


def test_a_traced_rate_is_neither_given_twice_nor_dumped(tmp_path):
    twice = jax.jit(lambda rate: ox.config.build({"learning_rate": rate, "optimizer": {"name": "torch", "lr": 1.0}}))
    with pytest.raises(ValueError, match="Remove one"):
        twice(1.0)
    with pytest.raises(ValueError, match="holds a traced value"):
        jax.jit(lambda rate: ox.config.dump({"learning_rate": rate}, tmp_path / "run.json"))(1.0)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("optimizer: adamw_torch", "Did you mean 'adamw'?"),
        ("optimizer: paged_lion_8bit", "Did you mean 'lion'?"),
        ("optimizer: torch.optim.SGD", "Did you mean 'sgd'?"),
        ("optimizer: {_target_: torch.optim.SGD}", "Did you mean 'name'?"),
        ("optimizer: {name: adamw, betas: [0.9, 0.95]}", "Did you mean 'b1' and 'b2'?"),
        ("optimizer: {name: adam, adam_betas: '(0.9, 0.98)'}", "Did you mean 'b1' and 'b2'?"),
        ("adam_betas: [0.9, 0.98]", "optimizer.b1"),
        ("weight_decay: 0.1", "optimizer.weight_decay"),
        ("optimizer: {name: adafactor, beta1: 0.9}", "Did you mean 'momentum'?"),
        ("optimizer: {name: normuon, b1: 0.9}", "Did you mean 'momentum'?"),
        ("optimizer: {name: normuon, mask: kernel}", "Did you mean 'weight_decay_mask'?"),
        ("optimizer: {name: normuon, mu_dtype: int8}", "Did you mean 'dtype_momentum'?"),
        ("optimizer: {name: adafactor, eps2: 1e-3}", "'min_parameter_scale'? The optimizer presets.bit_transformer"),
        ("optimizer: {name: adafactor, relative_step: false}", "presets.transformers takes relative_step"),
        ("optimizer: {name: bit_transformer, relative_step: false}", "Did you mean 'relative_step_size'?"),
        ("warmup_ratio: 0.1", "schedule.warmup_fraction"),
        ("schedule: {name: one_cycle, total_steps: 9, warmup_ratio: 0.1}", "Did you mean 'warmup_fraction'?"),
        ("schedule: {name: warmup_stable_decay, decay_type: cosine}", "Did you mean 'shape'?"),
        ("schedule: {name: warmup_stable_decay, lr_min: 1e-5}", "'min_ratio'? It gives the final rate as a fraction"),
        ("schedule: {name: warmup_cosine_decay, min_lr: 1e-5}", "'end_value'? It gives the final rate itself"),
        ("schedule: {name: cosine_decay, eta_min: 1e-5}", "Did you mean 'alpha'?"),
        ("optimizer: {name: ademamix, min_lr_ratio: 0.1}", "schedule.min_ratio"),
        ("schedule: {name: warmup_polynomial, decay_type: cosine}", "or warmup_stable_decay takes it"),
        ("schedule: wsd", "Did you mean 'warmup_stable_decay'?"),
        ("schedule: {name: WSD_schedule}", "Did you mean 'warmup_stable_decay'?"),
        (
            "optimizer: {learning_rate: 1e-3, warmup: 100}",
            "{name: ..., ...}, with the arguments beside it. Move warmup to",
        ),
        ("optimizer: {name: adamw, warmup: 100}", "schedule.warmup_steps"),
        ("optimizer_in_bwd: true", "ox.train_step steps each layer inside the backward pass"),
        ("enable_activation_checkpointing: true", "Give ox.train_step a memory_limit"),
        ("enable_activation_offloading: true", "Give ox.train_step a memory_limit"),
        ("groups: {a: {gradient_checkpointing: true}}", "Give ox.train_step a memory_limit"),
        ("optimizer: {name: adamw, remat_policy: full}", "Give ox.train_step a memory_limit"),
        ("memory_limit: 24GiB", "Give ox.train_step a memory_limit"),
        ("save_steps: 100", "Checkpointer"),
        ("per_device_train_batch_size: 8", "your training loop"),
        ("optimizer: {type: AdamW, params: {lr: 1e-3}}", "'name'? Move the arguments from params up, beside name"),
        ("schedule: {class_name: CosineDecay, config: {}}", "'name'? Move the arguments from config up"),
        ("optimizer: {name: adamw, params: {lr: 1e-3}}", "Move what it holds up, beside name"),
        ("groups: {a: {params: [x]}}", "Did you mean 'select'?"),
        ("opt_type: adamw", "Did you mean 'optimizer'?"),
        ("peak_value: 1e-3", "Did you mean 'learning_rate'?"),
        ("decay_steps: 1000", "schedule.total_steps (or schedule.decay_steps"),
        ("schedule: {name: warmup_polynomial, decay_steps: 1000}", "Did you mean 'total_steps'?"),
        ("b2: 0.95", "optimizer.b2"),
        ("adam_b2: 0.95", "optimizer.b2"),
        ("nesterov: true", "It goes under optimizer"),
        ("groups: {a: {decay_rate: 0.8}}", "optimizer: {name: adafactor, decay_rate: ...}"),
        ("end_value: 0", "schedule: {name: warmup_cosine_decay_schedule, end_value: ...}"),
        ("min_ratio: 0.1", "It goes under schedule"),
        ("select: x", "groups.NAME.select"),
        ("groups: {a: {clip_norm: 1}}", "It goes at the top"),
        ("optimizer: {name: adamw, accumulate: 4}", "It goes at the top"),
        ("update_freq: [4]", "Did you mean 'accumulate'?"),
        ("learning_rate: [3e-4]", "Write 0.0003, without the brackets"),
    ],
)
def test_a_pasted_recipe_is_told_our_name_or_the_preset(load, text, hint):
    with pytest.raises(ValueError, match="line 2") as raised:
        load(text)
    assert hint in str(raised.value)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("clip_by_global_norm", "max_norm"),
        ("clip", "max_delta"),
        ("clip_by_block_rms", "threshold"),
        ("adaptive_grad_clip", "clipping"),
        ("optax.adafactor", "clipping_threshold"),
    ],
)
def test_a_clip_at_zero_is_an_error(name, key):
    with pytest.raises(ValueError, match=rf"^optimizer\.0\.{key}: .*To turn the clip off, remove it"):
        ox.config.build({"optimizer": [{"name": name, key: 0}, "sgd"], "learning_rate": 1})


MUON = {"embed": (5, 4), "head": (4, 5), "layers": {"mlp": (2, 4, 6), "query": (2, 4, 2, 3), "scale": (2, 4)}}
RULES = {"embed": {"factored": False}, "layers/query": {"rows": [2, 3], "cols": 1}, "layers/*": {"stack": 0}}


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("arguments", "boxed"),
    [
        ({"axes": RULES}, True),
        ({"muon_weight_dimension_numbers": RULES | {"layers/query": {"reduction_axis": [2, 3], "output_axis": 1}}}, 0),
    ],
)
def test_muon_takes_axes(arguments, boxed):
    params = random_tree(MUON)
    layers = {"mlp": MuonDimensionNumbers(1, 2), "query": MuonDimensionNumbers((2, 3), 1), "scale": None}
    numbers = {"embed": None, "head": MuonDimensionNumbers(), "layers": layers}
    expected = first_update(optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers), params)
    params = jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim) if boxed else leaf, params)
    tx = ox.config.build({"optimizer": {"name": "muon", **arguments}, "learning_rate": 0.1})
    assert_close(nn.unbox(first_update(tx, params)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("axes", "message"), [({"layers/*": {"stack": 0}}, "layers/query.* rows"), ({"lyers/*": {}}, "selects nothing")]
)
def test_muon_refuses_axes_that_do_not_fit(axes, message):
    with pytest.raises(ValueError, match=message):
        ox.config.build({"optimizer": {"name": "muon", "axes": axes}, "learning_rate": 0.1}).init(random_tree(MUON))


@pytest.mark.parametrize("axes", [None, {"layers/**": ox.Axes(stack=0)}])
def test_muon_guesses_no_role(axes):
    tx = ox.config.build({"optimizer": "muon", "learning_rate": 0.1}, axes=axes)
    with pytest.raises(ValueError, match=r'muon .*"embed".*infer_axes.*matrices='):
        tx.init(random_tree(MUON))


@pytest.mark.lenient
def test_muon_takes_matrices():
    params, layers = random_tree(MUON), {"mlp": MuonDimensionNumbers(1, 2), "query": None, "scale": None}
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers={"embed": None, "head": None, "layers": layers})
    config = {"optimizer": {"name": "muon", "matrices": "layers/mlp"}, "learning_rate": 0.1}
    tx = ox.config.build(config, axes={"layers/**": ox.Axes(stack=0)})
    assert_close(first_update(tx, params), first_update(theirs, params), atol=1e-5)


@pytest.mark.lenient
def test_muons_axes_may_name_the_leaves_of_another_group():
    config = {"optimizer": {"name": "muon", "axes": RULES}, "learning_rate": 0.1}
    grouped = ox.config.build(config | {"groups": {"a": {"select": "embed", "optimizer": "frozen"}, "rest": {}}})
    ours, alone = (first_update(tx, random_tree(MUON)) for tx in (grouped, ox.config.build(config)))
    assert_close(ours["layers"], alone["layers"])
