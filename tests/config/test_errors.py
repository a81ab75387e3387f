"""Mistakes are reported by `load` and by `build`, with their place and a remedy."""

import contextlib
import json
import time

import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yaml import safe_load

import optaxext as ox

MISTAKES = [
    ("learning_rte: 1", "learning_rte", "Did you mean 'learning_rate'"),
    ("lr: 1", "lr", "Did you mean 'learning_rate'"),
    ("groups: {a: {selct: x}}", "groups.a.selct", "Did you mean 'select'"),
    ("optimizer: adafacter", "optimizer", "Did you mean 'adafactor'"),
    ("optimizer: presets.transformer", "optimizer", "Did you mean 'presets.transformers'"),
    ("optimizer: os.system", "optimizer", "never an import path"),
    ("optimizer: {nme: adam}", "optimizer.nme", "Did you mean 'name'"),
    ("optimizer: {adam: {b1: 0.5}}", "optimizer", "{name: adam"),
    ("optimizer: {name: adam, Name: sgd}", "optimizer.Name", "Duplicate"),
    ("optimizer: [clip_by_rms, {name: adafactor, momentun: 0.9}]", "optimizer.1.momentun", "Did you mean 'momentum'"),
    ("optimizer: {name: adafactor, axes: {stak: 0}}", "optimizer.axes.stak", "Did you mean 'stack'"),
    ("optimizer: {name: adam, mu_dtype: bflot16}", "optimizer.mu_dtype", "Did you mean 'bfloat16'"),
    ("optimizer: warmup", "optimizer", "is a schedule"),
    ("optimizer: null", "optimizer", "frozen"),
    ("optimizer: fuse", "optimizer", "needs inner"),
    ("optimizer: adam", "optimizer", "Set learning_rate"),
    ("optimizer: []", "optimizer", "at least one link"),
    ("schedule: {name: inverse_sqrt, warmup_steps: 5}", "schedule", "Set learning_rate"),
    ("accumulate: gradient_directon", "accumulate", "Did you mean 'gradient_direction'"),
    ("accumulate: {max_batches: 3}", "accumulate.max_batches", "name"),
    ("accumulate: {name: noise_scale, max_batchs: 3}", "accumulate.max_batchs", "Did you mean 'max_batches'"),
    ("plateau: {patients: 3}", "plateau.patients", "Did you mean 'patience'"),
    ("{groups: {body: {}}, labels: {x: bdy}}", "labels.x", 'Did you mean "body"'),
    # Wrong types.
    ("learning_rate: '1e-3'", "learning_rate", "without quotes"),
    ("learning_rate: true", "learning_rate", "a number"),
    ("clip_norm: [1]", "clip_norm", "a number"),
    ("groups: [a]", "groups", "mapping"),
    ("groups: {a: frozen}", "groups.a", "mapping"),
    ("groups: {a: {select: 3}}", "groups.a.select", "selector"),
    ("groups: {a: {select: {regex: '*'}}}", "groups.a.select.regex", "no regular expression"),
    ("optimizer: {name: adam, b1: high}", "optimizer.b1", "a number"),
    ("optimizer: {name: sgd, nesterov: 'false'}", "optimizer.nesterov", "true or false"),
    ("schedule: {name: warmup, steps: 0.1}", "schedule.steps", "whole number"),
    ("accumulate: true", "accumulate", "whole number"),
    ("fuse: 1", "fuse", "true, false"),
    # Bad values.
    ("learning_rate: -1", "learning_rate", "must lie in"),
    ("learning_rate: .nan", "learning_rate", "finite"),
    ("clip_norm: 0", "clip_norm", "must lie in"),
    ("accumulate: 0", "accumulate", "at least 1"),
    ("optimizer: {name: adafactor, decay_rate: -0.8}", "optimizer.decay_rate", "pass 0.8"),
    ("optimizer: {name: adam, b2: 999}", "optimizer.b2", "must lie in"),
    ("schedule: {name: warmup_polynomial, warmup_steps: 9, total_steps: 5}", "schedule.total_steps", "must exceed"),
    ("groups: {a: {clock: epochs}}", "groups.a.clock", "Did you mean 'epoch'"),
    ("groups: {a: {}, b: {}}", "groups", "Only one group"),
    ("{kahan_summation: true, stochastic_rounding: true}", "stochastic_rounding", "Turn one off"),
    ("{optimizer: transformers, kahan_summation: true, plateau: true}", "plateau", "already rounded"),
    # Settings that nothing uses.
    ("{optimizer: {name: adafactor, momentum: 2}, groups: {a: {optimizer: torch}}}", "optimizer.momentum", "lie in"),
    ("groups: {a: {optimizer: frozen, schedule: wormup}}", "groups.a.schedule", "Did you mean 'warmup'"),
    # Rates that would be lost, or applied twice.
    ("{learning_rate: 1, optimizer: {name: adam, learning_rate: 2}}", "learning_rate", "optimizer.learning_rate"),
    ("{schedule: {name: constant, value: 1}, groups: {a: {learning_rate: 2}}}", "groups.a.learning_rate", "value"),
    ("{learning_rate: 1, optimizer: [scale_by_adam]}", "learning_rate", "scale_by_learning_rate"),
    ("{learning_rate: 1, optimizer: [adam, scale_by_learning_rate]}", "optimizer.1", "twice"),
    ("{learning_rate: relative_step, schedule: {name: one_cycle, total_steps: 9}}", "learning_rate", "needs a number"),
    ("{learning_rate: 1, schedule: constant, optimizer: {name: big_vision, wd: 0.1}}", "optimizer.wd", "schedule"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "path", "remedy"), MISTAKES)
def test_a_mistake_is_reported_with_the_file_the_path_and_the_remedy(tmp_path, text, path, remedy):
    file = tmp_path / "run.yaml"
    file.write_text(f"# A comment.\n{text}\n")
    with pytest.raises(ValueError, match=f"^{path}: ") as built:
        ox.config.build(safe_load(text))
    with pytest.raises(ValueError, match="line 2") as loaded:
        ox.config.load(file)
    assert remedy in str(built.value)
    assert str(loaded.value) == f"{file}, line 2: {built.value}"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "groups:\n  a:\n    clock: step\n    clock: epoch", "line 4: groups.a.clock: Duplicate.*line 3"),
        ("a.json", '{"optimizer": ["sgd", {"name": "a",\n"n\\u0061me": "b"}]}', "line 2: optimizer.1.name: Duplicate"),
        ("a.json", '{"clip_norm"\n: 1, "clip_norm": 2}', "Duplicate key 'clip_norm'"),
        ("a.toml", "[groups.a]\nclock = 'step'\nclock = 'epoch'", "line 3: groups.a.clock: Duplicate"),
        ("a.toml", "[groups.a]\n\n[groups.a]\n", "line 3: groups.a: Duplicate"),
        ("a.toml", "clip_norm = 1\n[groups.a]\nselct = 'x'", "line 3: groups.a.selct: Unknown"),
        ("a.json", '{"groups": {"a": {\n\n"selct": "x"}}}', "line 3: groups.a.selct: Unknown"),
        ("a.yaml", "groups:\n  a:\n    select: **/bias", "line 3.*in quotes"),
        ("a.yaml", "groups:\n\ta: {}", "line 2.*not tabs"),
        ("a.yaml", "clip_norm: 1\nskip_spikes:\n", "line 2: skip_spikes: The value is missing"),
        ("a.yaml", "groups:\n  a:\n    optimizer:\n", "line 3: groups.a.optimizer: The value is missing"),
        ("a.yaml", "clip_norm: 1\n---\nclip_norm: 2", "line 3: A second document"),
        ("a.yaml", "learning_rate: 0,001", "learning_rate: .*commas"),
        ("a.yaml", "clip_norm: 1\n\x01", "line 2.*character"),
        ("a.yaml", "- adam", "mapping"),
        ("a.yaml", "# nothing", "no settings"),
        ("a.json", '{"clip_norm": 1,\n// why\n}', "line [12].*comments"),
        ("a.toml", "optimizer = adam", "line 1.*in quotes"),
        ("a.ini", "", r"\.yaml, \.yml, \.toml, \.json"),
    ],
)
def test_a_faulty_file_is_reported_with_its_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        ox.config.load(tmp_path / name)


def test_loading_runs_no_code(tmp_path):
    made = tmp_path / "made"
    (tmp_path / "a.yaml").write_text(f"optimizer: !!python/object/apply:os.mkdir ['{made}']")
    with pytest.raises(ValueError, match=r"tag .* is not allowed"):
        ox.config.load(tmp_path / "a.yaml")
    assert not made.exists()


PAST_A_LIMIT = {
    "large.yaml": "#" * (2**20 + 1),
    "deep.yaml": "a: " + "[" * 100_000,
    "deep.json": "[" * 100_000 + "]" * 100_000,
    "deep.toml": "a = " + "[" * 100_000,
    "dotted.toml": "a." * 100_000 + "a = 1",
    "aliases.yaml": "k0: &a0 [x]\n" + "".join(f"k{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40)),
    "text.yaml": f"a: {'x' * 5000}",
    "inherited.json": json.dumps({"optimizer": ["identity"] * 500, "groups": {i: {"select": "x"} for i in range(500)}}),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_quickly(tmp_path, name):
    (tmp_path / name).write_text(PAST_A_LIMIT[name])
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{name}.*limit"):
        ox.config.load(tmp_path / name)
    assert time.process_time() - start < 5


def test_build_refuses_what_no_file_could_hold():
    cycle = {}
    cycle["optimizer"] = cycle
    for config, message in ((cycle, "nested"), ({"optimizer": optax.adam}, "register"), ("a.yaml", "config.load")):
        with pytest.raises(ValueError, match=message):
            ox.config.build(config)


KEYS = "optimizer learning_rate schedule groups labels accumulate fuse plateau clock clip_norm skip_spikes".split()  # noqa: SIM905
INNER_KEYS = "name inner rule select regex axes rows mask eps steps target boundaries schedules transforms".split()  # noqa: SIM905
NAMES = "adafactor adamw torch fuse chain partition accumulate frozen warmup join_schedules noise_scale".split()  # noqa: SIM905
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 2, -1, 0.5, "", "*", *NAMES]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS + INNER_KEYS), values, max_size=2)
        | st.builds(
            lambda name, key, value: {"name": name, key: value}, *map(st.sampled_from, (NAMES, INNER_KEYS)), values
        )
    ),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_config_builds_or_raises_a_value_error(config):
    with contextlib.suppress(ValueError):
        assert isinstance(ox.config.build(config), optax.GradientTransformationExtraArgs)


@pytest.mark.parametrize("link", ["kahan_summation", "stochastic_rounding"])
def test_rounding_must_end_its_chain(link):
    with pytest.raises(ValueError, match=f"after {link} would undo"):
        ox.config.build({"optimizer": ["adafactor", link, {"name": "scale_by_warmup", "steps": 10}]})


@pytest.mark.parametrize(
    "links",
    [
        [{"name": "scale_by_warmup", "steps": 100}, "adam"],
        [{"name": "accumulate", "inner": "identity", "rule": 4}, "adam"],
        [{"name": "accumulate", "inner": "sgd", "rule": 4}, {"name": "add_decayed_weights", "weight_decay": 0.1}],
        [{"name": "fuse", "inner": ["sgd", "kahan_summation"]}, {"name": "scale", "step_size": 0.5}],
    ],
)
def test_links_in_a_harmful_order_are_refused(links):
    with pytest.raises(ValueError, match=r'In group "default": .*(Put|Move) '):
        ox.config.build({"optimizer": links, "learning_rate": 0.1})
